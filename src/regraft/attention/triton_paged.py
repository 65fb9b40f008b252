"""The attention backend on Triton kernels, which read and write the paged cache in place."""

import os
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.attention.base import AttentionBackend, SequenceSpan
from regraft.attention.kv_cache import BLOCK_SIZE, count_blocks
from regraft.devices.capabilities import has_fast_bf16
from regraft.devices.transfer import copy_to_device
lazy from regraft.kernels.triton.cache_write import RotaryInputs, write_cache
lazy from regraft.kernels.triton.paged_attention import MAX_TILE_TOKENS, compute_paged_attention

_BLOCK_TABLE_ALIGNMENT = 16  # Triton compiles one kernel for all strides that are multiples of 16


def supports_triton(device: torch.device, allow_interpreter: bool = False) -> bool:
    """Return whether the kernels run on `device`: an Ampere or later GPU, or the CPU under Triton's interpreter."""
    if find_spec("triton") is None:
        return False
    if device.type == "cuda":
        return has_fast_bf16(device)
    return allow_interpreter and os.environ.get("TRITON_INTERPRET") == "1"


def select_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` current, since Triton launches on the current device and not on that of its arguments."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


class TritonMetadata(NamedTuple):
    """Device tensors only, so that a CUDA graph can update them between its passes."""

    positions: Tensor  # [tokens]
    sequence_indices: Tensor  # [tokens]
    tile_starts: Tensor  # [tiles + 1]; a tile is a run of tokens of one sequence
    block_tables: Tensor  # [sequences, blocks]
    max_tile_tokens: int

    @classmethod
    def from_uniform_batch(cls, positions: Tensor, block_tables: Tensor) -> TritonMetadata:
        """Build it on the device for sequences with equally many tokens. `positions` is `[sequences, tokens]`."""
        token_count = positions.numel()
        query_length = positions.shape[1]
        sequence_indices = torch.arange(token_count, dtype=torch.int32, device=positions.device) // query_length
        tile_starts = torch.arange(0, token_count + 1, query_length, dtype=torch.int32, device=positions.device)
        return cls(positions.flatten(), sequence_indices, tile_starts, block_tables, query_length)


class TritonPagedBackend(AttentionBackend[TritonMetadata]):
    """Supports grouped heads, sliding windows, soft-capping, and any number of query tokens for each sequence."""

    name = "triton"

    def build_metadata(self, spans: list[SequenceSpan], positions: Tensor) -> TritonMetadata:
        table_width = count_blocks(max(span.end for span in spans))
        table_width += -table_width % _BLOCK_TABLE_ALIGNMENT
        block_tables = np.zeros((len(spans), table_width), np.int32)
        tile_starts: list[int] = []
        token_count = 0
        for row, span in zip(block_tables, spans, strict=True):
            block_ids = span.block_ids[:table_width]
            row[: len(block_ids)] = block_ids
            tile_starts += range(token_count, token_count + span.query_length, MAX_TILE_TOKENS)
            token_count += span.query_length
        query_lengths = [span.query_length for span in spans]
        sequence_indices = np.repeat(np.arange(len(spans)), query_lengths)
        arrays: list[np.ndarray] = [block_tables.ravel(), sequence_indices, np.array([*tile_starts, token_count])]
        packed = copy_to_device(np.concatenate(arrays).astype(np.int32), self.device)
        tables, indices, starts = packed.split([block_tables.size, token_count, len(tile_starts) + 1])
        max_tile_tokens = 1 if token_count == len(spans) else MAX_TILE_TOKENS
        return TritonMetadata(positions, indices, starts, tables.view(block_tables.shape), max_tile_tokens)

    def attend(
        self,
        metadata: TritonMetadata,
        layer_index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float | None,
        softcap: float | None = None,
        rotary: RotaryInputs | None = None,
    ) -> Tensor:
        """With `rotary`, `query` and `key` are not yet rotated, and the cache write rotates them."""
        query, key, value = (_with_contiguous_heads(states) for states in (query, key, value))
        cache = self.kv_cache.get_layer(layer_index, key, value)
        positions, sequence_indices, tile_starts, block_tables, max_tile_tokens = metadata
        with select_device(query.device):
            write_cache(query, key, value, cache, positions, sequence_indices, block_tables, BLOCK_SIZE, rotary)
            return compute_paged_attention(
                query,
                cache,
                positions,
                sequence_indices,
                tile_starts,
                block_tables,
                max_tile_tokens=max_tile_tokens,
                num_kv_heads=key.shape[1],
                block_size=BLOCK_SIZE,
                scale=scale or query.shape[2] ** -0.5,
                window=window,
                softcap=softcap,
            )


def _with_contiguous_heads(states: Tensor) -> Tensor:
    return states if states.stride()[1:] == (states.shape[2], 1) else states.contiguous()
