"""Metrics: accuracy on numbers or exact text, chrF, held-out loss, and the caller's function."""

import math
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
lazy from sacrebleu.metrics import CHRF

from regraft.engine.outputs import Completion
from regraft.errors import RegraftError
from regraft.proxy.dataset import Example
from regraft.proxy.evaluation.answers import (
    AnswerProtocol,
    extract_final_answer,
    extract_number,
    extract_text,
    find_marked_answer,
    normalize_answer,
)
from regraft.proxy.evaluation.config import MetricFunction, MetricName
from regraft.proxy.evaluation.numerals import parse_number

_MAX_EXACT_WORDS = 3  # longer answers are free text, unless they are marked or are class labels
_MAX_LABEL_WORDS = 5
_MIN_ROWS_PER_LABEL = 5
_MAX_CHARACTERS_PER_WORD = 12
_NUMBER_LIKE = re.compile(r"[-+($€£ ]*\d[\d.,' ]*[-)%$€£]?")
_PERIOD_AS_THOUSANDS_SEPARATOR = re.compile(r"-?[1-9]\d{0,2}\.\d\d0")  # a decimal fraction would not end in 0


@dataclass(frozen=True)
class Prediction:
    """One system's result on one example.

    Attributes:
        completion: The generated text. It is empty for the loss, which generates nothing.
        answer: The extracted answer, or None if the completion has none.
        correct: Whether the answer matches a reference. None unless the metric is an accuracy.
        cut_off: Whether the completion reached the token limit.
        score: The metric on this example alone.
        statistics: The values whose sums over examples give the corpus score.
    """

    completion: str
    answer: str | None
    correct: bool | None
    cut_off: bool
    score: float
    statistics: tuple[float, ...]


class Metric(ABC):
    """Scores a corpus from additive per-example statistics, which lets a bootstrap resample the examples."""

    name: str
    is_accuracy: ClassVar[bool] = False
    higher_is_better: ClassVar[bool] = True

    def compute_score(self, totals: NDArray[np.float64]) -> float:
        """Return the corpus score for summed statistics. By default they are a total and a count."""
        return float(totals[0] / totals[1])

    def score_corpus(self, predictions: Sequence[Prediction]) -> float:
        """Return the corpus score of `predictions`."""
        return self.compute_score(np.array([prediction.statistics for prediction in predictions]).sum(0))


class LossMetric(Metric):
    """The cross-entropy of the references under teacher forcing, in nats per token."""

    name = "loss"
    higher_is_better = False

    def create_prediction(self, loss_sum: float, token_count: int) -> Prediction:
        """Return the result for an example whose references have `token_count` tokens."""
        return Prediction("", "", None, False, loss_sum / token_count, (loss_sum, token_count))


class CompletionMetric(Metric):
    """A metric of generated text."""

    def __init__(self, protocol: AnswerProtocol) -> None:
        self._protocol = protocol

    def score_completion(self, completion: Completion, example: Example) -> Prediction:
        """Return the result for one example."""
        answer, statistics = self._compute_statistics(completion.text, self.get_references(example))
        score = self.compute_score(np.array(statistics))
        is_correct = bool(score) if self.is_accuracy else None
        is_truncated = completion.finish_reason == "length"
        return Prediction(completion.text, answer, is_correct, is_truncated, score, tuple(statistics))

    def get_references(self, example: Example) -> list[str]:
        """Return the texts that a completion is compared with."""
        references = list(example.iter_references())
        if self.is_accuracy or self._protocol == "final":
            return [extract_final_answer(reference.answer) for reference in references]
        return [reference.get_target_text("worked") for reference in references]

    @abstractmethod
    def _compute_statistics(self, text: str, references: list[str]) -> tuple[str | None, Sequence[float]]:
        """Return the extracted answer and the statistics."""


class NumberMetric(CompletionMetric):
    """The fraction of completions whose number equals a reference's."""

    name = "number"
    is_accuracy = True

    def _compute_statistics(self, text: str, references: list[str]) -> tuple[str | None, Sequence[float]]:
        number = extract_number(text, self._protocol)
        if number is None:
            return None, (0, 1)
        answer = str(number if number.denominator == 1 or abs(number) > 1e300 else float(number))
        return answer, (int(number in map(parse_number, references)), 1)


class ExactMetric(CompletionMetric):
    """The fraction of completions whose normalized answer equals a reference."""

    name = "exact"
    is_accuracy = True

    def _compute_statistics(self, text: str, references: list[str]) -> tuple[str | None, Sequence[float]]:
        answer = extract_text(text, self._protocol)
        return answer, (int(answer in {normalize_answer(reference) for reference in references}), 1)


class ChrfMetric(CompletionMetric):
    """sacrebleu's corpus chrF with its default settings, from 0 to 100.

    sacrebleu has no public accessor for segment statistics, so this uses the two methods that its own significance
    tests use.
    """

    name = "chrf"

    def __init__(self, protocol: AnswerProtocol) -> None:
        super().__init__(protocol)
        self._chrf = CHRF()

    def compute_score(self, totals: NDArray[np.float64]) -> float:
        """Return chrF for summed character n-gram counts."""
        return float(self._chrf._compute_score_from_stats(totals.tolist()).score)

    def _compute_statistics(self, text: str, references: list[str]) -> tuple[str | None, Sequence[float]]:
        [statistics] = self._chrf._extract_corpus_statistics([text], [[reference] for reference in references])
        return text.strip() or None, statistics


class FunctionMetric(CompletionMetric):
    """The mean of the caller's function."""

    def __init__(self, protocol: AnswerProtocol, function: MetricFunction) -> None:
        super().__init__(protocol)
        self._function = function
        self.name = getattr(function, "__name__", type(function).__name__)

    def _compute_statistics(self, text: str, references: list[str]) -> tuple[str | None, Sequence[float]]:
        value = self._function(text.strip(), references)
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise RegraftError(f"`metric` must return a finite number, and {self.name} returned {value!r}.")
        return text.strip() or None, (float(value), 1)


def create_metric(
    metric: MetricName | MetricFunction | None, examples: Sequence[Example], protocol: AnswerProtocol
) -> CompletionMetric | LossMetric:
    """Return the given metric, or choose one from the answers. Raise if an answer can't be scored by it."""
    if callable(metric):
        return FunctionMetric(protocol, metric)
    name = metric or _choose_metric_name(examples)
    if name == "loss":
        return LossMetric()
    for example in examples:
        if example.reply.get("tool_calls"):
            raise RegraftError(f'{example.location}: an answer with "tool_calls" needs `metric="loss"`.')
    if name == "number":
        _check_numeric_answers(examples, is_default_metric=metric is None)
        return NumberMetric(protocol)
    return ExactMetric(protocol) if name == "exact" else ChrfMetric(protocol)


def _choose_metric_name(examples: Sequence[Example]) -> MetricName:
    """Decide by the majority, so that one malformed number is reported and does not change the metric."""
    if any(example.reply.get("tool_calls") for example in examples):
        return "loss"
    answers = [extract_final_answer(example.answer) for example in examples]
    number_count = sum(parse_number(answer) is not None or bool(_NUMBER_LIKE.fullmatch(answer)) for answer in answers)
    if 2 * number_count > len(answers):
        return "number"
    are_labels = len(set(map(normalize_answer, answers))) * _MIN_ROWS_PER_LABEL <= len(answers)
    max_words = _MAX_LABEL_WORDS if are_labels else _MAX_EXACT_WORDS
    exact_count = sum(
        find_marked_answer(example.answer) is not None or _estimate_word_count(answer) <= max_words
        for example, answer in zip(examples, answers, strict=True)
    )
    return "exact" if 2 * exact_count > len(answers) else "chrf"


def _estimate_word_count(text: str) -> float:
    """Also covers scripts that put no spaces between words. Two CJK characters count as one word."""
    wide_count = sum(unicodedata.east_asian_width(character) == "W" for character in text)
    return max(len(text.split()), wide_count / 2, len(text) / _MAX_CHARACTERS_PER_WORD)


def _check_numeric_answers(examples: Sequence[Example], is_default_metric: bool) -> None:
    for example in examples:
        for reference in example.iter_references():
            answer = extract_final_answer(reference.answer)
            subject = f"{example.location}: the answer {answer[:40]!r}"
            if parse_number(answer) is None:
                raise RegraftError(f'{subject} is not a number such as -1,200.5. Correct it, or use `metric="exact"`.')
            if is_default_metric and _PERIOD_AS_THOUSANDS_SEPARATOR.fullmatch(answer):
                raise RegraftError(
                    f'{subject} may use "." as a thousands separator. If so, remove it; if not, pass `metric="number"`.'
                )
