"""Runs the last layer on the first position only, where the head reads no other. Saves an eighth of DistilBERT."""

import logging
from contextlib import ExitStack
from itertools import takewhile

import torch
from torch import Tensor, nn

from regraft.domain.classifier.tokenization import WindowTokenizer
from regraft.kernels.cpu_linear import PackedLinear
from regraft.models.checkpoint import Model

logger = logging.getLogger(__name__)


@torch.no_grad()
def enable_cls_only_last_layer(model: Model, window_tokenizer: WindowTokenizer) -> int:
    """Restrict the trailing linear layers of `model` to position 0, and return their number.

    A layer qualifies if NaN in its output at all other positions leaves the logits unchanged.
    """
    [probe_text] = window_tokenizer.encode(["a a a"])
    probe_inputs = window_tokenizer.collate([probe_text.windows[0]] * 2)
    per_token_layers: list[nn.Module] = []

    def record_layer(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if inputs[0].shape[:-1] == probe_inputs["input_ids"].shape:
            per_token_layers.append(layer)

    def inject_nan(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        output[:, 1:] = torch.nan

    with ExitStack() as hooks:
        for layer in model.eval().modules():
            if isinstance(layer, nn.Linear | PackedLinear):
                hooks.enter_context(layer.register_forward_hook(record_layer))
        expected_logits = model(**probe_inputs).logits

    def is_cls_only(layer: nn.Module) -> bool:
        with layer.register_forward_hook(inject_nan):
            return torch.equal(model(**probe_inputs).logits, expected_logits)

    cls_only_layers = list(takewhile(is_cls_only, reversed(per_token_layers)))
    for layer in cls_only_layers:
        _restrict_to_first_position(layer)
    if not cls_only_layers:
        logger.debug("The last layer runs on every position: %s reads more than the first.", type(model).__name__)
    return len(cls_only_layers)


def _restrict_to_first_position(layer: nn.Module) -> None:
    sequence_lengths: list[int] = []

    def slice_input(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        sequence_lengths.append(inputs[0].shape[1])
        return inputs[0][:, :1]

    def repeat_output(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output.repeat(1, sequence_lengths.pop(), 1)

    layer.register_forward_pre_hook(slice_input)
    layer.register_forward_hook(repeat_output)
