"""Attention over short padded rows as two matrix products, for classifiers and training on CPUs with native bfloat16.

On those CPUs PyTorch's fused kernel takes twice as long, and three to six times as long with its gradient. The
products materialize all scores, so long rows still use the fused kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from regraft.devices.capabilities import has_fast_bf16
from regraft.models.checkpoint import Model
from regraft.models.hf_internals import can_set_attention_implementation, get_attention_implementation

_MATMUL_ATTENTION = "regraft_matmul"
_MAX_LENGTH = 512


def enable_matmul_attention(model: Model, compute_dtype: torch.dtype) -> None:
    """Switch `model` from SDPA to matrix products where those are faster."""
    is_faster = model.device.type == "cpu" and compute_dtype == torch.bfloat16 and has_fast_bf16(model.device)
    if is_faster and get_attention_implementation(model) == "sdpa" and can_set_attention_implementation(model):
        model.set_attn_implementation(_MATMUL_ATTENTION)


def compute_matmul_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Replace transformers' `sdpa` attention function. The inputs are `[rows, heads, tokens, dim]`."""
    _, num_heads, length, head_dim = query.shape
    modifies_scores = any(kwargs.get(name) is not None for name in ("position_bias", "softcap", "s_aux"))
    if modifies_scores or length != key.shape[2] or length > _MAX_LENGTH:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    is_causal = kwargs.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    mask = attention_mask
    if mask is None and is_causal:
        mask = torch.ones(length, length, dtype=torch.bool).tril_()
    queries_per_kv = num_heads // key.shape[1]
    key = repeat_kv(key, queries_per_kv)
    value = repeat_kv(value, queries_per_kv)
    scores = (query * (kwargs.get("scaling") or head_dim**-0.5)) @ key.mT
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0, torch.finfo(scores.dtype).min)
        scores += mask.to(scores.dtype)
    weights = scores.softmax(-1)
    dropout_threshold = round(256 * kwargs.get("dropout", 0))
    if dropout_threshold:
        output = (weights * _sample_keep_mask(weights, dropout_threshold)) @ value * (256 / (256 - dropout_threshold))
    else:
        output = weights @ value
    return output.transpose(1, 2).contiguous(), None


def _sample_keep_mask(weights: Tensor, threshold: int) -> Tensor:
    """Return a mask that is 0 with probability `threshold / 256`, and otherwise 1.

    Random numbers dominate the cost of dropout, so each 64-bit draw decides eight elements.
    """
    draws = torch.empty(weights.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
    return (draws.view(torch.uint8)[: weights.numel()] >= threshold).view(weights.shape).to(weights.dtype)


AttentionInterface.register(_MATMUL_ATTENTION, compute_matmul_attention)
AttentionMaskInterface.register(_MATMUL_ATTENTION, sdpa_mask)
