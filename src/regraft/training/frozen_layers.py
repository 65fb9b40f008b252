"""Speeds up frozen layers, which propagate gradients but have none of their own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regraft.kernels.cpu_linear import Int8Linear
from regraft.models.prepack import get_linear_weights


def disable_dropout(model: nn.Module) -> None:
    """Set every dropout probability to 0. Frozen layers need no regularization, and dropout is slow on a CPU."""
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0


class _Int8LinearFunction(torch.autograd.Function):
    """A frozen linear layer whose forward pass and input gradient both use int8 weights."""

    @staticmethod
    def forward(context: Any, linear: Int8Linear, transposed_linear: Int8Linear, inputs: Tensor) -> Tensor:
        context.transposed_linear = transposed_linear
        return linear(inputs).detach()  # not a view, so the model may modify it in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, context.transposed_linear(gradient)


class FrozenLayers:
    """int8 copies of a model's frozen linear layers. The original weights are used outside `use_int8`."""

    def __init__(self, model: nn.Module) -> None:
        self._int8_forwards = {}
        # The output head stays exact: int8 would round most of a softmax's gradient to zero.
        head = getattr(model, "get_output_embeddings", lambda: None)()
        for name, weight in get_linear_weights(model).items():
            layer: Any = model.get_submodule(name)
            is_trainable = any(parameter.requires_grad for parameter in layer.parameters())
            if layer is head or is_trainable or not Int8Linear.supports_weight(weight):
                continue
            linear = Int8Linear(weight, layer.bias, torch.float32)
            transposed_linear = Int8Linear(weight.T, None, torch.float32)
            self._int8_forwards[layer] = partial(_Int8LinearFunction.apply, linear, transposed_linear)

    def __len__(self) -> int:
        return len(self._int8_forwards)

    @contextmanager
    def use_int8(self) -> Iterator[None]:
        """Run the frozen linear layers in int8 within the block."""
        with ExitStack() as stack:
            for layer, forward in self._int8_forwards.items():
                layer.forward = forward
                stack.callback(delattr, layer, "forward")
            yield
