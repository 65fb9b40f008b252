"""The attention backend on PyTorch's variable-length flash kernel: one call for all sequences, on CUDA in 16 bits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from regraft.attention.base import AttentionBackend, SequenceSpan
from regraft.attention.sdpa import SDPAMetadata, SlotMapping
from regraft.devices.capabilities import has_fast_bf16
from regraft.devices.transfer import copy_to_device


def supports_varlen(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the flash kernel runs on `device` in `dtype`."""
    return device.type == "cuda" and dtype != torch.float32 and has_fast_bf16(device)


@dataclass
class VarlenMetadata:
    new_slots: SlotMapping
    key_slots: SlotMapping  # of all keys, sequence after sequence
    cu_seqlens_q: Tensor  # [sequences + 1]
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class VarlenBackend(AttentionBackend[VarlenMetadata]):
    """Copies each sequence's keys and values out of the paged cache, since the kernel needs them contiguous."""

    name = "varlen"

    def build_metadata(self, spans: list[SequenceSpan], positions: Tensor) -> VarlenMetadata:
        query_lengths = [span.query_length for span in spans]
        key_lengths = [span.end for span in spans]
        key_slots = np.concatenate([span.get_slots(np.arange(span.end)) for span in spans])
        offsets = np.cumsum([[0, *query_lengths], [0, *key_lengths]], axis=1, dtype=np.int32)
        cu_seqlens = copy_to_device(offsets, self.device)
        return VarlenMetadata(
            new_slots=SDPAMetadata.from_spans(spans, self.device).new_slots,
            key_slots=SlotMapping(key_slots, self.device),
            cu_seqlens_q=cu_seqlens[0],
            cu_seqlens_k=cu_seqlens[1],
            max_seqlen_q=max(query_lengths),
            max_seqlen_k=max(key_lengths),
        )

    def attend(
        self,
        metadata: VarlenMetadata,
        layer_index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float | None,
        softcap: float | None = None,
    ) -> Tensor:
        if softcap or key.shape != value.shape:
            raise NotImplementedError("the flash kernel supports neither soft-capping nor unequal key and value sizes")
        cache = self.kv_cache.write(layer_index, metadata.new_slots.get_rows(key), key, value)
        gathered = cache.index_select(0, metadata.key_slots.get_rows(key)).unflatten(0, (-1, key.shape[1]))
        keys, values = gathered.chunk(2, 2)
        # The kernel aligns each sequence's last query with its last key.
        output = varlen_attn(
            query.contiguous(),
            keys,
            values,
            metadata.cu_seqlens_q.to(query.device),
            metadata.cu_seqlens_k.to(query.device),
            metadata.max_seqlen_q,
            metadata.max_seqlen_k,
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
            enable_gqa=True,
        )
        assert isinstance(output, Tensor)
        return output.flatten(1)
