"""The fused residual addition with RMSNorm, and the gated SiLU activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ACTIVATION_BLOCK = 1024


@triton.jit
def _add_rms_norm_kernel(
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    output_ptr: tl.tensor,
    epsilon: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    is_valid = columns < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + columns
    states = tl.load(residual_ptr + offsets, is_valid, 0.0)
    weight = tl.load(weight_ptr + columns, is_valid, 0.0)
    if update_ptr is not None:
        states += tl.load(update_ptr + offsets, is_valid, 0.0).to(tl.float32)
        tl.store(residual_ptr + offsets, states, is_valid)
    inverse_rms = tl.rsqrt(tl.sum(states * states, 0) / HIDDEN_SIZE + epsilon)
    tl.store(output_ptr + offsets, states * inverse_rms * weight, is_valid)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    """Add `update` to the float32 `residual` in place, and return the normalized sum in `dtype`.

    Both are contiguous, `[tokens, hidden size]`.
    """
    token_count, hidden_size = residual.shape
    output = torch.empty_like(residual, dtype=dtype)
    block = triton.next_power_of_2(hidden_size)
    num_warps = min(16, max(1, block // 256))
    _add_rms_norm_kernel[(token_count,)](
        residual, update, weight, output, epsilon, hidden_size, block, num_warps=num_warps, enable_fp_fusion=True
    )
    return output


@triton.jit
def _silu_and_multiply_kernel(
    gate_up_ptr: tl.tensor, output_ptr: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_valid = columns < SIZE
    gate = tl.load(gate_up_ptr + row * 2 * SIZE + columns, is_valid, 0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + row * 2 * SIZE + SIZE + columns, is_valid, 0.0).to(tl.float32)
    tl.store(output_ptr + row * SIZE + columns, gate * tl.sigmoid(gate) * up, is_valid)


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    """Return `silu(gate) * up` for the two halves of the contiguous `gate_up`, `[tokens, 2 * size]`."""
    output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    grid = (len(output), triton.cdiv(output.shape[1], _ACTIVATION_BLOCK))
    _silu_and_multiply_kernel[grid](gate_up, output, output.shape[1], _ACTIVATION_BLOCK, enable_fp_fusion=True)
    return output
