"""Causal attention that reads keys and values in place, through each sequence's block table.

A tile is a run of consecutive query tokens of one sequence. One program attends for one tile and the query heads of
one KV head. When that makes too few programs to fill the GPU, the keys are split among several, and merged after.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_TILE_TOKENS = 32
_TARGET_PROGRAM_COUNT = 512  # about four for each multiprocessor
_MAX_SPLITS = 32
_MIN_DOT_SIZE = 16
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(
    do_not_specialize_on_alignment=["positions_ptr", "sequence_indices_ptr", "tile_starts_ptr", "block_tables_ptr"]
)
def _paged_attention_kernel(
    query_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    output_ptr: tl.tensor,  # [tokens, heads, splits, value dim]
    lse_ptr: tl.tensor,  # [tokens, heads, splits], in base 2; None with one split
    positions_ptr: tl.tensor,
    sequence_indices_ptr: tl.tensor,
    tile_starts_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    query_stride: tl.tensor,
    block_table_stride: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CACHE_BLOCK_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
) -> None:
    tile_start = tl.load(tile_starts_ptr + tl.program_id(0))
    tile_end = tl.load(tile_starts_ptr + tl.program_id(0) + 1)
    kv_head = tl.program_id(1) % NUM_KV_HEADS
    split = tl.program_id(2)
    split_count = tl.num_programs(2)

    # Each row is one query head of one token.
    rows = tl.arange(0, BLOCK_ROWS)
    tokens = tile_start + rows // BLOCK_HEADS
    heads_in_group = tl.program_id(1) // NUM_KV_HEADS * BLOCK_HEADS + rows % BLOCK_HEADS
    heads = kv_head * QUERIES_PER_KV + heads_in_group
    is_row = (tokens < tile_end) & (heads_in_group < QUERIES_PER_KV)
    query_positions = tl.load(positions_ptr + tokens, is_row, 0).to(tl.int32)
    key_columns = tl.arange(0, BLOCK_KEY_DIM)[None, :]
    value_columns = tl.arange(0, BLOCK_VALUE_DIM)[None, :]
    query_ptrs = query_ptr + (tokens.to(tl.int64) * query_stride + heads * KEY_DIM)[:, None] + key_columns
    query = tl.load(query_ptrs, is_row[:, None] & (key_columns < KEY_DIM), 0.0)

    key_end = tl.load(positions_ptr + tile_end - 1).to(tl.int32) + 1
    key_start = key_end * 0
    if WINDOW:
        key_start = tl.maximum(tl.load(positions_ptr + tile_start).to(tl.int32) - WINDOW + 1, 0)
    keys_per_split = tl.cdiv(key_end - key_start, split_count * BLOCK_KEYS) * BLOCK_KEYS
    key_start += split * keys_per_split
    key_end = tl.minimum(key_end, key_start + keys_per_split)
    block_table_ptr = block_tables_ptr + tl.load(sequence_indices_ptr + tile_start) * block_table_stride

    # Online softmax. The finite initial maximum keeps a row without visible keys free of NaN.
    max_scores = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    totals = tl.zeros([BLOCK_ROWS], tl.float32)
    output = tl.zeros([BLOCK_ROWS, BLOCK_VALUE_DIM], tl.float32)
    for start in range(key_start, key_end, BLOCK_KEYS):
        key_positions = start + tl.arange(0, BLOCK_KEYS)
        is_key = key_positions < key_end
        block_ids = tl.load(block_table_ptr + key_positions // CACHE_BLOCK_SIZE, is_key, 0).to(tl.int64)
        cache_rows = (block_ids * NUM_KV_HEADS + kv_head) * CACHE_BLOCK_SIZE + key_positions % CACHE_BLOCK_SIZE
        row_ptrs = cache_ptr + cache_rows[:, None] * (KEY_DIM + VALUE_DIM)
        keys = tl.load(row_ptrs + key_columns, is_key[:, None] & (key_columns < KEY_DIM), 0.0)
        values = tl.load(row_ptrs + KEY_DIM + value_columns, is_key[:, None] & (value_columns < VALUE_DIM), 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # SOFTCAP * tanh(scores / SOFTCAP)
        distances = query_positions[:, None] - key_positions[None, :]
        is_visible = (distances >= 0) & is_key[None, :]
        if WINDOW:
            is_visible &= distances < WINDOW
        scores = tl.where(is_visible, scores * _LOG2_E, -float("inf"))
        new_max_scores = tl.maximum(max_scores, tl.max(scores, 1))
        correction = tl.exp2(max_scores - new_max_scores)
        weights = tl.exp2(scores - new_max_scores[:, None])
        totals = totals * correction + tl.sum(weights, 1)
        output = tl.dot(weights.to(values.dtype), values, output * correction[:, None], input_precision="ieee")
        max_scores = new_max_scores

    totals = tl.where(totals == 0, 1.0, totals)
    output_rows = (tokens.to(tl.int64) * (NUM_KV_HEADS * QUERIES_PER_KV) + heads) * split_count + split
    output_ptrs = output_ptr + output_rows[:, None] * VALUE_DIM + value_columns
    tl.store(output_ptrs, output / totals[:, None], is_row[:, None] & (value_columns < VALUE_DIM))
    if lse_ptr is not None:
        tl.store(lse_ptr + output_rows, max_scores + tl.log2(totals), is_row)


@triton.jit
def _merge_splits_kernel(
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    output_ptr: tl.tensor,
    SPLIT_COUNT: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    splits = row * SPLIT_COUNT + tl.arange(0, SPLIT_COUNT)
    columns = tl.arange(0, BLOCK_VALUE_DIM)
    log_totals = tl.load(lse_ptr + splits)
    partials = tl.load(partial_ptr + splits[:, None] * VALUE_DIM + columns[None, :], columns[None, :] < VALUE_DIM, 0.0)
    weights = tl.exp2(log_totals - tl.max(log_totals, 0))
    output = tl.sum(partials * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output_ptr + row * VALUE_DIM + columns, output, columns < VALUE_DIM)


def compute_paged_attention(
    query: Tensor,  # [tokens, heads, key dim]; each token's heads are contiguous
    cache: Tensor,  # [blocks * kv heads * block_size, key dim + value dim]
    positions: Tensor,  # [tokens], non-decreasing within a tile
    sequence_indices: Tensor,  # [tokens]
    tile_starts: Tensor,  # [tiles + 1]
    block_tables: Tensor,  # [sequences, blocks]
    *,
    max_tile_tokens: int,
    num_kv_heads: int,
    block_size: int,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Return the attention output, `[tokens, heads * value dim]`. The queries' own keys must already be cached."""
    token_count, num_heads, key_dim = query.shape
    value_dim = cache.shape[1] - key_dim
    queries_per_kv = num_heads // num_kv_heads
    block_key_dim = max(_MIN_DOT_SIZE, triton.next_power_of_2(key_dim))
    block_value_dim = max(_MIN_DOT_SIZE, triton.next_power_of_2(value_dim))
    # Wide heads take smaller blocks, which keeps them within shared memory.
    head_bytes = max(256, block_key_dim * query.element_size())
    max_rows = max(MAX_TILE_TOKENS, 32768 // head_bytes)
    block_keys = max(_MIN_DOT_SIZE, 16384 // head_bytes)
    block_tokens = triton.next_power_of_2(max_tile_tokens)
    block_heads = min(triton.next_power_of_2(queries_per_kv), max_rows // block_tokens)
    block_rows = max(_MIN_DOT_SIZE, block_tokens * block_heads)

    tile_count = len(tile_starts) - 1
    head_group_count = num_kv_heads * triton.cdiv(queries_per_kv, block_heads)
    max_key_blocks = triton.cdiv(block_tables.shape[1] * block_size, block_keys)
    split_limit = min(_MAX_SPLITS, max_key_blocks, _TARGET_PROGRAM_COUNT // (tile_count * head_group_count))
    split_count = 1 << (max(1, split_limit).bit_length() - 1)
    output = query.new_empty(token_count, num_heads * value_dim)
    partial_output = output
    log_totals = None
    if split_count > 1:
        partial_output = query.new_empty(token_count * num_heads, split_count, value_dim, dtype=torch.float32)
        log_totals = partial_output.new_empty(token_count * num_heads, split_count)
    _paged_attention_kernel[(tile_count, head_group_count, split_count)](
        query,
        cache,
        partial_output,
        log_totals,
        positions,
        sequence_indices,
        tile_starts,
        block_tables,
        query.stride(0),
        block_tables.stride(0),
        scale,
        WINDOW=window or 0,
        SOFTCAP=softcap or 0,
        NUM_KV_HEADS=num_kv_heads,
        QUERIES_PER_KV=queries_per_kv,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        CACHE_BLOCK_SIZE=block_size,
        BLOCK_HEADS=block_heads,
        BLOCK_ROWS=block_rows,
        BLOCK_KEYS=block_keys,
        BLOCK_KEY_DIM=block_key_dim,
        BLOCK_VALUE_DIM=block_value_dim,
        num_warps=8 if block_rows > 64 else 4,
        num_stages=3 if head_bytes == 256 else 2,
        enable_fp_fusion=True,
    )
    if split_count > 1:
        grid = (token_count * num_heads,)
        _merge_splits_kernel[grid](
            partial_output, log_totals, output, split_count, value_dim, block_value_dim, enable_fp_fusion=True
        )
    return output
