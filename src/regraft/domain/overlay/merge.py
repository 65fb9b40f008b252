"""Merges an overlay into a classifier's weights, and converts an additive overlay into a replacing one."""

import torch
from torch import Tensor

from regraft.domain.classifier.embeddings import INPUT_EMBEDDINGS, get_embedding_block
from regraft.domain.classifier.head import get_output_layer
from regraft.domain.classifier.loading import list_model_inputs, load_unpacked, publish_classifier
from regraft.domain.classifier.parent import load_language_model
from regraft.domain.overlay.compatibility import check_compatibility, create_classifier_binding, get_class_names
from regraft.domain.overlay.model import EmbeddingDelta, Overlay
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint, Model
from regraft.models.names import NameOrPath
from regraft.storage.outputs import OutputDirectory
from regraft.storage.seen_rows import record_seen_rows


@torch.no_grad()
def merge(classifier: NameOrPath, overlay: Overlay, output: NameOrPath, overwrite: bool = False) -> None:
    """Save `classifier` with `overlay` added to its weights, as a float32 transformers model.

    Args:
        classifier: The classifier, as a directory or a hub name.
        overlay: An overlay that is compatible with `classifier`.
        output: The directory for the merged classifier, which loads without regraft.
        overwrite: Whether to replace an earlier output.
    """
    checkpoint = Checkpoint(classifier)
    inputs = [*list_model_inputs(checkpoint), overlay.directory, overlay.metadata.parent]
    output_directory = OutputDirectory(output, overwrite=overwrite, inputs=inputs)
    model = _load_compatible_classifier(checkpoint, overlay)
    for name, weight in get_embedding_block(model).items():
        weight.add_(_get_dense_delta(overlay, name, weight))
    if overlay.head_delta is not None:
        get_output_layer(model).weight.add_(overlay.head_delta)
    if overlay.bias_delta is not None:
        bias = get_output_layer(model).bias
        if bias is None:
            raise RegraftError(f"The overlay has a bias delta, but the output layer of {checkpoint.name} has no bias.")
        bias.add_(overlay.bias_delta)
    publish_classifier(
        model, checkpoint, output_directory, embeddings="trained", overlay_fingerprints=[overlay.fingerprint]
    )


@torch.no_grad()
def create_replacement_overlay(overlay: Overlay, classifier: Checkpoint) -> Overlay:
    """Return an overlay that replaces the embedding block of `classifier` with its parent's plus `overlay`.

    The published MLM method transfers embeddings in this way.
    """
    if not overlay.metadata.parent:
        raise RegraftError("Only an overlay that an MLM method trained on the parent can replace embeddings.")
    classifier_block = get_embedding_block(_load_compatible_classifier(classifier, overlay))
    parent = Checkpoint.from_reference(
        overlay.metadata.parent, classifier.directory, overlay.metadata.parent_fingerprint
    )
    if parent.weights_fingerprint != overlay.metadata.parent_fingerprint:
        raise RegraftError(f"The weights of {parent.name} have changed since the overlay was trained on it.")
    parent_block = get_embedding_block(load_language_model(parent, torch.device("cpu")))
    deltas = {
        name: weight - classifier_block[name] + _get_dense_delta(overlay, name, weight)
        for name, weight in parent_block.items()
    }
    embedding_delta = EmbeddingDelta(deltas.pop(INPUT_EMBEDDINGS))
    metadata = create_classifier_binding(classifier, overlay.method)
    replacement = Overlay(metadata, embedding_delta, deltas, directory=overlay.directory)
    record_seen_rows(replacement.fingerprint, parents=[overlay.fingerprint])
    return replacement


def _load_compatible_classifier(classifier: Checkpoint, overlay: Overlay) -> Model:
    get_class_names(classifier)  # raises for any other model, before its weights are loaded
    model = load_unpacked(classifier)
    check_compatibility(overlay, classifier, model)
    return model


def _get_dense_delta(overlay: Overlay, name: str, weight: Tensor) -> Tensor | int:
    """Return the delta for the weight `name` of the embedding block, or 0 if `overlay` has none."""
    if name == INPUT_EMBEDDINGS and overlay.embedding_delta:
        return overlay.embedding_delta.lookup(torch.arange(len(weight)))
    return overlay.block_deltas.get(name, 0)
