"""Connects stock transformers models to an `AttentionBackend` through transformers' attention interface.

The runner passes a `PagedAttentionCall` as a keyword argument of the model's `forward`. A layer's sliding window
arrives in place of its attention mask, so each architecture keeps its own choice of windows.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from regraft.attention.base import AttentionBackend

PAGED_ATTENTION = "regraft_paged"


@dataclass
class PagedAttentionCall[AttentionMetadata]:
    """The backend and metadata of one forward pass, and the layers that have attended in it."""

    backend: AttentionBackend[AttentionMetadata]
    metadata: AttentionMetadata
    layer_indices: list[int] = field(default_factory=list)


def compute_paged_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, dim]
    key: Tensor,  # [1, kv heads, tokens, dim]
    value: Tensor,
    attention_mask: int | None,
    *,
    paged_attention_call: PagedAttentionCall,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    """Return the attention output, `[1, tokens, heads, value dim]`. `attention_mask` is the window size."""
    if kwargs.get("s_aux") is not None or kwargs.get("position_bias") is not None:
        raise NotImplementedError("it uses attention sinks or position biases")
    call = paged_attention_call
    layer_index: Any = module.layer_idx
    call.layer_indices.append(layer_index)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    output = call.backend.attend(call.metadata, layer_index, query, key, value, attention_mask, scaling, softcap)
    return output.reshape(1, *query.shape[:2], -1).contiguous(), None


def _get_window_as_mask(local_size: int | None = None, use_vmap: bool = False, **_: object) -> int | None:
    if use_vmap:
        raise NotImplementedError("it builds a custom attention mask")
    return local_size


AttentionInterface.register(PAGED_ATTENTION, compute_paged_attention)
AttentionMaskInterface.register(PAGED_ATTENTION, _get_window_as_mask)
