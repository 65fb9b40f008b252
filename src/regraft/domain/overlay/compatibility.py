"""Binds an overlay to a classifier or to a parent model, and checks that binding when the overlay is used."""

import torch
import torch.nn.functional as F
from torch import Tensor

from regraft.domain.metadata import ClassifierMetadata, OverlayMetadata
from regraft.domain.overlay.model import Overlay
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint, Model
from regraft.storage.hashing import hash_values

_SAMPLED_ROW_COUNT = 32
# Fine-tuned input embeddings keep a cosine similarity above 0.99 with their parent's. Unrelated ones are near 0.
_MIN_COSINE_SIMILARITY = 0.8


def is_sequence_classifier(checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` was saved with a sequence classification head."""
    return any(name.endswith("ForSequenceClassification") for name in checkpoint.config.architectures or [])


def get_class_names(classifier: Checkpoint) -> list[str]:
    """Return the class names in logit order. Raise `RegraftError` unless `classifier` is a single-label classifier."""
    config = classifier.config
    if not is_sequence_classifier(classifier):
        raise RegraftError(f"{classifier.name} is not a sequence classifier. Train one with `regraft domain train`.")
    if config.problem_type == "multi_label_classification":
        raise RegraftError(f"{classifier.name} is a multi-label classifier. Only single-label ones are supported.")
    if config.problem_type == "regression" or config.num_labels < 2:
        raise RegraftError(f"{classifier.name} has a regression head. Only classification heads are supported.")
    # The keys of some published classifiers start at 1 or have gaps. Their order is still that of the logits.
    class_names = [str(config.id2label[key]) for key in sorted(config.id2label)]
    if len(set(class_names)) < len(class_names):
        raise RegraftError(f"{classifier.name} has duplicate class names. Correct id2label in its config.json.")
    return class_names


def compute_classifier_fingerprint(classifier: Checkpoint) -> str:
    """Return a hash of the weights and class names. Saved overlays contain it, so its definition must not change."""
    return hash_values(classifier.weights_fingerprint, get_class_names(classifier))


def create_classifier_binding(classifier: Checkpoint, method: str) -> OverlayMetadata:
    """Return the metadata of an overlay that is compatible with `classifier` only."""
    return OverlayMetadata(
        method=method,
        tokenizer_fingerprint=classifier.vocabulary_fingerprint,
        architecture=_describe_architecture(classifier),
        classifier=classifier.resolved_name,
        classifier_fingerprint=compute_classifier_fingerprint(classifier),
    )


def create_parent_binding(parent: Checkpoint, method: str) -> OverlayMetadata:
    """Return the metadata of an overlay that is compatible with every classifier fine-tuned from `parent`."""
    return OverlayMetadata(
        method=method,
        tokenizer_fingerprint=parent.vocabulary_fingerprint,
        architecture=_describe_architecture(parent),
        parent=parent.resolved_name,
        parent_fingerprint=parent.weights_fingerprint,
    )


def sample_embedding_rows(model: Model) -> Tensor:
    """Return evenly spaced rows of the input embeddings, which identify the descendants of a parent model."""
    weight = model.get_input_embeddings().weight
    token_ids = torch.linspace(0, len(weight) - 1, _SAMPLED_ROW_COUNT).long()
    return weight[token_ids].detach().to("cpu", torch.float32)


def check_compatibility(overlay: Overlay, classifier: Checkpoint, model: Model) -> None:
    """Raise `RegraftError` if `overlay` was made for another model. `model` is the loaded `classifier`."""
    reason = _find_incompatibility(overlay, classifier, model)
    if reason:
        origin = overlay.metadata.classifier or overlay.metadata.parent
        raise RegraftError(f"The overlay was made for {origin} and is incompatible with {classifier.name}: {reason}.")


def _find_incompatibility(overlay: Overlay, classifier: Checkpoint, model: Model) -> str | None:
    binding = overlay.metadata
    architecture = _describe_architecture(classifier)
    if binding.architecture != architecture:
        return f"the architectures are {binding.architecture} and {architecture}"
    if binding.tokenizer_fingerprint != classifier.vocabulary_fingerprint:
        return "their tokenizers differ"
    if binding.classifier_fingerprint:
        is_same_classifier = binding.classifier_fingerprint == compute_classifier_fingerprint(classifier)
        return None if is_same_classifier else "their weights or labels differ"

    metadata = ClassifierMetadata.from_checkpoint(classifier)
    if metadata.parent_fingerprint:
        is_same_parent = metadata.parent_fingerprint == binding.parent_fingerprint
        return None if is_same_parent else f"the classifier was fine-tuned from other weights ({metadata.parent})"
    if overlay.parent_sample is not None:
        similarity = _compute_centered_cosine_similarity(sample_embedding_rows(model), overlay.parent_sample.cpu())
        if similarity >= _MIN_COSINE_SIMILARITY:
            return None
    return "their input embeddings are unrelated"


def _compute_centered_cosine_similarity(first: Tensor, second: Tensor) -> float:
    centered_first = (first - first.mean(0)).flatten()
    centered_second = (second - second.mean(0)).flatten()
    return float(F.cosine_similarity(centered_first, centered_second, dim=0))


def _describe_architecture(checkpoint: Checkpoint) -> str:
    config = checkpoint.config.get_text_config()
    sizes = [str(getattr(config, key, "?")) for key in ("num_hidden_layers", "hidden_size", "vocab_size")]
    return f"{config.model_type} ({' x '.join(sizes)})"
