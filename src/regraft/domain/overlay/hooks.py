"""Applies overlays to one forward pass through hooks. The model's own tensors are never modified."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from regraft.domain.classifier.embeddings import get_embedding_block, get_input_embedding_modules
from regraft.domain.classifier.head import get_output_layer
from regraft.domain.overlay.model import EmbeddingDelta, Overlay
from regraft.errors import RegraftError
from regraft.models.checkpoint import Model


def forward_with_overlays(model: Model, inputs: dict[str, Tensor], overlays: Sequence[Overlay | None]) -> Tensor:
    """Return float32 logits of shape [batch, classes], with one entry of `overlays` applied to each batch row.

    Block deltas apply to the whole batch, so an overlay that has them must be the overlay of every row.
    """
    if not model.config.is_encoder_decoder:
        return _forward_batch(model, inputs, overlays)

    # BART and T5 classifiers require the same number of end-of-sequence tokens in every row of a batch.
    eos_counts = (inputs["input_ids"] == model.config.eos_token_id).sum(1).tolist()
    if 0 in eos_counts:
        raise RegraftError(
            f"{type(model).__name__} pools at eos_token_id={model.config.eos_token_id}, which the tokenizer omits."
        )
    groups = list(_group_row_indices(eos_counts).values())
    group_logits = []
    for row_indices in groups:
        group_inputs = {name: tensor[row_indices] for name, tensor in inputs.items()}
        group_logits.append(_forward_batch(model, group_inputs, [overlays[index] for index in row_indices]))
    grouped_order = torch.tensor([index for row_indices in groups for index in row_indices])
    return torch.cat(group_logits)[grouped_order.argsort()]


def _forward_batch(model: Model, inputs: dict[str, Tensor], overlays: Sequence[Overlay | None]) -> Tensor:
    with (
        apply_embedding_deltas(model, [overlay.embedding_delta if overlay else None for overlay in overlays]),
        _apply_head_deltas(model, [overlay.head_delta if overlay else None for overlay in overlays]),
        _apply_block_deltas(model, overlays[0].block_deltas if overlays[0] else {}),
    ):
        logits = model(**inputs).logits.float()
    zero_bias = torch.zeros_like(logits[0])
    biases = [
        zero_bias if overlay is None or overlay.bias_delta is None else overlay.bias_delta for overlay in overlays
    ]
    return logits + torch.stack(biases)


@contextmanager
def apply_embedding_deltas(model: Model, deltas: Sequence[EmbeddingDelta | None]) -> Iterator[None]:
    """Add one entry of `deltas` to the input embeddings of each batch row, within the context."""

    def add_deltas(embeddings: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        scale = getattr(embeddings, "embed_scale", 1)  # Gemma and BART scale the rows that they look up
        for delta, row_indices in _group_row_indices(deltas).items():
            token_deltas = delta.lookup(inputs[0][row_indices])  # [rows, tokens, hidden]
            output[row_indices] = (output[row_indices] + token_deltas * scale).to(output.dtype)
        return output

    with ExitStack() as hooks:
        for module in get_input_embedding_modules(model):
            hooks.enter_context(module.register_forward_hook(add_deltas))
        yield


@contextmanager
def _apply_head_deltas(model: Model, deltas: Sequence[Tensor | None]) -> Iterator[None]:
    def add_deltas(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        output = output.to(torch.float32, copy=True)
        for delta, row_indices in _group_row_indices(deltas).items():
            output[row_indices] = output[row_indices] + inputs[0][row_indices].float() @ delta.T
        return output

    with ExitStack() as hooks:
        if any(delta is not None for delta in deltas):
            hooks.enter_context(get_output_layer(model).register_forward_hook(add_deltas))
        yield


@contextmanager
def _apply_block_deltas(model: Model, deltas: dict[str, Tensor]) -> Iterator[None]:
    weights = get_embedding_block(model) if deltas else {}
    with ExitStack() as restore_stack:
        for name, delta in deltas.items():
            weight = weights[name]
            restore_stack.callback(setattr, weight, "data", weight.data)
            weight.data = (weight.data + delta).to(weight.dtype)
        yield


def _group_row_indices[T](values: Sequence[T | None]) -> dict[T, list[int]]:
    """Return the indices at which each value other than None occurs."""
    row_indices: dict[T, list[int]] = {}
    for row_index, value in enumerate(values):
        if value is not None:
            row_indices.setdefault(value, []).append(row_index)
    return row_indices
