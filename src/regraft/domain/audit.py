"""Estimates an adaptation's accuracy gain from labels for a random sample of the changed predictions.

Texts on which both systems agree contribute nothing to the gain, and their number is known without labels. The
labelled sample is drawn without replacement from the others, so its counts are hypergeometric.
"""

import logging
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from scipy.stats import hypergeom

from regraft.data.columns import LABEL, TEXT, Role, TextPair
from regraft.data.normalization import normalize_text
from regraft.data.reader import Record, read_records
from regraft.data.source import DataInput, as_source
from regraft.distributed.collectives import map_across_ranks
from regraft.domain.classifier.labels import normalize_label
from regraft.domain.classifier.model import TEXT_CHUNK_SIZE, Classifier
from regraft.domain.evaluation import Comparison
from regraft.domain.inputs import TextsInput, get_text_key, iter_texts
from regraft.domain.overlay.model import Overlay
from regraft.errors import RegraftError, add_error_location
from regraft.iterables import iter_chunks
from regraft.progress import track_progress
from regraft.storage.hashing import hash_values

logger = logging.getLogger(__name__)

_ERROR_RATE = 0.05
_MAX_LISTED_CLASSES = 10
_OTHER_LABEL = "other"
# Rounding differs between devices, so a few sampled texts may no longer have different predictions.
_MAX_UNMATCHED_FRACTION = 0.1
# The prefix keeps a spreadsheet from reading an id as a number.
_ROW_ID = re.compile(r"row-(?P<audit>[0-9a-f]{4})-[0-9a-f]{12}")
_SHEET_ROLES = [TEXT, replace(LABEL, required=False), Role("id", (("id",),), required=False)]


@dataclass(frozen=True)
class AuditResult:
    """The accuracy gain on the audited texts.

    Attributes:
        gain: The estimated accuracy of the adapted system minus that of the baseline, as a fraction.
        interval: An exact 95% confidence interval of `gain`.
        text_count: The number of audited texts.
        disagreement_count: The number of texts on which the two systems disagree.
        labeled_count: The number of those that have a label.
        wins: The number of labelled texts for which only the adapted system is correct.
        losses: The number of labelled texts for which only the baseline is correct.
    """

    gain: float
    interval: tuple[float, float]
    text_count: int
    disagreement_count: int
    labeled_count: int
    wins: int
    losses: int

    def to_dict(self) -> dict[str, object]:
        """Return the JSON representation."""
        return {
            "gain": self.gain,
            "interval": list(self.interval),
            "texts": self.text_count,
            "disagreements": self.disagreement_count,
            "labeled": self.labeled_count,
            "wins": self.wins,
            "losses": self.losses,
        }


@dataclass(frozen=True)
class _Disagreement:
    row_id: str  # equal for duplicate texts
    text: str
    predicted_class: int
    baseline_class: int


class Audit:
    """The texts on which an adapted classifier and its baseline disagree. `audit_overlay` creates one.

    Attributes:
        text_count: The number of audited texts.
        disagreement_count: The number of texts on which the predictions differ.
    """

    def __init__(self, comparison: Comparison, texts: list[str]) -> None:
        self._comparison = comparison
        self._class_names = comparison.classifier.labels
        self._audit_id = hash_values(comparison.fingerprints, sorted(texts))[:4]
        self._disagreements: list[_Disagreement] = []
        with track_progress("Predicting", len(texts)) as progress:
            # Sorting makes the batches, and so any rounding, independent of the order of the rows.
            for chunk in iter_chunks(sorted(texts), TEXT_CHUNK_SIZE):
                predictions = map_across_ranks(comparison.predict_classes, chunk)
                for text, (predicted_class, baseline_class) in zip(chunk, predictions, strict=True):
                    if baseline_class is not None and predicted_class != baseline_class:
                        row_id = f"row-{self._audit_id}-{hash_values(get_text_key(text))[:12]}"
                        self._disagreements.append(_Disagreement(row_id, text, predicted_class, baseline_class))
                progress.advance(len(chunk))
        self.text_count = len(texts)
        self.disagreement_count = len(self._disagreements)

    def create_sheet(self, count: int = 50, seed: int = 0) -> list[dict[str, str]]:
        """Return a random sample of at most `count` disagreements, as rows with an empty `label` to fill in.

        No column and no row order depends on which system made which prediction. With the same `seed`, a larger
        `count` returns the same rows first.
        """
        if count < 1:
            raise RegraftError(f"`count` must be at least 1, not {count}.")
        occurrence_counts: Counter[str] = Counter()
        sort_keys = []
        for disagreement in self._disagreements:
            occurrence_counts[disagreement.row_id] += 1
            sort_keys.append(hash_values(seed, disagreement.row_id, occurrence_counts[disagreement.row_id]))
        sampled_indices = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)[:count]
        sample = [self._disagreements[index] for index in sampled_indices]
        has_pairs = any(isinstance(disagreement.text, TextPair) for disagreement in sample)
        return [self._create_row(disagreement, has_pairs) for disagreement in sample]

    def estimate_gain(self, labeled: DataInput) -> AuditResult:
        """Return the gain from the rows of `create_sheet` with their labels filled in, as a file or a table.

        The rows may be in any order, and rows with no label are skipped.
        """
        if not self._disagreements:
            return AuditResult(0.0, (0.0, 0.0), self.text_count, 0, 0, 0, 0)
        source = as_source(labeled)
        wins = 0
        losses = 0
        matches = self._match_records(read_sheet(source), source.name)
        true_classes = self._get_true_classes([record for record, _ in matches])
        for (_, disagreement), true_class in zip(matches, true_classes, strict=True):
            wins += true_class == disagreement.predicted_class
            losses += true_class == disagreement.baseline_class

        labeled_count = len(matches)
        is_binary = len(self._class_names) == 2
        lower, upper = compute_net_win_interval(wins, losses, labeled_count, self.disagreement_count, is_binary)
        return AuditResult(
            gain=(wins - losses) * self.disagreement_count / (labeled_count * self.text_count),
            interval=(lower / self.text_count, upper / self.text_count),
            text_count=self.text_count,
            disagreement_count=self.disagreement_count,
            labeled_count=labeled_count,
            wins=wins,
            losses=losses,
        )

    def _create_row(self, disagreement: _Disagreement, has_pairs: bool) -> dict[str, str]:
        text = disagreement.text
        first_text = text.first if isinstance(text, TextPair) else text
        row = {"id": disagreement.row_id, "text": first_text if first_text.strip() else "(empty)"}
        if has_pairs:
            row["text_pair"] = text.second if isinstance(text, TextPair) else ""
        if len(self._class_names) <= _MAX_LISTED_CLASSES:
            choices = sorted(self._class_names)
        else:
            candidate_classes = (disagreement.predicted_class, disagreement.baseline_class)
            choices = [*sorted(self._class_names[index] for index in candidate_classes), _OTHER_LABEL]
        return row | {"label": "", "choices": " | ".join(choices)}

    def _match_records(self, records: list[Record], sheet_name: str) -> list[tuple[Record, _Disagreement]]:
        """Pair each row of a sheet with its disagreement: by text, or by id if a spreadsheet has altered the text."""
        by_id = {disagreement.row_id: disagreement for disagreement in self._disagreements}
        by_text = {normalize_text(disagreement.text): disagreement for disagreement in self._disagreements}
        remaining_counts = Counter(disagreement.row_id for disagreement in self._disagreements)
        matches = []
        for record in records:
            text, _, row_id = record.values
            id_match = _ROW_ID.fullmatch((row_id or "").strip().lower())
            if id_match and id_match["audit"] != self._audit_id:
                raise RegraftError(
                    f"{sheet_name} was sampled for other texts, another classifier or another overlay. "
                    "Audit the same ones, or write a new sheet."
                )
            disagreement = by_id.get(id_match[0]) if id_match else None
            if disagreement is None or normalize_text(disagreement.text) != normalize_text(text):
                disagreement = by_text.get(normalize_text(text), disagreement)
            if disagreement is None:
                continue
            remaining_counts[disagreement.row_id] -= 1
            if remaining_counts[disagreement.row_id] < 0:
                raise RegraftError(f"{record.location}: this row duplicates an earlier one. Remove it.")
            matches.append((record, disagreement))

        unmatched_count = len(records) - len(matches)
        message = f"{unmatched_count} of the {len(records)} labelled rows are not texts on which the predictions differ"
        if unmatched_count > _MAX_UNMATCHED_FRACTION * len(records):
            raise RegraftError(f"{sheet_name}: {message}. Label a sheet that was written for this audit.")
        if unmatched_count:
            logger.warning("%s, and are skipped.", message)
        return matches

    def _get_true_classes(self, records: list[Record]) -> list[int | None]:
        """Return each row's class index. With three or more classes, the label `other` gives None."""
        allows_other = len(self._class_names) > 2
        known_labels = {normalize_label(label) for label in [*self._class_names, *(self._comparison.label_map or {})]}
        class_indices: dict[str, int | None] = {}
        if allows_other and _OTHER_LABEL not in known_labels:
            class_indices[_OTHER_LABEL] = None
        true_classes = []
        for record in records:
            label = record.values[1]
            label_key = normalize_label(label)
            if label_key not in class_indices:
                with add_error_location(record.location):
                    class_indices[label_key] = self._comparison.match_labels([label], check_unused=False)[label_key]
            true_classes.append(class_indices[label_key])
        return true_classes


def audit_overlay(
    classifier: Classifier,
    texts: TextsInput,
    overlay: Overlay | None = None,
    *,
    baseline: Classifier | None = None,
    label_map: Mapping[str, str] | None = None,
) -> Audit:
    """Find the unlabelled `texts` on which an adaptation changes the prediction.

    Call `create_sheet` on the result, fill in the labels, and pass the rows to `estimate_gain`.

    Args:
        classifier: The classifier.
        texts: Texts or sentence pairs: an iterable, a table, or the name of a file or a hub data set.
        overlay: The overlay to audit. The baseline is `classifier` without it.
        baseline: Another classifier to use as the baseline, for example to audit the result of `adapt_all`.
        label_map: Maps the labels in the sheet, and the class names of `baseline`, to those of `classifier`.
    """
    if overlay is None and baseline is None:
        raise RegraftError("An audit compares two systems. Pass `overlay` or `baseline`.")
    comparison = Comparison(classifier, overlay, baseline, label_map)
    audited_texts = list(iter_texts(texts))
    if not audited_texts:
        raise RegraftError("`texts` is empty.")
    return Audit(comparison, audited_texts)


def read_sheet(labeled: DataInput) -> list[Record]:
    """Return the rows of an audit sheet that have a label. Their values are the text, the label and the row id."""
    source = as_source(labeled)
    try:
        records = list(read_records(source, _SHEET_ROLES))
    except RegraftError as error:
        if not isinstance(error.__cause__, UnicodeError):
            raise
        # Excel saves CSV in a legacy code page. Rows are matched by id, and a misread label matches no class.
        logger.info("%s is not UTF-8, so it is read as cp1252.", source.name)
        records = list(read_records(source.model_copy(update={"encoding": "cp1252"}), _SHEET_ROLES))
    records = [record for record in records if record.values[1] is not None]
    if not records:
        raise RegraftError(f"{source.name} has no labels. Fill in its label column.")
    return records


def compute_net_win_interval(
    wins: int, losses: int, sample_size: int, population_size: int, is_binary: bool
) -> tuple[int, int]:
    """Return an exact 95% interval for wins minus losses in a population, from a sample without replacement.

    If `is_binary`, every member is a win or a loss, so one hypergeometric interval determines the difference.
    Otherwise it is bounded by a 97.5% interval for each count (Bonferroni).
    """
    if is_binary:
        min_wins, max_wins = _compute_count_interval(wins, sample_size, population_size, _ERROR_RATE)
        return 2 * min_wins - population_size, 2 * max_wins - population_size
    min_wins, max_wins = _compute_count_interval(wins, sample_size, population_size, _ERROR_RATE / 2)
    min_losses, max_losses = _compute_count_interval(losses, sample_size, population_size, _ERROR_RATE / 2)
    return min_wins - max_losses, max_wins - min_losses


def _compute_count_interval(count: int, sample_size: int, population_size: int, error_rate: float) -> tuple[int, int]:
    """Return the population counts that an equal-tailed hypergeometric test at `error_rate` does not reject."""

    def compute_lower_bound(observed_count: int) -> int:
        def is_plausible(population_count: int) -> bool:
            tail_probability = hypergeom.sf(observed_count - 1, population_size, population_count, sample_size)
            return bool(tail_probability > error_rate / 2)

        candidates = range(observed_count, population_size - (sample_size - observed_count) + 1)
        return candidates[bisect_left(candidates, True, key=is_plausible)]

    return compute_lower_bound(count), population_size - compute_lower_bound(sample_size - count)
