"""Runs the classifier and the teachers over the target texts, and derives their pseudo-labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from regraft.domain.classifier.model import Classifier
from regraft.domain.self_training.config import MIN_TEXT_COUNT
from regraft.domain.self_training.consensus import compute_pseudo_logits
from regraft.domain.self_training.dataset import TargetDataset
from regraft.domain.self_training.evidence import TeacherEvaluator, WeightedTeacher
from regraft.domain.self_training.report import AdaptationSkipped
from regraft.domain.self_training.supervised import correct_with_labels
from regraft.domain.sentences import remove_boilerplate
from regraft.domain.teachers.base import Teacher, TeacherOutputs
from regraft.domain.teachers.feature_cache import FeatureCache, FloatArray
from regraft.domain.teachers.ridge import compute_column_scales, compute_correlation
from regraft.domain.teachers.sentence_consistency import SentenceConsistencyTeacher
from regraft.errors import RegraftError

log = logging.getLogger(__name__)

_MIN_CLASS_SIZE = 10
_MIN_CLEANED_CORRELATION = 0.6  # below it, the repeated sentences are what decides the class
_MIN_PSEUDO_LABEL_CORRELATION = 0.4
_LABELED_MARGIN = 8.0  # the logit of a true label, above those of the other classes
# Pseudo-labels overstate their own accuracy where they differ from the classifier. These are the measured excesses of
# the estimated gain for each changed prediction.
_BINARY_ESTIMATE_BIAS = 0.15
_MULTICLASS_ESTIMATE_BIAS = 0.35


@dataclass(frozen=True)
class PseudoLabels:
    """The training targets of the student, and the classifier's outputs for the same texts.

    Attributes:
        logits: The pseudo-labels, [texts, classes].
        classifier_logits: [texts, classes].
        head_features: The input of the classifier's output layer, [texts, features].
        teacher_weights: Each teacher's weight, by name.
    """

    logits: FloatArray
    classifier_logits: FloatArray
    head_features: FloatArray
    teacher_weights: dict[str, float]

    @property
    def is_changed(self) -> np.ndarray:
        """For each text, whether its pseudo-label differs from the classifier's prediction."""
        return self.logits.argmax(1) != self.classifier_logits.argmax(1)

    @property
    def uses_sentences(self) -> bool:
        """Whether the sentence-consistency teacher contributed."""
        return self.teacher_weights.get(SentenceConsistencyTeacher.name, 0) > 0

    def estimate_gain(self, predictions: np.ndarray, indices: np.ndarray | slice = slice(None)) -> float:
        """Return the accuracy that `predictions` for the texts at `indices` add to the classifier's, less the bias."""
        probabilities = softmax(self.logits[indices], axis=1)
        baseline_predictions = self.classifier_logits[indices].argmax(1)
        row_indices = np.arange(len(predictions))
        gains = probabilities[row_indices, predictions] - probabilities[row_indices, baseline_predictions]
        if not any(self.teacher_weights.values()):
            return float(gains.mean())
        bias = _BINARY_ESTIMATE_BIAS if self.logits.shape[1] == 2 else _MULTICLASS_ESTIMATE_BIAS
        return float((gains - bias * (gains > 0)).mean())


class PseudoLabeler:
    """Computes the pseudo-labels of one dataset for one classifier."""

    def __init__(self, classifier: Classifier, dataset: TargetDataset, cache: FeatureCache) -> None:
        self._classifier = classifier
        self._dataset = dataset
        self._cache = cache
        self._classifier_logits, self._head_features = self._classify_texts(dataset.texts)
        # The teachers see the texts without boilerplate. The student is trained on the original texts.
        self._texts = remove_boilerplate(dataset.texts)
        self._logits = self._classifier_logits
        if self._texts != dataset.texts:
            cleaned_logits, _ = self._classify_texts(self._texts)
            if compute_correlation(cleaned_logits, self._classifier_logits) >= _MIN_CLEANED_CORRELATION:
                self._logits = cleaned_logits
            else:
                self._texts = dataset.texts

    @staticmethod
    def check_text_count(dataset: TargetDataset) -> None:
        """Raise `AdaptationSkipped` if there are too few texts to weight a teacher, and no labeled rows."""
        if len(dataset.texts) < MIN_TEXT_COUNT and not dataset.labels:
            raise AdaptationSkipped(
                f"there are {len(dataset.texts)} distinct texts, below the minimum of {MIN_TEXT_COUNT}. Give more "
                "texts, or pass `labeled` rows"
            )

    def compute_pseudo_labels(self, teachers: Sequence[Teacher]) -> PseudoLabels:
        """Return the pseudo-labels. Raise `AdaptationSkipped` if nothing shows where the classifier is wrong."""
        dataset = self._dataset
        has_two_classes = _count_second_class(self._logits) >= _MIN_CLASS_SIZE
        if not has_two_classes and not dataset.labels and dataset.class_prior is None:
            raise AdaptationSkipped(
                f"the classifier's second most frequent prediction has {_count_second_class(self._logits)} texts, "
                f"below the minimum of {_MIN_CLASS_SIZE}, so training would collapse to one class. If the texts do "
                "have several classes, pass `class_prior` or `labeled` rows"
            )
        weighted_teachers = self._evaluate_teachers(teachers)
        logits = compute_pseudo_logits(self._logits, weighted_teachers, dataset.class_prior)
        correlation = compute_correlation(logits, self._logits)
        if correlation < _MIN_PSEUDO_LABEL_CORRELATION:  # the mixture found topics or lengths, not classes
            evidence = f"its pseudo-labels have correlation {correlation:.2f} with the classifier's logits"
            weighted_teachers = [replace(teacher, weight=0.0, evidence=evidence) for teacher in weighted_teachers]
            logits = compute_pseudo_logits(self._logits, [], dataset.class_prior)

        teacher_weights = {teacher.name: round(teacher.weight, 3) for teacher in weighted_teachers}
        has_other_evidence = dataset.labels or dataset.class_prior is not None or self._texts != dataset.texts
        if not any(teacher_weights.values()) and not has_other_evidence:
            raise AdaptationSkipped(_describe_missing_evidence(weighted_teachers), teacher_weights)
        for teacher in weighted_teachers:
            log.info("The teacher %s has weight %.2f: %s.", teacher.name, teacher.weight, teacher.evidence)
        if dataset.labels:
            logits = self._apply_labels(logits, [teacher.outputs for teacher in weighted_teachers])
        return PseudoLabels(logits, self._classifier_logits, self._head_features, teacher_weights)

    def _classify_texts(self, texts: Sequence[str]) -> tuple[FloatArray, FloatArray]:
        rows = self._cache.get_rows(
            self._classifier.fingerprint, texts, self._classifier.compute_features, "Classifying"
        )
        logits, head_features = np.hsplit(rows.astype(float), [len(self._classifier.labels)])
        return logits, head_features

    def _evaluate_teachers(self, teachers: Sequence[Teacher]) -> list[WeightedTeacher]:
        """Weight each teacher. Sentence consistency costs another pass, so it runs only if they are all rejected."""
        evaluator = TeacherEvaluator(self._logits, self._classifier.window_tokenizer.tokenize(self._texts))
        has_enough_texts = len(self._texts) >= MIN_TEXT_COUNT
        weighted_teachers: list[WeightedTeacher] = []
        for teacher in teachers:
            is_duplicate = any(other.name == teacher.name for other in weighted_teachers)
            name = f"{teacher.name} ({len(weighted_teachers) + 1})" if is_duplicate else teacher.name
            outputs = self._run_teacher(teacher)
            if has_enough_texts:
                weighted_teachers.append(evaluator.evaluate_teacher(name, outputs))
            else:
                evidence = f"with under {MIN_TEXT_COUNT} texts, it is only used through the labeled rows"
                weighted_teachers.append(WeightedTeacher(name, outputs, 0.0, 0.0, evidence))
        needs_fallback = has_enough_texts and not any(teacher.weight for teacher in weighted_teachers)
        if needs_fallback and SentenceConsistencyTeacher.supports_texts(self._texts):
            fallback = SentenceConsistencyTeacher(self._classifier)
            weighted_teachers.append(evaluator.evaluate_dependent_teacher(fallback.name, self._run_teacher(fallback)))
        return weighted_teachers

    def _run_teacher(self, teacher: Teacher) -> TeacherOutputs:
        outputs = teacher.compute_outputs(self._texts, self._dataset.class_descriptions, self._cache)
        scores, features = (
            None if array is None else np.asarray(array, float) for array in (outputs.scores, outputs.features)
        )
        if scores is None and features is None:
            raise RegraftError(f"The teacher {teacher.name} returned neither scores nor features.")
        if scores is not None and scores.shape != self._logits.shape:
            raise RegraftError(
                f"The teacher {teacher.name} returned scores of shape {scores.shape}, not {self._logits.shape}."
            )
        if features is not None and (features.ndim != 2 or len(features) != len(self._texts)):
            raise RegraftError(
                f"The teacher {teacher.name} returned features of shape {features.shape} for {len(self._texts)} texts."
            )
        if not all(np.isfinite(array).all() for array in (scores, features) if array is not None):
            raise RegraftError(f'The teacher {teacher.name} returned NaN or infinite values. Try `dtype="float32"`.')
        return TeacherOutputs(scores, features)

    def _apply_labels(self, logits: FloatArray, teacher_outputs: Sequence[TeacherOutputs]) -> FloatArray:
        score_arrays = [outputs.scores for outputs in teacher_outputs if outputs.scores is not None]
        feature_arrays = [outputs.features for outputs in teacher_outputs if outputs.features is not None]
        feature_arrays.append(self._head_features / compute_column_scales(self._head_features))
        labels = self._dataset.labels
        logits = correct_with_labels(logits, [self._logits, *score_arrays], feature_arrays, labels)
        for text_index, class_index in labels.items():
            logits[text_index] = 0.0
            logits[text_index, class_index] = _LABELED_MARGIN
        return logits


def _count_second_class(logits: FloatArray) -> int:
    return int(np.sort(np.bincount(logits.argmax(1), minlength=2))[-2])


def _describe_missing_evidence(rejected_teachers: Sequence[WeightedTeacher]) -> str:
    if not rejected_teachers:
        return (
            "there is no teacher, and most texts have one sentence, so nothing shows where the classifier is wrong. "
            "Pass a `teacher`, a `class_prior` or `labeled` rows"
        )
    findings = "; ".join(f"{teacher.name}: {teacher.evidence}" for teacher in rejected_teachers)
    return (
        f"no teacher is informative on these texts ({findings}). Try a `teacher` for their language, "
        "`label_descriptions` or `labeled` rows"
    )
