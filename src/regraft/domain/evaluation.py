"""Measures a classifier on labelled texts, alone or paired with a baseline."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

lazy from sklearn.metrics import confusion_matrix, f1_score

from regraft.data.reader import Record
from regraft.data.source import DataInput, as_source
from regraft.data.texts import read_texts
from regraft.distributed.collectives import all_gather_objects, map_across_ranks
from regraft.domain.classifier.labels import get_distinct_labels, match_labels, normalize_label
from regraft.domain.classifier.model import TEXT_CHUNK_SIZE, Classifier
from regraft.domain.inputs import iter_checked_records
from regraft.domain.overlay.model import Overlay
from regraft.errors import RegraftError, add_error_location
from regraft.intervals import PairedTest, compute_wilson_interval
from regraft.iterables import iter_chunks
from regraft.progress import track_progress
from regraft.storage.seen_rows import SeenRows

logger = logging.getLogger(__name__)

MAX_CONFUSION_CLASSES = 1000  # the matrix grows quadratically


class Outcome(NamedTuple):
    """The class indices of one row: its label, the prediction, and the baseline's prediction if there is a baseline."""

    true_class: int
    predicted_class: int
    baseline_class: int | None = None


class Metrics(TypedDict):
    """The metrics of one system. `interval` is the 95% Wilson interval of `accuracy`."""

    accuracy: float
    interval: tuple[float, float]
    macro_f1: float
    confusion: list[list[int]] | None  # [true class, predicted class]; None above MAX_CONFUSION_CLASSES


class PairedSummary(TypedDict):
    """The numbers of baseline predictions that are corrected and broken, and McNemar's exact two-sided test."""

    wins: int
    losses: int
    p_value: float | None  # None if a system was trained on any of the rows


class EvaluationSummary(Metrics):
    """The JSON representation of an evaluation. `before` has the metrics of the baseline."""

    rows: int
    labels: list[str]
    seen_rows: int
    seen_labels: int
    before: NotRequired[Metrics]
    paired: NotRequired[PairedSummary]


@dataclass(frozen=True)
class ClassifierEvaluation:
    """The result of `evaluate_classifier`.

    Attributes:
        labels: The class names.
        outcome_counts: The number of rows with each outcome.
        seen_rows: The number of those rows whose text a classifier or the overlay was trained on.
        seen_labels: The number of seen rows that were trained on together with a label.
    """

    labels: list[str]
    outcome_counts: Counter[Outcome]
    seen_rows: int = 0
    seen_labels: int = 0

    def summary(self) -> EvaluationSummary:
        """Return the metrics, as `regraft domain eval --json` prints them."""
        outcomes = list(self.outcome_counts)
        summary: EvaluationSummary = {
            **self._compute_metrics([outcome.predicted_class for outcome in outcomes]),
            "rows": self.outcome_counts.total(),
            "labels": self.labels,
            "seen_rows": self.seen_rows,
            "seen_labels": self.seen_labels,
        }
        baseline_classes = [outcome.baseline_class for outcome in outcomes if outcome.baseline_class is not None]
        if baseline_classes:
            summary["before"] = self._compute_metrics(baseline_classes)
            summary["paired"] = self._compare_with_baseline()
        return summary

    def _compute_metrics(self, predicted_classes: list[int]) -> Metrics:
        """`predicted_classes` has one entry for each key of `outcome_counts`."""
        true_classes = [outcome.true_class for outcome in self.outcome_counts]
        row_counts = list(self.outcome_counts.values())
        correct_count = sum(
            row_count
            for true_class, predicted_class, row_count in zip(true_classes, predicted_classes, row_counts, strict=True)
            if true_class == predicted_class
        )
        confusion = None
        if len(self.labels) <= MAX_CONFUSION_CLASSES:
            class_indices = list(range(len(self.labels)))
            matrix = confusion_matrix(true_classes, predicted_classes, labels=class_indices, sample_weight=row_counts)
            confusion = matrix.astype(int).tolist()
        return {
            "accuracy": correct_count / sum(row_counts),
            "interval": compute_wilson_interval(correct_count, sum(row_counts)),
            "macro_f1": float(f1_score(true_classes, predicted_classes, average="macro", sample_weight=row_counts)),
            "confusion": confusion,
        }

    def _compare_with_baseline(self) -> PairedSummary:
        wins = 0
        losses = 0
        for outcome, row_count in self.outcome_counts.items():
            if outcome.predicted_class == outcome.true_class != outcome.baseline_class:
                wins += row_count
            elif outcome.baseline_class == outcome.true_class != outcome.predicted_class:
                losses += row_count
        p_value = None if self.seen_rows else PairedTest.from_counts(wins, losses).p_value
        return {"wins": wins, "losses": losses, "p_value": p_value}


class Comparison:
    """A classifier with an optional overlay, and the baseline that it is paired with.

    The baseline is `baseline` if that is given, and otherwise the classifier without `overlay`, if there is one.
    """

    def __init__(
        self,
        classifier: Classifier,
        overlay: Overlay | None,
        baseline: Classifier | None,
        label_map: Mapping[str, str] | None,
    ) -> None:
        if overlay is not None:
            classifier.prepare_overlay(overlay)
        self.classifier = classifier
        self.overlay = overlay
        self.baseline = baseline or (classifier if overlay else None)
        self.label_map = label_map
        self._renamed_baseline_labels: list[str] = []
        self._baseline_class_indices = list(range(len(classifier.labels)))
        if baseline and baseline.labels != classifier.labels:
            self._match_baseline_classes(baseline)

    def _match_baseline_classes(self, baseline: Classifier) -> None:
        """Match by name if possible. `label_map` applies otherwise, since it may permute the data's labels."""
        if not set(map(normalize_label, baseline.labels)) <= set(map(normalize_label, self.classifier.labels)):
            self._renamed_baseline_labels = baseline.labels
        label_map = self.label_map if self._renamed_baseline_labels else None
        with add_error_location(f"The baseline {baseline.checkpoint.name}"):
            class_indices = match_labels(baseline.labels, self.classifier.labels, label_map, check_unused=False)
        self._baseline_class_indices = [class_indices[normalize_label(label)] for label in baseline.labels]

    @property
    def fingerprints(self) -> list[str]:
        """The content hashes of the classifiers' weights and of the overlay."""
        classifiers = [self.classifier, self.baseline or self.classifier]
        fingerprints = [classifier.checkpoint.weights_fingerprint for classifier in classifiers]
        return [*fingerprints, self.overlay.fingerprint] if self.overlay else fingerprints

    def match_labels(self, labels: Iterable[str], check_unused: bool = True) -> dict[str, int]:
        """Return the classifier's class index for each normalized label of the data."""
        distinct_labels = get_distinct_labels([*sorted(labels), *self._renamed_baseline_labels])
        return match_labels(distinct_labels, self.classifier.labels, self.label_map, check_unused=check_unused)

    def predict_classes(self, texts: Sequence[str]) -> list[tuple[int, int | None]]:
        """Return each text's predicted class, and the baseline's in the classifier's class order."""
        predicted_classes = self.classifier.logits(texts, self.overlay).argmax(-1).tolist()
        if self.baseline is None:
            return [(predicted_class, None) for predicted_class in predicted_classes]
        baseline_classes = [self._baseline_class_indices[index] for index in self.baseline.logits(texts).argmax(-1)]
        return list(zip(predicted_classes, baseline_classes, strict=True))


def evaluate_classifier(
    classifier: Classifier,
    data: DataInput,
    overlay: Overlay | None = None,
    label_map: Mapping[str, str] | None = None,
    *,
    baseline: Classifier | None = None,
    exclude_seen: bool = False,
) -> ClassifierEvaluation:
    """Measure `classifier` on labelled texts.

    Args:
        classifier: The classifier to measure.
        data: A file, a hub data set, a DataFrame, a `datasets.Dataset` or a list of dicts.
        overlay: An overlay for `classifier`. The predictions with it are paired with those without it.
        label_map: Maps labels of the data to class names, where they differ.
        baseline: Another classifier to pair the predictions with.
        exclude_seen: Skip the rows that a classifier or the overlay was trained on. If any such row is scored, a
            warning is logged and the paired test has no p-value.
    """
    comparison = Comparison(classifier, overlay, baseline, label_map)
    source = as_source(data)
    seen = SeenRows(*comparison.fingerprints)
    labels = set()
    row_count = 0
    seen_label_indices = set()
    seen_row_indices = set()
    for index, record in enumerate(iter_checked_records(read_texts(source, "test", labeled=True))):
        text, label = record.values
        labels.add(label)
        row_count += 1
        if seen.has_labeled(text):
            seen_label_indices.add(index)
        elif seen.has_unlabeled(text):
            seen_row_indices.add(index)
    class_indices = comparison.match_labels(labels)
    # Ranks on other machines have other cache directories, and all ranks must score the same rows.
    seen_label_indices = set(all_gather_objects(list(seen_label_indices)))
    seen_row_indices = set(all_gather_objects(list(seen_row_indices))) | seen_label_indices

    records = read_texts(source, "test", labeled=True)
    if exclude_seen:
        if len(seen_row_indices) == row_count:
            raise RegraftError(f"All {row_count:,} rows were used in training, so `exclude_seen=True` leaves none.")
        logger.info("Excluding %d of %d rows, which were used in training.", len(seen_row_indices), row_count)
        unseen_records = (record for index, record in enumerate(records) if index not in seen_row_indices)
        outcomes = _iter_outcomes(comparison, unseen_records, class_indices, row_count - len(seen_row_indices))
        return ClassifierEvaluation(classifier.labels, Counter(outcomes))
    if seen_row_indices:
        logger.warning(
            "The classifier or the overlay was trained on %d of these %d rows (%d with their labels), so the accuracy "
            "may be too high and no significance is reported. Evaluate on other rows, or pass `exclude_seen=True`.",
            len(seen_row_indices),
            row_count,
            len(seen_label_indices),
        )
    outcomes = _iter_outcomes(comparison, records, class_indices, row_count)
    return ClassifierEvaluation(classifier.labels, Counter(outcomes), len(seen_row_indices), len(seen_label_indices))


def _iter_outcomes(
    comparison: Comparison, records: Iterable[Record], class_indices: Mapping[str, int], row_count: int
) -> Iterator[Outcome]:
    """Yield the outcome of each of `row_count` labelled records. `class_indices` is from `Comparison.match_labels`."""
    with track_progress("Predicting", row_count) as progress:
        for chunk in iter_chunks(records, TEXT_CHUNK_SIZE):
            predictions = map_across_ranks(comparison.predict_classes, [record.values[0] for record in chunk])
            for record, (predicted_class, baseline_class) in zip(chunk, predictions, strict=True):
                yield Outcome(class_indices[normalize_label(record.values[1])], predicted_class, baseline_class)
            progress.advance(len(chunk))
