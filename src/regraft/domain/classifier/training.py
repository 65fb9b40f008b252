"""Fine-tunes a pretrained model into a sequence classifier."""

import logging
from dataclasses import dataclass, field
from typing import Unpack

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from regraft.data.source import DataInput, Source, as_source
from regraft.data.texts import read_texts
from regraft.domain.classifier.embeddings import get_embedding_block
from regraft.domain.classifier.labels import format_labels, get_distinct_labels, match_labels, normalize_label
from regraft.domain.classifier.loading import list_model_inputs, load_trainable, publish_classifier
from regraft.domain.classifier.tokenization import EncodedText, WindowTokenizer
from regraft.domain.inputs import get_text_key, iter_checked_records
from regraft.domain.metadata import EmbeddingMode
from regraft.domain.overlay.compatibility import is_sequence_classifier
from regraft.domain.overlay.hooks import forward_with_overlays
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint
from regraft.models.names import NameOrPath
from regraft.storage.hashing import hash_values
from regraft.storage.outputs import OutputDirectory
from regraft.training.batching import split_validation
from regraft.training.config import TrainingConfig, TrainingOptions
from regraft.training.seeding import seed_rng
from regraft.training.trainer import (
    TRAINING_WEIGHT_COPIES,
    BatchMetrics,
    TrainingTask,
    TrainResult,
    resolve_training_device,
    run_training,
)

logger = logging.getLogger(__name__)

_MAX_CLASSES = 10_000
_MAX_EXAMPLE_TOKENS = 2048  # the activations of all windows of an example are in memory at once

# The default learning rate is BERT's at its hidden size, and inversely proportional to the square of a smaller one.
_REFERENCE_HIDDEN_SIZE = 768
_REFERENCE_LEARNING_RATE = 5e-5
_MAX_LEARNING_RATE = 4e-4

# A narrower model, or a task with more classes, does not converge in the trainer's default of 40 steps.
_MAX_SHORT_SCHEDULE_CLASSES = 4
_LONG_SCHEDULE_STEPS = 150
_MIN_BATCH_ROWS = 16


class ClassifierTrainingOptions(TrainingOptions, total=False):
    """The keyword arguments of `ClassifierTrainingConfig`."""

    embeddings: EmbeddingMode


class ClassifierTrainingConfig(TrainingConfig):
    """The options of `train_classifier`."""

    embeddings: EmbeddingMode = Field("frozen", description="Whether the embedding block is frozen or trained.")


@dataclass(frozen=True)
class ClassifierTrainResult(TrainResult):
    """The summary of a classifier's training run. `labels` lists the classes that were found in the data."""

    labels: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _LabeledExample(EncodedText):
    class_index: int


@dataclass
class _ClassificationTask(TrainingTask[_LabeledExample]):
    window_tokenizer: WindowTokenizer

    min_rows_per_step = 8  # the gradient of one or two long texts is too noisy to converge

    def compute_loss(self, examples: list[_LabeledExample]) -> tuple[Tensor, int]:
        logits, targets = self._compute_logits(examples)
        return F.cross_entropy(logits, targets, reduction="sum"), len(examples)

    def compute_validation_metrics(self, examples: list[_LabeledExample]) -> BatchMetrics:
        logits, targets = self._compute_logits(examples)
        loss = F.cross_entropy(logits, targets, reduction="sum")
        return BatchMetrics(float(loss), len(examples), int((logits.argmax(-1) == targets).sum()))

    def _compute_logits(self, examples: list[_LabeledExample]) -> tuple[Tensor, Tensor]:
        """Return each example's mean logits over its windows, and its class index."""
        windows = [window for example in examples for window in example.windows]
        inputs = self.window_tokenizer.collate(windows)
        window_logits = forward_with_overlays(self.model, inputs, [None] * len(windows))  # [windows, classes]
        window_counts = [len(example.windows) for example in examples]
        text_logits = torch.stack([logits.mean(0) for logits in window_logits.split(window_counts)])
        return text_logits, torch.tensor([example.class_index for example in examples], device=text_logits.device)


class _LongClassificationTask(_ClassificationTask):
    min_steps = _LONG_SCHEDULE_STEPS


def train_classifier(
    data: DataInput,
    model: NameOrPath,
    output: NameOrPath,
    *,
    overwrite: bool = False,
    **options: Unpack[ClassifierTrainingOptions],
) -> ClassifierTrainResult:
    """Fine-tune a pretrained model into a classifier. If the process is killed, the same call resumes.

    Args:
        data: Labelled texts or sentence pairs: a file, a hub data set, a DataFrame, a Dataset or a list of dicts.
        model: The pretrained model, as a directory or a hub name.
        output: The directory for the classifier.
        overwrite: Whether to replace an earlier output.
        **options: The fields of `ClassifierTrainingConfig`.
    """
    config = ClassifierTrainingConfig(**options)
    device, _ = resolve_training_device(config)
    source = as_source(data)
    texts, labels = _read_training_rows(source)
    class_names = _find_classes(labels)
    logger.info("Found %d classes: %s.", len(class_names), format_labels(class_names))
    checkpoint = Checkpoint(model)

    inputs = [source, *list_model_inputs(checkpoint)]
    with OutputDirectory(output, overwrite=overwrite, inputs=inputs) as output_directory:
        with seed_rng(config.seed, device):
            network, window_tokenizer = load_trainable(checkpoint, device, TRAINING_WEIGHT_COPIES, class_names)
        for weight in get_embedding_block(network).values():
            weight.requires_grad_(config.embeddings == "trained")
        examples = _create_examples(texts, labels, class_names, window_tokenizer)
        train_examples, validation_examples = split_validation(examples, texts, config.validation, config.seed)
        cache_key = hash_values(checkpoint.fingerprint, [get_text_key(text) for text in texts], labels)
        hidden_size = getattr(network.config.get_text_config(), "hidden_size", _REFERENCE_HIDDEN_SIZE)
        learning_rate = _get_default_learning_rate(hidden_size)
        task_class = _ClassificationTask
        if hidden_size < _REFERENCE_HIDDEN_SIZE or len(class_names) > _MAX_SHORT_SCHEDULE_CLASSES:
            task_class = _LongClassificationTask
            config = _limit_batch_rows(config, len(train_examples))
        task = task_class(network, train_examples, validation_examples, cache_key, learning_rate, window_tokenizer)
        result = run_training(task, config, output_directory.work_directory, output_directory.log_directory)
        publish_classifier(
            network,
            checkpoint,
            output_directory,
            embeddings=config.embeddings,
            parent=None if is_sequence_classifier(checkpoint) else checkpoint,
            labeled_texts=texts,
        )
    return ClassifierTrainResult(**vars(result), labels=class_names)


def _get_default_learning_rate(hidden_size: int) -> float:
    scale = max(1.0, _REFERENCE_HIDDEN_SIZE / hidden_size) ** 2
    return min(_MAX_LEARNING_RATE, _REFERENCE_LEARNING_RATE * scale)


def _limit_batch_rows(config: ClassifierTrainingConfig, row_count: int) -> ClassifierTrainingConfig:
    """Unless the caller set a batch size, use smaller batches on small data, which gives more steps at equal cost."""
    if config.batch_rows or "batch_tokens" in config.model_fields_set:
        return config
    return config.model_copy(update={"batch_rows": max(_MIN_BATCH_ROWS, row_count // _LONG_SCHEDULE_STEPS)})


def _read_training_rows(source: Source) -> tuple[list[str], list[str]]:
    texts = []
    labels = []
    for record in iter_checked_records(read_texts(source, "train", labeled=True)):
        texts.append(record.values[0])
        labels.append(record.values[1])
    return texts, labels


def _create_examples(
    texts: list[str], labels: list[str], class_names: list[str], window_tokenizer: WindowTokenizer
) -> list[_LabeledExample]:
    """Encode the rows. Of a text above `_MAX_EXAMPLE_TOKENS`, keep evenly spaced windows from the first to the last."""
    class_indices = match_labels(class_names, class_names)
    examples = []
    subsampled_count = 0
    for encoded, label in zip(window_tokenizer.encode(texts), labels, strict=True):
        windows = encoded.windows
        max_window_count = max(2, _MAX_EXAMPLE_TOKENS // max(map(len, windows)))
        if len(windows) > max_window_count:
            last_index = len(windows) - 1
            windows = [windows[step * last_index // (max_window_count - 1)] for step in range(max_window_count)]
            subsampled_count += 1
        examples.append(_LabeledExample(windows, class_indices[normalize_label(label)]))
    if subsampled_count:
        logger.info(
            "Texts above %d tokens (%d rows) are trained on a sample of their windows.",
            _MAX_EXAMPLE_TOKENS,
            subsampled_count,
        )
    return examples


def _find_classes(labels: list[str]) -> list[str]:
    """Return the class names. Raise `RegraftError` if their number suggests that the wrong column was read."""
    class_names = get_distinct_labels(labels)
    if len(class_names) == 1:
        raise RegraftError(
            f"The {len(labels):,} rows have only the label {class_names[0]!r}. "
            'Check `columns["label"]`, and `limit` on a sorted file.'
        )
    if len(class_names) > _MAX_CLASSES or len(class_names) == len(labels) > 10:
        raise RegraftError(
            f'The {len(labels):,} rows have {len(class_names):,} different labels. Check `columns["label"]`.'
        )
    return class_names
