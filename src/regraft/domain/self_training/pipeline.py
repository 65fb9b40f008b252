"""Runs self-training: computes pseudo-labels, decides whether to adapt, trains the student and validates it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from scipy.special import softmax

from regraft.distributed.collectives import map_across_ranks
from regraft.domain.classifier.loading import load_unpacked
from regraft.domain.classifier.model import Classifier
from regraft.domain.overlay.compatibility import create_classifier_binding
from regraft.domain.overlay.model import Overlay
from regraft.domain.self_training.config import AdaptConfig
from regraft.domain.self_training.dataset import TargetDataset
from regraft.domain.self_training.labeler import PseudoLabeler, PseudoLabels
from regraft.domain.self_training.report import AdaptationSkipped, SelfTrainingReport
from regraft.domain.self_training.student import Student
from regraft.domain.teachers.base import Precision, Teacher
from regraft.domain.teachers.feature_cache import FeatureCache, FloatArray
from regraft.domain.teachers.loading import load_teachers
from regraft.domain.teachers.ridge import compute_correlation
from regraft.errors import RegraftError
from regraft.models.checkpoint import Model
from regraft.storage.result_cache import open_result_cache
from regraft.training.trainer import resolve_training_device, should_train_in_int8

log = logging.getLogger(__name__)

_INT8_PROBE_TEXT_COUNT = 16
_MIN_INT8_CORRELATION = 0.98
_VALIDATION_TEXTS_PER_STRATUM = 100
_MIN_PSEUDO_LABEL_GAIN = 0.01
_MIN_STUDENT_GAIN = 0.005


@dataclass(frozen=True)
class SelfTrainingPipeline:
    """One self-training run. `teachers` is None for the default teacher."""

    classifier: Classifier
    dataset: TargetDataset
    teachers: Sequence[str | Teacher] | None
    config: AdaptConfig
    work_directory: Path
    log_directory: Path

    def train_overlay(self) -> Overlay:
        """Return an overlay with the report in its metadata. It has no tensors if adaptation is skipped."""
        try:
            pseudo_labels = self._compute_pseudo_labels()
            student = Student(self.classifier.checkpoint, self.dataset, pseudo_labels, self.config, train_all=False)
            overlay = student.train_overlay(self.work_directory, self.log_directory)
            report = self._validate_student(pseudo_labels, partial(self._fast_classifier.logits, overlay=overlay))
        except AdaptationSkipped as skip:
            overlay = Overlay(create_classifier_binding(self.classifier.checkpoint, "self-train"))
            report = self._create_skip_report(skip)
        return replace(overlay, metadata=overlay.metadata.model_copy(update={"teaching": report}))

    def train_classifier(self) -> tuple[Model, SelfTrainingReport]:
        """Train every weight, and return the model and the report. The model is unchanged if adaptation is skipped."""
        try:
            pseudo_labels = self._compute_pseudo_labels()
            student = Student(self.classifier.checkpoint, self.dataset, pseudo_labels, self.config, train_all=True)
            student.train_all_weights(self.work_directory, self.log_directory)
            return student.model, self._validate_student(pseudo_labels, student.compute_logits)
        except AdaptationSkipped as skip:
            return load_unpacked(self.classifier.checkpoint), self._create_skip_report(skip)

    def _compute_pseudo_labels(self) -> PseudoLabels:
        PseudoLabeler.check_text_count(self.dataset)
        device, dtype = resolve_training_device(self.config)
        precision = Precision(device, dtype, int8=should_train_in_int8(self.config))
        teachers = load_teachers(self.teachers, precision, self.config.teacher_model)
        cache_path = Path(self.config.feature_cache or self.work_directory / "features.sqlite").expanduser()
        with open_result_cache(cache_path) as result_cache:
            labeler = PseudoLabeler(self._fast_classifier, self.dataset, FeatureCache(result_cache))
            pseudo_labels = labeler.compute_pseudo_labels(teachers)
        estimated_gain = pseudo_labels.estimate_gain(pseudo_labels.logits.argmax(1))
        if estimated_gain < _MIN_PSEUDO_LABEL_GAIN and not self.dataset.labels:
            raise AdaptationSkipped(
                f"the pseudo-labels differ from the classifier on {pseudo_labels.is_changed.mean():.1%} of the texts, "
                f"for an estimated gain of {100 * estimated_gain:.1f} points, below the minimum of "
                f"{100 * _MIN_PSEUDO_LABEL_GAIN:.1f}. The classifier may already fit these texts. To go further, pass "
                "a stronger `teacher` or some `labeled` rows",
                pseudo_labels.teacher_weights,
            )
        return pseudo_labels

    @cached_property
    def _fast_classifier(self) -> Classifier:
        """The classifier in int8, if that is faster here and gives nearly the same logits."""
        if self.classifier.int8 or not should_train_in_int8(self.config):
            return self.classifier
        probe_texts = self.dataset.texts[:_INT8_PROBE_TEXT_COUNT]
        try:
            quantized = Classifier(self.classifier.checkpoint, "float32", "cpu", "int8")
        except RegraftError as error:
            log.info("The classifier runs in float32: %s", error)
            return self.classifier
        correlation = compute_correlation(self.classifier.logits(probe_texts), quantized.logits(probe_texts))
        if correlation >= _MIN_INT8_CORRELATION:
            return quantized
        log.info("The classifier runs in float32: its int8 logits have correlation %.3f with those.", correlation)
        return self.classifier

    def _validate_student(
        self, pseudo_labels: PseudoLabels, compute_logits: Callable[[Sequence[str]], FloatArray]
    ) -> SelfTrainingReport:
        """Estimate the student's gain on a sample, stratified by whether the pseudo-label changes the prediction."""
        rng = np.random.default_rng(0)
        estimated_gain = 0.0
        for is_member in (pseudo_labels.is_changed, ~pseudo_labels.is_changed):
            indices = rng.permutation(np.flatnonzero(is_member))[:_VALIDATION_TEXTS_PER_STRATUM]
            if len(indices):
                texts = [self.dataset.texts[index] for index in indices]
                predictions = map_across_ranks(
                    lambda shard: compute_logits(shard).argmax(1).tolist() if shard else [], texts
                )
                stratum_gain = pseudo_labels.estimate_gain(np.array(predictions), indices)
                estimated_gain += float(is_member.mean()) * stratum_gain
        # Labeled rows are evidence in themselves, so only a student that got worse is discarded.
        min_gain = -_MIN_STUDENT_GAIN if self.dataset.labels else _MIN_STUDENT_GAIN
        if estimated_gain < min_gain:
            raise AdaptationSkipped(
                f"the estimated gain after training is {100 * estimated_gain:.1f} points, below the minimum of "
                f"{100 * min_gain:.1f}. Try more `epochs` or another `learning_rate`",
                pseudo_labels.teacher_weights,
            )
        class_prior = softmax(pseudo_labels.logits, axis=1).mean(0)
        return SelfTrainingReport(
            texts=len(self.dataset.texts),
            estimated_gain=estimated_gain,
            shares=dict(zip(self.classifier.labels, class_prior.tolist(), strict=True)),
            by_sentences=pseudo_labels.uses_sentences,
            teachers=pseudo_labels.teacher_weights,
        )

    def _create_skip_report(self, skip: AdaptationSkipped) -> SelfTrainingReport:
        return SelfTrainingReport(texts=len(self.dataset.texts), declined=skip.reason, teachers=skip.teacher_weights)
