"""Low-level compute kernels for CPUs and GPUs."""
