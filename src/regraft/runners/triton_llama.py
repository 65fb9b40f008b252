"""The fused Llama forward pass with Triton kernels between the matrix products."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.attention.triton_paged import TritonPagedBackend, select_device
from regraft.models.checkpoint import Model
from regraft.runners.fused_llama import FusedLlamaRunner, LlamaLayer, RMSNorm
lazy from regraft.kernels.triton.cache_write import RotaryInputs
lazy from regraft.kernels.triton.elementwise import add_rms_norm, silu_and_multiply


class TritonLlamaRunner(FusedLlamaRunner):
    """A layer takes four matrix products and five or six kernels."""

    operations_per_layer = 30  # a Triton launch costs as much as several PyTorch operations
    attention_backend: TritonPagedBackend

    def __init__(self, model: Model, attention_backend: TritonPagedBackend) -> None:
        super().__init__(model, attention_backend)
        self._is_silu = model.config.hidden_act == "silu"
        positions = torch.arange(model.config.max_position_embeddings, device=self.device)
        cos, sin = model.model.rotary_emb(positions.float(), positions[None])
        half_dim = cos.shape[-1] // 2
        self._cos_sin = torch.cat([cos[0, :, :half_dim], sin[0, :, :half_dim]], 1)

    def forward(
        self, token_ids: Tensor, positions: Tensor, metadata: object, logits_indices: np.ndarray | None = None
    ) -> Tensor:
        with select_device(self.device):
            return super().forward(token_ids, positions, metadata, logits_indices)

    def _get_rotary_table(self, embeddings: Tensor, positions: Tensor) -> Any:
        return self._cos_sin

    def _add_and_normalize(self, residual: Tensor, update: Tensor | None, norm: RMSNorm) -> Tensor:
        return add_rms_norm(residual, update, norm.weight, norm.epsilon, norm.dtype)

    def _attend(self, layer: LlamaLayer, qkv: Tensor, rotary_table: Any, metadata: Any) -> Tensor:
        rotary = RotaryInputs(rotary_table)
        if layer.qk_norms:
            query_norm, key_norm = layer.qk_norms
            rotary = RotaryInputs(rotary_table, query_norm.weight, key_norm.weight, query_norm.epsilon)
        query, key, value = layer.split_heads(qkv)
        backend = self.attention_backend
        return backend.attend(metadata, layer.index, query, key, value, layer.window, layer.scale, rotary=rotary)

    def _activate(self, layer: LlamaLayer, gate_up: Tensor) -> Tensor:
        return silu_and_multiply(gate_up) if self._is_silu else super()._activate(layer, gate_up)
