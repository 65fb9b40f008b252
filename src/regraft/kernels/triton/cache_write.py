"""Writes keys and values into the paged cache, optionally after per-head RMSNorm and RoPE."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class RotaryInputs(NamedTuple):
    """What is applied to queries and keys before the keys are cached."""

    cos_sin: Tensor  # float32, [positions, dim]: the cosines of the dim / 2 frequencies, then their sines
    query_norm_weight: Tensor | None = None  # float32, [dim]
    key_norm_weight: Tensor | None = None
    norm_epsilon: float = 0.0


@triton.jit
def _load_rotated_heads(
    head_ptrs: tl.tensor,
    is_valid: tl.tensor,
    columns: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm_weight_ptr: tl.tensor,
    epsilon: tl.tensor,
    HALF_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the two halves, each [heads, columns], of the heads at `head_ptrs`, normalized and rotated."""
    first = tl.load(head_ptrs + columns, is_valid, 0.0).to(tl.float32)
    second = tl.load(head_ptrs + HALF_DIM + columns, is_valid, 0.0).to(tl.float32)
    if norm_weight_ptr is not None:
        mean_square = tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF_DIM)
        inverse_rms = tl.rsqrt(mean_square + epsilon)
        first *= inverse_rms * tl.load(norm_weight_ptr + columns, columns < HALF_DIM, 0.0)
        second *= inverse_rms * tl.load(norm_weight_ptr + HALF_DIM + columns, columns < HALF_DIM, 0.0)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit(do_not_specialize_on_alignment=["positions_ptr", "sequence_indices_ptr", "block_tables_ptr"])
def _write_cache_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    sequence_indices_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    block_table_stride: tl.tensor,
    epsilon: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CACHE_BLOCK_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    position = tl.load(positions_ptr + token)
    block_table_ptr = block_tables_ptr + tl.load(sequence_indices_ptr + token) * block_table_stride
    block_id = tl.load(block_table_ptr + position // CACHE_BLOCK_SIZE).to(tl.int64)
    cache_row = (block_id * NUM_KV_HEADS + kv_head) * CACHE_BLOCK_SIZE + position % CACHE_BLOCK_SIZE
    row_ptr = cache_ptr + cache_row * (KEY_DIM + VALUE_DIM)
    key_ptr += token * key_stride + kv_head * KEY_DIM

    columns = tl.arange(0, BLOCK_DIM)
    value = tl.load(value_ptr + token * value_stride + kv_head * VALUE_DIM + columns, columns < VALUE_DIM)
    tl.store(row_ptr + KEY_DIM + columns, value, columns < VALUE_DIM)
    if cos_sin_ptr is None:
        tl.store(row_ptr + columns, tl.load(key_ptr + columns, columns < KEY_DIM), columns < KEY_DIM)
    else:
        HALF_DIM: tl.constexpr = KEY_DIM // 2
        half = tl.arange(0, BLOCK_DIM // 2)[None, :]
        in_half = half < HALF_DIM
        cos = tl.load(cos_sin_ptr + position * KEY_DIM + half, in_half, 0.0)
        sin = tl.load(cos_sin_ptr + position * KEY_DIM + HALF_DIM + half, in_half, 0.0)
        key_first, key_second = _load_rotated_heads(key_ptr, in_half, half, cos, sin, key_norm_ptr, epsilon, HALF_DIM)
        heads = tl.arange(0, BLOCK_HEADS)[:, None]
        query_ptrs = query_ptr + token * query_stride + (kv_head * QUERIES_PER_KV + heads) * KEY_DIM
        is_query = in_half & (heads < QUERIES_PER_KV)
        first, second = _load_rotated_heads(query_ptrs, is_query, half, cos, sin, query_norm_ptr, epsilon, HALF_DIM)
        tl.store(row_ptr + half, key_first, in_half)
        tl.store(row_ptr + HALF_DIM + half, key_second, in_half)
        tl.store(query_ptrs + half, first, is_query)
        tl.store(query_ptrs + HALF_DIM + half, second, is_query)


def write_cache(
    query: Tensor,  # [tokens, heads, key dim]; each token's heads are contiguous, as in `key` and `value`
    key: Tensor,  # [tokens, kv heads, key dim]
    value: Tensor,  # [tokens, kv heads, value dim]
    cache: Tensor,  # [blocks * kv heads * block_size, key dim + value dim]
    positions: Tensor,  # [tokens]
    sequence_indices: Tensor,  # [tokens]
    block_tables: Tensor,  # [sequences, blocks]
    block_size: int,
    rotary: RotaryInputs | None = None,
) -> None:
    """Store each token's key and value. With `rotary`, the stored key is rotated, and so is `query`, in place."""
    token_count, num_kv_heads, key_dim = key.shape
    queries_per_kv = query.shape[1] // num_kv_heads
    cos_sin, query_norm_weight, key_norm_weight, norm_epsilon = rotary or (None, None, None, 0.0)
    _write_cache_kernel[(token_count, num_kv_heads)](
        query,
        key,
        value,
        cache,
        positions,
        sequence_indices,
        block_tables,
        cos_sin,
        query_norm_weight,
        key_norm_weight,
        query.stride(0),
        key.stride(0),
        value.stride(0),
        block_tables.stride(0),
        norm_epsilon,
        NUM_KV_HEADS=num_kv_heads,
        QUERIES_PER_KV=queries_per_kv,
        KEY_DIM=key_dim,
        VALUE_DIM=value.shape[2],
        CACHE_BLOCK_SIZE=block_size,
        BLOCK_HEADS=triton.next_power_of_2(queries_per_kv),
        BLOCK_DIM=triton.next_power_of_2(max(key_dim, value.shape[2])),
        num_warps=1,
        enable_fp_fusion=True,
    )
