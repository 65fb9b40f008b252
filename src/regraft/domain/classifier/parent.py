"""Finds and loads a classifier's parent, the pretrained language model that it was fine-tuned from."""

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM, AutoModelForMaskedLM

from regraft.domain.metadata import ClassifierMetadata
from regraft.domain.overlay.compatibility import is_sequence_classifier
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint, Model
from regraft.models.names import NameOrPath


def find_parent(classifier: Checkpoint, model: NameOrPath | None) -> Checkpoint:
    """Return `model` if it is given, and otherwise the parent that the classifier's metadata or model card names."""
    if model:
        return Checkpoint(model)
    metadata = ClassifierMetadata.from_checkpoint(classifier)
    if metadata.parent:
        return Checkpoint.from_reference(metadata.parent, classifier.directory, metadata.parent_fingerprint)
    if classifier.declared_parent:
        return Checkpoint(classifier.declared_parent)
    raise RegraftError(f"{classifier.name} does not record its parent language model. Pass it as `model`.")


def is_masked_lm(parent: Checkpoint) -> bool:
    """Return whether `parent` is a masked language model, as opposed to a causal one."""
    return type(parent.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(parent.config, "is_decoder", False)


def load_language_model(parent: Checkpoint, device: torch.device) -> Model:
    """Load `parent` in float32 with its language modelling head."""
    if is_sequence_classifier(parent):
        raise RegraftError(f"{parent.name} is a classifier, with no trained language head. Pass its parent as `model`.")
    if parent.config.is_encoder_decoder:
        raise RegraftError(f'{parent.name} is an encoder-decoder, which only `method="self-train"` supports.')
    model_class = AutoModelForMaskedLM if is_masked_lm(parent) else AutoModelForCausalLM
    parent.count_parameters(model_class)  # raises for an unsupported architecture, before the weights are downloaded
    return parent.load(torch.float32, device, model_class)
