"""Loads a classifier as a stock transformers model with writable weights, and saves one."""

from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification

from regraft.devices.capabilities import require_memory
from regraft.distributed.env import is_main_process
from regraft.domain.classifier.cls_only import enable_cls_only_last_layer
from regraft.domain.classifier.tokenization import WindowTokenizer
from regraft.domain.metadata import ClassifierMetadata, EmbeddingMode
from regraft.models.checkpoint import Checkpoint, Model
from regraft.models.names import create_reference, resolve_reference
from regraft.storage.outputs import OutputDirectory
from regraft.storage.seen_rows import record_seen_rows
from regraft.training.outputs import publish_on_all_ranks


def load_unpacked(checkpoint: Checkpoint) -> Model:
    """Load the classifier on the CPU in float32, without prepacking its linear layers."""
    return checkpoint.load(torch.float32, torch.device("cpu"), AutoModelForSequenceClassification)


def load_trainable(
    checkpoint: Checkpoint, device: torch.device, weight_copies: int, class_names: list[str] | None = None
) -> tuple[Model, WindowTokenizer]:
    """Load the classifier for training, after checking that `device` has memory for `weight_copies` of its weights.

    With `class_names`, the model gets a head for those classes, and `checkpoint` may be a language model.
    """
    weight_bytes = checkpoint.count_parameters(AutoModelForSequenceClassification) * torch.float32.itemsize
    require_memory(weight_bytes * weight_copies, [device], "training", "Use a smaller model.")
    head_config = None
    if class_names:
        head_config = {
            "id2label": dict(enumerate(class_names)),
            "label2id": {name: index for index, name in enumerate(class_names)},
            "problem_type": "single_label_classification",
        }
    model = checkpoint.load(torch.float32, device, AutoModelForSequenceClassification, head_config)
    model.requires_grad_(True)
    window_tokenizer = WindowTokenizer(model, checkpoint.tokenizer)
    enable_cls_only_last_layer(model, window_tokenizer)
    return model, window_tokenizer


def publish_classifier(
    model: Model,
    initial_checkpoint: Checkpoint,
    output: OutputDirectory,
    *,
    embeddings: EmbeddingMode | None = None,
    parent: Checkpoint | None = None,
    labeled_texts: Iterable[str] = (),
    unlabeled_texts: Iterable[str] = (),
    overlay_fingerprints: Iterable[str] = (),
) -> None:
    """Save `model` in `output`, and record its training rows. Under torchrun, every rank must call this.

    Args:
        model: The classifier to save.
        initial_checkpoint: The model that it was derived from, whose tokenizer, metadata and seen rows it inherits.
        output: The checked output directory.
        embeddings: Replaces the recorded embedding mode.
        parent: The language model to record, unless `initial_checkpoint` records one.
        labeled_texts: The texts that it was trained on with labels.
        unlabeled_texts: The texts that it was trained on without labels.
        overlay_fingerprints: The overlays that were merged into it, whose seen rows it inherits.
    """
    metadata = ClassifierMetadata.from_checkpoint(initial_checkpoint)
    parent_name = None
    parent_fingerprint = metadata.parent_fingerprint
    if metadata.parent:
        parent_name = resolve_reference(metadata.parent, initial_checkpoint.directory, parent_fingerprint)
    elif parent:
        parent_name = parent.resolved_name
        parent_fingerprint = parent.weights_fingerprint
    metadata = ClassifierMetadata(
        parent=parent_name and create_reference(parent_name, output.path, parent_fingerprint),
        parent_fingerprint=parent_fingerprint,
        embeddings=embeddings or metadata.embeddings,
    )

    def write_files(staging_directory: Path) -> None:
        model.save_pretrained(staging_directory)
        initial_checkpoint.tokenizer.save_pretrained(staging_directory)
        metadata.save(staging_directory)

    publish_on_all_ranks(output, write_files)
    if is_main_process():
        record_seen_rows(
            Checkpoint(output.path).weights_fingerprint,
            labeled=labeled_texts,
            unlabeled=unlabeled_texts,
            parents=[initial_checkpoint.weights_fingerprint, *overlay_fingerprints],
        )


def list_model_inputs(checkpoint: Checkpoint) -> list[object]:
    """Return `checkpoint` and the models that it depends on, which no output may replace."""
    metadata = ClassifierMetadata.from_checkpoint(checkpoint)
    parent = metadata.parent and resolve_reference(metadata.parent, checkpoint.directory, metadata.parent_fingerprint)
    return [checkpoint, checkpoint.adapter_parent, parent]
