"""Triton kernels. With `TRITON_INTERPRET=1` they also run, slowly, on CPU tensors."""
