"""Trains an overlay, or every weight of a classifier, on pseudo-labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import softmax
from torch import Tensor, nn

from regraft.domain.classifier.head import get_output_layer
from regraft.domain.classifier.inference import compute_text_logits
from regraft.domain.classifier.loading import load_trainable
from regraft.domain.classifier.tokenization import WindowTokenizer
from regraft.domain.overlay.compatibility import create_classifier_binding
from regraft.domain.overlay.hooks import forward_with_overlays
from regraft.domain.overlay.model import EmbeddingDelta, Overlay
from regraft.domain.self_training.dataset import TargetDataset
from regraft.domain.self_training.labeler import PseudoLabels
from regraft.domain.teachers.feature_cache import FloatArray
from regraft.domain.teachers.ridge import RidgeRegression, compute_column_scales
from regraft.models.checkpoint import Checkpoint, Model
from regraft.storage.hashing import hash_values
from regraft.training.batching import split_validation
from regraft.training.config import TrainingConfig
from regraft.training.frozen_layers import disable_dropout
from regraft.training.trainer import (
    TRAINING_WEIGHT_COPIES,
    TrainingTask,
    autocast_to,
    plan_steps,
    resolve_training_device,
    run_training,
)

_MAX_EXAMPLE_TOKENS = 320
_TRAINING_FRACTION = 0.5  # of the texts, chosen mostly among those that the initial student gets wrong
_MIN_TRAINING_TEXTS = 400
_MIN_EPOCHS = 2
_BATCH_TOKENS = 512
_HEAD_PENALTY = 0.05
_MAX_RANK = 32
_MAX_OVERLAY_FRACTION = 0.04  # of the size of the classifier's weight files
_OVERLAY_LEARNING_RATE = 0.03  # times the standard deviation of the input embeddings
_FULL_LEARNING_RATE = 3e-5
_EMBEDDING_STEP_SCALE = 1.5
_HEAD_STEP_SCALE = 0.15
_FREQUENT_TOKEN_COUNT = 100  # a token in fewer examples than this takes smaller steps


@dataclass(frozen=True)
class DistillationExample:
    """One window of a text, and its target probability for each class. Its length is its token count."""

    token_ids: list[int]
    probabilities: list[float]

    def __len__(self) -> int:
        return len(self.token_ids)


class TrainableOverlay(nn.Module):
    """An overlay's parameters, scaled so that one learning rate moves each in proportion to the weight it changes."""

    def __init__(
        self, checkpoint: Checkpoint, model: Model, examples: Sequence[DistillationExample], initial: Overlay, seed: int
    ) -> None:
        """`initial` has the head and bias deltas to start from. The embedding delta starts at zero."""
        super().__init__()
        embeddings = model.get_input_embeddings().weight.detach()
        head_weight = get_output_layer(model).weight.detach()
        hidden_size = embeddings.shape[1]
        all_token_ids = torch.tensor([token_id for example in examples for token_id in set(example.token_ids)])
        token_ids, example_counts = all_token_ids.unique(return_counts=True)
        max_bytes = _MAX_OVERLAY_FRACTION * sum(file.stat().st_size for file in checkpoint.get_weight_files())
        affordable_rank = int(max_bytes / torch.float32.itemsize / (len(token_ids) + hidden_size))
        rank = max(1, min(_MAX_RANK, hidden_size, affordable_rank))
        basis = torch.randn(rank, hidden_size, generator=torch.Generator().manual_seed(seed)) / math.sqrt(hidden_size)

        self.values = nn.Parameter(embeddings.new_zeros(len(token_ids), rank))
        self.basis = nn.Parameter(basis.to(embeddings))
        self.head_delta = nn.Parameter(torch.zeros_like(head_weight))
        self._initial = initial.to(embeddings.device)
        self.bias_delta = None if self._initial.bias_delta is None else nn.Parameter(self._initial.bias_delta.clone())
        self._token_ids = token_ids.to(embeddings.device)
        self._head_scale = _HEAD_STEP_SCALE * float(head_weight.std() / embeddings.std())
        # Adam would move a token that occurs once as far as any other, and its gradient is mostly noise.
        reliabilities = example_counts / (example_counts + _FREQUENT_TOKEN_COUNT)
        self._token_scales = _EMBEDDING_STEP_SCALE * (hidden_size / rank * reliabilities).sqrt()[:, None].to(embeddings)

    def to_overlay(self) -> Overlay:
        """Return an overlay whose tensors pass gradients to these parameters."""
        assert self._initial.head_delta is not None
        return Overlay(
            self._initial.metadata,
            EmbeddingDelta(self.values * self._token_scales, self._token_ids, self.basis),
            head_delta=self._initial.head_delta + self.head_delta * self._head_scale,
            bias_delta=self.bias_delta,
        )


@dataclass
class DistillationTask(TrainingTask[DistillationExample]):
    """Cross-entropy against soft labels. Without `trainable_overlay`, the model's own weights are trained."""

    window_tokenizer: WindowTokenizer
    trainable_overlay: TrainableOverlay | None

    allows_int8_frozen_layers = True
    min_rows_per_step = 8  # a batch holds only one to three long texts, and Adam weights every step equally

    def compute_loss(self, examples: list[DistillationExample]) -> tuple[Tensor, int]:
        """Return the summed cross-entropy and the number of examples."""
        inputs = self.window_tokenizer.collate([example.token_ids for example in examples])
        overlay = self.trainable_overlay.to_overlay() if self.trainable_overlay else None
        logits = forward_with_overlays(self.model, inputs, [overlay] * len(examples))
        targets = logits.new_tensor([example.probabilities for example in examples])
        return F.cross_entropy(logits, targets, reduction="sum"), len(examples)


class Student:
    """A trainable copy of a classifier, with the examples that it learns from."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dataset: TargetDataset,
        pseudo_labels: PseudoLabels,
        config: TrainingConfig,
        train_all: bool,
    ) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._device, self._dtype = resolve_training_device(config)
        weight_copies = TRAINING_WEIGHT_COPIES if train_all else 2
        self.model, self._window_tokenizer = load_trainable(checkpoint, self._device, weight_copies)
        disable_dropout(self.model)

        has_bias = get_output_layer(self.model).bias is not None
        head_delta, bias_delta = fit_head_delta(pseudo_labels, has_bias)
        self._initial_overlay = Overlay(
            create_classifier_binding(checkpoint, "self-train"),
            head_delta=torch.tensor(head_delta, dtype=torch.float32),
            bias_delta=torch.tensor(bias_delta, dtype=torch.float32) if has_bias else None,
        )
        initial_logits = pseudo_labels.classifier_logits + pseudo_labels.head_features @ head_delta.T + bias_delta
        text_indices = range(len(dataset.texts))
        train_indices, validation_indices = split_validation(
            text_indices, text_indices, config.validation or 0, config.seed
        )
        priorities = _compute_priorities(pseudo_labels, initial_logits, config.seed)
        priorities[list(dataset.labels)] = np.inf
        train_count = max(_MIN_TRAINING_TEXTS, len(dataset.labels), round(_TRAINING_FRACTION * len(train_indices)))
        train_indices = sorted(train_indices, key=lambda index: -priorities[index])[:train_count]

        def build_examples(indices: list[int]) -> list[DistillationExample]:
            texts = [dataset.texts[index] for index in indices]
            windows = self._window_tokenizer.encode_truncated(texts, _MAX_EXAMPLE_TOKENS)
            probabilities = softmax(pseudo_labels.logits, axis=1)[indices].tolist()
            return list(map(DistillationExample, windows, probabilities, strict=True))

        self._train_examples = build_examples(train_indices)
        self._validation_examples = build_examples(validation_indices)
        train_windows = [example.token_ids for example in self._train_examples]
        self._key = hash_values(
            checkpoint.fingerprint, train_all, train_windows, pseudo_labels.logits.round(2).tolist()
        )

    def train_overlay(self, work_directory: Path, log_directory: Path) -> Overlay:
        """Train an overlay on the frozen model, and return it on the CPU."""
        trainable_overlay = TrainableOverlay(
            self._checkpoint, self.model, self._train_examples, self._initial_overlay, self._config.seed
        )
        self.model.requires_grad_(False)
        self.model.trainable_overlay = trainable_overlay  # the trainer optimizes the model's parameters
        embedding_std = float(self.model.get_input_embeddings().weight.std())
        learning_rate = float(f"{_OVERLAY_LEARNING_RATE * embedding_std:.2g}")
        self._run_training(trainable_overlay, learning_rate, work_directory, log_directory)
        return trainable_overlay.to_overlay().to(torch.device("cpu"))

    def train_all_weights(self, work_directory: Path, log_directory: Path) -> None:
        """Train `model` in place."""
        output_layer = get_output_layer(self.model)
        initial_overlay = self._initial_overlay.to(self._device)
        assert initial_overlay.head_delta is not None
        with torch.no_grad():
            output_layer.weight.add_(initial_overlay.head_delta)
            if initial_overlay.bias_delta is not None:
                output_layer.bias.add_(initial_overlay.bias_delta)
        self._run_training(None, _FULL_LEARNING_RATE, work_directory, log_directory)

    def compute_logits(self, texts: Sequence[str]) -> FloatArray:
        """Return the [texts, classes] logits of `model`, without an overlay."""
        with autocast_to(self._device, self._dtype):
            return compute_text_logits(self.model, self._window_tokenizer, texts, [None] * len(texts)).numpy()

    def _run_training(
        self,
        trainable_overlay: TrainableOverlay | None,
        learning_rate: float,
        work_directory: Path,
        log_directory: Path,
    ) -> None:
        task = DistillationTask(
            self.model,
            self._train_examples,
            self._validation_examples,
            self._key,
            learning_rate,
            self._window_tokenizer,
            trainable_overlay,
        )
        config = self._config
        if "batch_tokens" not in config.model_fields_set:
            config = config.model_copy(update={"batch_tokens": _BATCH_TOKENS})
        if config.epochs is None:
            _, epoch_count = plan_steps(task, config)
            config = config.model_copy(update={"epochs": max(_MIN_EPOCHS, epoch_count)})
        run_training(task, config, work_directory, log_directory)


def fit_head_delta(pseudo_labels: PseudoLabels, has_bias: bool) -> tuple[FloatArray, FloatArray]:
    """Return the deltas to the output layer's weight and bias whose logits best fit the pseudo-labels.

    This takes no forward pass, and gives about half of the gain.
    """
    logit_deltas = pseudo_labels.logits - pseudo_labels.classifier_logits
    logit_deltas -= logit_deltas.mean(1, keepdims=True)
    features = pseudo_labels.head_features
    feature_means = features.mean(0) * has_bias
    delta_means = logit_deltas.mean(0) * has_bias
    column_scales = compute_column_scales(features)
    regression = RidgeRegression((features - feature_means) / column_scales, _HEAD_PENALTY)
    head_delta = regression.fit_coefficients(logit_deltas - delta_means).T / column_scales
    return head_delta, delta_means - head_delta @ feature_means


def _compute_priorities(pseudo_labels: PseudoLabels, initial_logits: FloatArray, seed: int) -> FloatArray:
    """Return a random priority for each text, which is higher where the student or the classifier has more to learn."""
    targets = softmax(pseudo_labels.logits, axis=1)
    student_errors = np.abs(targets - softmax(initial_logits, axis=1)).sum(1) / 2
    classifier_errors = np.abs(targets - softmax(pseudo_labels.classifier_logits, axis=1)).sum(1) / 2
    errors = np.maximum(student_errors, classifier_errors / 2)
    return np.log(errors + 0.02) + np.random.default_rng(abs(seed)).gumbel(scale=0.5, size=len(errors))
