"""The paged forward pass of Llama-shaped models, in under half the operations of their stock layers.

A small model spends as long dispatching operations as running them. The weights, the rotary tables and the activation
are still the model's own, and the result is compared with the stock forward pass at load.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.attention.base import AttentionBackend
from regraft.devices.transfer import copy_to_device
from regraft.models.checkpoint import Model
from regraft.runners.paged import PagedModelRunner


class RMSNorm:
    """RMS normalization, computed in float32. On a CPU, PyTorch's own takes twice as long for a few rows."""

    def __init__(self, module: Any) -> None:
        self.dtype = module.weight.dtype
        self.epsilon = module.variance_epsilon
        self.weight = module.weight.float()
        self._scaled_weight = self.weight * len(self.weight) ** 0.5
        self._min_norm = torch.tensor((self.epsilon * len(self.weight)) ** 0.5)

    def normalize(self, states: Tensor) -> Tensor:
        """Normalize float32 `states` over their last dimension, and return them in the model's dtype."""
        if not states.is_cpu:
            return torch.rms_norm(states, self.weight.shape, self.weight, self.epsilon).to(self.dtype)
        norms = torch.linalg.vector_norm(states, 2, -1, True).hypot_(self._min_norm)
        return (states / norms).mul_(self._scaled_weight).to(self.dtype)


class LlamaLayer:
    """The weights and constants of one decoder layer, with merged QKV and gate-up projections."""

    def __init__(self, module: Any, config: Any) -> None:
        attention = module.self_attn
        self.index = attention.layer_idx
        self.scale = attention.scaling
        self.head_dim = attention.head_dim
        self.num_heads = config.num_attention_heads
        self.num_kv_heads = config.num_key_value_heads
        # Mistral has one window for all layers; each of Qwen's layers states its own.
        self.window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)
        self.attention_norm = RMSNorm(module.input_layernorm)
        self.mlp_norm = RMSNorm(module.post_attention_layernorm)
        self.qk_norms = [RMSNorm(getattr(attention, name)) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        self.qkv_proj = attention.q_proj.merged_layer.forward
        self.o_proj = attention.o_proj.forward
        self.gate_up_proj = module.mlp.gate_proj.merged_layer.forward
        self.down_proj = module.mlp.down_proj.forward
        self.activation = module.mlp.act_fn.forward

    def split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Return the query, key and value views of `qkv`, `[tokens, heads + 2 * kv heads, dim]`."""
        return qkv.split_with_sizes((self.num_heads, self.num_kv_heads, self.num_kv_heads), 1)


class FusedLlamaRunner(PagedModelRunner):
    """Keeps the residual stream in float32. Subclasses replace the steps between the matrix products."""

    operations_per_layer = 35

    def __init__(self, model: Model, attention_backend: AttentionBackend) -> None:
        super().__init__(model, attention_backend)
        self._layers = [LlamaLayer(layer, model.config) for layer in model.model.layers]
        self._final_norm = RMSNorm(model.model.norm)

    def forward(
        self, token_ids: Tensor, positions: Tensor, metadata: object, logits_indices: np.ndarray | None = None
    ) -> Tensor:
        embeddings = self.model.model.embed_tokens(token_ids)
        rotary_table = self._get_rotary_table(embeddings, positions)
        residual = embeddings.to(torch.float32, copy=True)
        update = None
        for layer in self._layers:
            qkv = layer.qkv_proj(self._add_and_normalize(residual, update, layer.attention_norm))
            attention_output = self._attend(layer, qkv.view(len(qkv), -1, layer.head_dim), rotary_table, metadata)
            if layer is self._layers[-1] and logits_indices is not None:  # the other rows affect nothing further
                rows = copy_to_device(logits_indices, self.device)
                residual = residual[rows]
                attention_output = attention_output[rows]
            hidden = self._add_and_normalize(residual, layer.o_proj(attention_output), layer.mlp_norm)
            update = layer.down_proj(self._activate(layer, layer.gate_up_proj(hidden)))
        return self.model.lm_head(self._add_and_normalize(residual, update, self._final_norm))

    def _get_rotary_table(self, embeddings: Tensor, positions: Tensor) -> Any:
        """Return cosines and sines for `_attend`, `[tokens, 1, dim]`. The first half of the sines is negated."""
        cos, sin = self.model.model.rotary_emb(embeddings, positions[None])
        sin[..., : sin.shape[-1] // 2].neg_()
        return cos[0, :, None], sin[0, :, None]

    def _add_and_normalize(self, residual: Tensor, update: Tensor | None, norm: RMSNorm) -> Tensor:
        """Add `update` to `residual` in place, and return the normalized sum."""
        return norm.normalize(residual if update is None else residual.add_(update))

    def _attend(self, layer: LlamaLayer, qkv: Tensor, rotary_table: Any, metadata: Any) -> Tensor:
        """Normalize and rotate the queries and keys in place, and return the attention output."""
        cos, sin = rotary_table
        query, key, value = layer.split_heads(qkv)
        for norm, states in zip(layer.qk_norms, (query, key), strict=False):
            states.copy_(norm.normalize(states.float()))
        query_and_key = qkv.narrow(1, 0, layer.num_heads + layer.num_kv_heads)
        swapped_halves = query_and_key.roll(layer.head_dim // 2, 2)
        query_and_key.mul_(cos).addcmul_(swapped_halves, sin)
        return self.attention_backend.attend(metadata, layer.index, query, key, value, layer.window, layer.scale)

    def _activate(self, layer: LlamaLayer, gate_up: Tensor) -> Tensor:
        """Return `activation(gate) * up` for the two halves of `gate_up`."""
        gate, up = gate_up.chunk(2, 1)
        return layer.activation(gate).mul_(up)
