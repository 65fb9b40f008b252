"""Locates a classifier's output layer, the linear layer that maps head features to logits."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from regraft.errors import RegraftError
from regraft.kernels.cpu_linear import PackedLinear
from regraft.models.checkpoint import Model


def get_output_layer(model: Model) -> nn.Linear:
    """Return the output layer. In a model loaded for inference it may be a `PackedLinear`, which has no `weight`."""
    base_modules = set(model.base_model.modules())
    candidates = [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.Linear | PackedLinear)
        and layer not in base_modules
        and layer.out_features == model.config.num_labels
    ]
    if not candidates:
        raise RegraftError(f"The head of this {type(model).__name__} does not end in a linear layer.")
    return cast(nn.Linear, candidates[-1])


def append_head_features(model: Model) -> RemovableHandle:
    """Register a hook that appends the output layer's input to its logits, so that the model pools both alike."""

    def append_features(layer: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        features = inputs[0].expand(*logits.shape[:-1], -1)
        return torch.cat([logits, features], -1)

    return get_output_layer(model).register_forward_hook(append_features)
