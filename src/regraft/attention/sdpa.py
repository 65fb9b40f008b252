"""The portable attention backend: it gathers keys from the paged cache and calls PyTorch's SDPA."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from regraft.attention.base import AttentionBackend, SequenceSpan
from regraft.attention.grouping import AttentionGroup, CascadeGroup, group_spans
from regraft.attention.kv_cache import get_cache_rows
from regraft.devices.capabilities import has_fast_bf16
from regraft.devices.transfer import copy_to_device


class SlotMapping:
    """Cache slots, with their cache rows computed once for each head count and device."""

    def __init__(self, slots: np.ndarray, device: torch.device) -> None:
        self._slots = copy_to_device(slots, device)
        self._rows: dict[Hashable, Tensor] = {}

    def get_rows(self, key: Tensor) -> Tensor:
        """Return the cache rows, `[slots * kv heads]`, for a layer with keys like `key`."""
        layout = (key.shape[1], key.device)
        if layout not in self._rows:
            self._rows[layout] = get_cache_rows(self._slots.to(key.device), key.shape[1]).flatten()
        return self._rows[layout]


@dataclass
class SDPAMetadata:
    spans: list[SequenceSpan]
    new_slots: SlotMapping
    # Built by the first layer of each window, head count and device, and reused by the others.
    groups: dict[Hashable, list[CascadeGroup]] = field(default_factory=dict)

    @classmethod
    def from_spans(cls, spans: list[SequenceSpan], device: torch.device) -> SDPAMetadata:
        slots = np.concatenate([span.get_slots(np.arange(span.start, span.end)) for span in spans])
        return cls(spans, SlotMapping(slots, device))


class SDPABackend(AttentionBackend[SDPAMetadata]):
    """Runs on every device. A long shared prefix is attended once for all its sequences (cascade attention)."""

    name = "sdpa"

    def build_metadata(self, spans: list[SequenceSpan], positions: Tensor) -> SDPAMetadata:
        return SDPAMetadata.from_spans(spans, self.device)

    def attend(
        self,
        metadata: SDPAMetadata,
        layer_index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float | None,
        softcap: float | None = None,
    ) -> Tensor:
        cache = self.kv_cache.write(layer_index, metadata.new_slots.get_rows(key), key, value)
        num_heads = query.shape[1]
        num_kv_heads = key.shape[1]
        layout = (window, num_heads, num_kv_heads, key.device)
        if layout not in metadata.groups:
            metadata.groups[layout] = group_spans(metadata.spans, window, num_heads // num_kv_heads, key)

        attend_group = partial(_attend_group, query.unflatten(1, (num_kv_heads, -1)), cache, scale, softcap)
        outputs = []
        start = 0
        for cascade in metadata.groups[layout]:
            cascade_start = start
            suffix_outputs = []
            for group in cascade.suffix_groups:
                suffix_outputs.append(attend_group(group, start, return_lse=cascade.prefix_group is not None))
                start += group.span_count * group.query_length
            if cascade.prefix_group:
                prefix_output = attend_group(cascade.prefix_group, cascade_start, return_lse=True)
                outputs.append(_merge_attention_states(_concatenate(suffix_outputs, 0), prefix_output))
            else:
                outputs += suffix_outputs
        return _concatenate(outputs, 0).flatten(1).to(query.dtype)


def _attend_group(
    query: Tensor,  # [tokens, kv heads, queries per KV head, dim]
    cache: Tensor,
    scale: float | None,
    softcap: float | None,
    group: AttentionGroup,
    start: int,
    return_lse: bool,
) -> Tensor:
    """Return the output for the group's tokens, which begin at row `start`, in the shape of `query`."""
    _, num_kv_heads, queries_per_kv, head_dim = query.shape
    span_count = group.span_count
    token_count = span_count * group.query_length
    # Query heads that share a KV head become extra query rows, so that keys are read once and never repeated.
    queries = query.narrow(0, start, token_count).view(span_count, -1, num_kv_heads, queries_per_kv, head_dim)
    queries = queries.transpose(1, 2).reshape(span_count, num_kv_heads, -1, head_dim)
    mask = group.mask
    # For one query, or where it is emulated, the half-precision kernel is several times slower than upcasting.
    is_half_slow = query.is_cpu and (group.query_length == 1 or not has_fast_bf16(query.device))
    upcast = query.dtype != torch.float32 and (return_lse or is_half_slow)
    if upcast:
        queries = queries.float()
        mask = mask.float()
    queries_by_call = queries.split(group.heads_per_call, 1) if len(group.cache_rows) > 1 else [queries]
    outputs = []
    for call_queries, rows in zip(queries_by_call, group.cache_rows, strict=True):
        gathered = cache.index_select(0, rows).view(span_count, call_queries.shape[1], -1, cache.shape[1])
        keys, values = (gathered.float() if upcast else gathered).tensor_split((head_dim,), 3)
        outputs.append(_compute_attention(call_queries, keys, values, mask, scale, softcap, return_lse))
    output = _concatenate(outputs, 1).view(span_count, num_kv_heads, group.query_length, queries_per_kv, -1)
    return output.transpose(1, 2).reshape(token_count, num_kv_heads, queries_per_kv, -1)


def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float | None,
    softcap: float | None,
    return_lse: bool,
) -> Tensor:
    """If `return_lse` is true, the log-sum-exp of the scores is appended as one more column."""
    if not softcap and not return_lse:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = (query @ key.mT).mul_(scale or query.shape[-1] ** -0.5)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores.add_(mask)
    weights = scores.softmax(-1, dtype=torch.float32)
    output = weights.to(value.dtype) @ value
    if not return_lse:
        return output
    log_sum_exp = scores.amax(-1, True) - weights.amax(-1, True).log()
    return torch.cat([output, log_sum_exp], -1)


def _merge_attention_states(suffix: Tensor, prefix: Tensor) -> Tensor:
    """Combine the outputs over two disjoint sets of keys. The last column of each is its log-sum-exp."""
    prefix_weight = (prefix[..., -1:] - suffix[..., -1:]).sigmoid()
    return suffix[..., :-1].lerp(prefix[..., :-1], prefix_weight)


def _concatenate(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
