"""The summary of a self-training run, as stored in an overlay and printed by `--json`."""

from regraft.config import BaseConfig


class SelfTrainingReport(BaseConfig):
    """Estimates from a self-training run. True labels contribute to them only if `labeled` rows were given.

    Attributes:
        texts: The number of distinct texts that were used.
        declined: The reason why adaptation was skipped, or None if the result differs from the classifier.
        estimated_gain: The estimated increase in accuracy, as a fraction.
        shares: The estimated class prior of the texts, by class name.
        by_sentences: Whether the sentence-consistency teacher contributed to the pseudo-labels.
        teachers: Each teacher's weight in the pseudo-labels, by name. 0 means that it was rejected.
    """

    texts: int
    declined: str | None = None
    estimated_gain: float = 0.0
    shares: dict[str, float] | None = None
    by_sentences: bool | None = None
    teachers: dict[str, float] | None = None

    def to_dict(self) -> dict[str, object]:
        """Return the stored keys, which are also the JSON keys."""
        return {
            "texts": self.texts,
            "declined": self.declined,
            "estimated_gain": self.estimated_gain,
            "shares": self.shares,
            "by_sentences": self.by_sentences,
            "teachers": self.teachers,
        }


class AdaptationSkipped(Exception):
    """Adaptation is unlikely to help. `reason` gives the measurement and what to try, without a final period."""

    def __init__(self, reason: str, teacher_weights: dict[str, float] | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.teacher_weights = teacher_weights
