"""Divides the spans of a forward pass into padded groups, each of which takes one SDPA call."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from regraft.attention.base import SequenceSpan
from regraft.attention.kv_cache import BLOCK_SIZE, get_cache_rows

# The number of key elements gathered for one call. On a CPU they stay in its cache until they are used.
_CPU_GATHER_ELEMENTS = 1 << 19
_ACCELERATOR_GATHER_ELEMENTS = 1 << 27
_MAX_PADDING_RATIO = 1.5


@dataclass
class AttentionGroup:
    """Adjacent spans of equal query length, with their keys padded to one length."""

    span_count: int
    query_length: int
    cache_rows: list[Tensor]  # for each call: [span_count * heads_per_call * keys]
    heads_per_call: int  # KV heads; the last call takes the remainder
    mask: Tensor  # additive, [span_count, 1, query_length * queries per KV head, keys]


@dataclass
class CascadeGroup:
    """Spans that share a prefix, or all spans that share none."""

    suffix_groups: list[AttentionGroup]
    prefix_group: AttentionGroup | None


def group_spans(spans: list[SequenceSpan], window: int | None, queries_per_kv: int, key: Tensor) -> list[CascadeGroup]:
    """Group `spans` in order. `key`, `[tokens, kv heads, dim]`, gives the head shape, dtype and device."""
    _, num_kv_heads, head_dim = key.shape
    max_elements = _CPU_GATHER_ELEMENTS if key.is_cpu else _ACCELERATOR_GATHER_ELEMENTS

    def build_group(slots: np.ndarray, is_masked: np.ndarray, query_length: int) -> AttentionGroup:
        mask = key.new_zeros(is_masked.shape).masked_fill_(torch.from_numpy(is_masked).to(key.device), -torch.inf)
        if is_masked.shape[1] > 1:
            mask = mask.repeat_interleave(queries_per_kv, 1)
        rows = get_cache_rows(torch.from_numpy(slots).to(key.device), num_kv_heads).mT
        heads_for_all_threads = min(num_kv_heads, -(-torch.get_num_threads() // len(slots)))
        heads_per_call = max(max_elements // (slots.size * head_dim), heads_for_all_threads)
        rows_by_call = [call_rows.flatten() for call_rows in rows.split(heads_per_call, 1)]
        return AttentionGroup(len(slots), query_length, rows_by_call, heads_per_call, mask[:, None])

    cascade_groups = []
    for _, span_iterator in groupby(spans, lambda span: None if window else span.prefix_block_id):
        prefix_spans = list(span_iterator)
        prefix_length = 0 if window else prefix_spans[0].shared_prefix_length
        suffix_groups = []
        for run in _split_by_length(prefix_spans, prefix_length, max_elements // (num_kv_heads * head_dim)):
            slots, is_masked = _build_padded_slots(run, prefix_length, window)
            suffix_groups.append(build_group(slots, is_masked, run[0].query_length))
        prefix_group = None
        if prefix_length:
            slots = prefix_spans[0].get_slots(np.arange(prefix_length))[None]
            query_count = sum(span.query_length for span in prefix_spans)
            prefix_group = build_group(slots, np.zeros((1, 1, prefix_length), bool), query_count)
        cascade_groups.append(CascadeGroup(suffix_groups, prefix_group))
    return cascade_groups


def _split_by_length(spans: list[SequenceSpan], prefix_length: int, max_keys: int) -> list[list[SequenceSpan]]:
    """Split `spans` into runs whose padded key counts stay near their shortest span's and under `max_keys`."""
    runs = [[spans[0]]]
    for span in spans[1:]:
        first = runs[-1][0]
        key_count = span.end - prefix_length
        if (
            first.prefix_block_id == span.prefix_block_id
            and first.query_length == span.query_length
            and key_count <= _MAX_PADDING_RATIO * (first.end - prefix_length) + 2 * BLOCK_SIZE
            and (len(runs[-1]) + 1) * key_count <= max_keys
        ):
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


def _build_padded_slots(
    spans: list[SequenceSpan], prefix_length: int, window: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each span's key slots, `[spans, keys]`, and which keys are masked, `[spans, queries, keys]`."""
    first_positions = [max(0, span.start - window + 1) if window else prefix_length for span in spans]
    key_count = max(span.end - first for span, first in zip(spans, first_positions, strict=True))
    key_positions = np.add.outer(first_positions, np.arange(key_count))
    query_positions = np.array([np.arange(span.start, span.end) for span in spans])
    # Padding repeats the sequence's own last slot, since a NaN from another sequence would pass through the mask.
    slots = [span.get_slots(np.minimum(row, span.end - 1)) for span, row in zip(spans, key_positions, strict=True)]
    is_masked = key_positions[:, None, :] > query_positions[:, :, None]
    if window:
        is_masked |= key_positions[:, None, :] <= query_positions[:, :, None] - window
    return np.stack(slots), is_masked
