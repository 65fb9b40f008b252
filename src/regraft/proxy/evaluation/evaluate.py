"""Evaluates the steered model beside its component models, few-shot prompting and a fine-tuned reference."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NotRequired, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from regraft.data.source import DataInput
from regraft.engine.config import EngineConfig
from regraft.errors import RegraftError
from regraft.intervals import (
    Interval,
    PairedTest,
    bootstrap_scores,
    compute_bootstrap_p_value,
    compute_percentile_interval,
    compute_ratio_interval,
    compute_wilson_interval,
)
from regraft.models.checkpoint import Checkpoint
from regraft.models.names import NameOrPath
from regraft.proxy.dataset import (
    Example,
    count_seen_examples,
    load_local_examples,
    order_shot_candidates,
    read_examples,
)
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.evaluation.config import EvalConfig, EvalOptions
from regraft.proxy.evaluation.metrics import CompletionMetric, Metric, Prediction
from regraft.proxy.evaluation.task import EvalSystem, EvalTask, LazyRuntime, apply_templates
from regraft.proxy.model import ProxyModel
from regraft.proxy.recipe import Shot

logger = logging.getLogger(__name__)


class EvalSettings(TypedDict):
    """The resolved options of an evaluation. The proxy used `weights`, with `proxy_shots` examples for its base."""

    protocol: str
    metric: str
    max_new_tokens: int
    shots: int
    alpha: list[float]
    weights: list[float]
    proxy_shots: int
    plausibility: float
    dtype: str


class Comparison(TypedDict):
    """The proxy against another system. `interval` and `p_value` are None if a model was trained on the test rows."""

    wins: int
    losses: int
    p_value: float | None
    difference: NotRequired[float]  # the proxy's score minus the other's; absent for an accuracy
    interval: NotRequired[Interval | None]


class UnansweredRow(TypedDict):
    """A completion from which no answer could be extracted."""

    row: int
    completion: str


class EvalSummary(EvalSettings):
    """The output of `regraft proxy eval --json`. Each dict is keyed by system."""

    score: dict[str, float]
    accuracy: NotRequired[dict[str, float]]
    interval: dict[str, Interval]
    proxy_against: dict[str, Comparison]
    gap_closed: float | None
    gap_closed_interval: Interval | None
    cut_off: dict[str, int]
    no_answer: dict[str, list[UnansweredRow]]
    rows: int
    seen_rows: int


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        examples: The test examples.
        predictions: For each of base, base_few_shot, anti_expert, expert, proxy and reference, one for each example.
        settings: The resolved options.
        metric: The metric that scored the predictions.
        seen_rows: The number of examples that a model was trained on. If it is not 0, no significance is reported.
    """

    examples: list[Example]
    predictions: dict[str, list[Prediction]]
    settings: EvalSettings
    metric: Metric
    seen_rows: int

    @cached_property
    def score(self) -> dict[str, float]:
        """Each system's corpus score."""
        return {system: self.metric.score_corpus(predictions) for system, predictions in self.predictions.items()}

    @property
    def accuracy(self) -> dict[str, float]:
        """Each system's fraction of correct answers, for the metrics number and exact."""
        if not self.metric.is_accuracy:
            raise RegraftError(f"The metric is {self.metric.name}, which is not an accuracy. Use `score`.")
        return self.score

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """Each system's 95% interval: Wilson's for an accuracy, else a bootstrap percentile interval."""
        if not self.metric.is_accuracy:
            return {system: compute_percentile_interval(self._bootstrap_scores[system]) for system in self.predictions}
        return {
            system: compute_wilson_interval(sum(bool(entry.correct) for entry in predictions), len(predictions))
            for system, predictions in self.predictions.items()
        }

    @cached_property
    def proxy_against(self) -> dict[str, Comparison]:
        """The proxy against each other system: McNemar's exact test for an accuracy, else a paired bootstrap."""
        if "proxy" not in self.predictions:
            return {}
        return {system: self._compare_with_proxy(system) for system in self.predictions if system != "proxy"}

    def summary(self) -> EvalSummary:
        """Return every figure under its `--json` key."""
        gap_closed, gap_closed_interval = self._compute_gap_closed()
        summary: EvalSummary = {
            **self.settings,
            "score": self.score,
            "interval": self.intervals,
            "proxy_against": self.proxy_against,
            "gap_closed": gap_closed,
            "gap_closed_interval": gap_closed_interval,
            "cut_off": {
                system: sum(prediction.cut_off for prediction in predictions)
                for system, predictions in self.predictions.items()
            },
            "no_answer": {
                system: [
                    {"row": number, "completion": prediction.completion}
                    for number, prediction in enumerate(predictions, 1)
                    if prediction.answer is None
                ]
                for system, predictions in self.predictions.items()
            },
            "rows": len(self.examples),
            "seen_rows": self.seen_rows,
        }
        if self.metric.is_accuracy:
            summary["accuracy"] = self.score
        return summary

    def get_references(self, index: int) -> list[str]:
        """Return the texts that the example at `index` is scored against."""
        if isinstance(self.metric, CompletionMetric):
            return self.metric.get_references(self.examples[index])
        return [reference.answer for reference in self.examples[index].iter_references()]

    def rows(self) -> Iterator[dict[str, object]]:
        """Yield one table row for each example, with every system's prediction. References are joined by newlines."""
        for index, example in enumerate(self.examples):
            expected = "\n".join(self.get_references(index))
            row: dict[str, object] = {"row": index + 1, "question": example.question, "expected": expected}
            for system, predictions in self.predictions.items():
                prediction = predictions[index]
                if isinstance(self.metric, CompletionMetric):
                    row[f"{system}_completion"] = prediction.completion
                if self.metric.is_accuracy:
                    row[f"{system}_answer"] = prediction.answer
                    row[f"{system}_correct"] = prediction.correct
                else:
                    row[f"{system}_score"] = prediction.score
                if isinstance(self.metric, CompletionMetric):
                    row[f"{system}_cut_off"] = prediction.cut_off
            yield row

    @cached_property
    def _bootstrap_scores(self) -> dict[str, NDArray[np.float64]]:
        return {
            system: bootstrap_scores(np.array([entry.statistics for entry in predictions]), self.metric.compute_score)
            for system, predictions in self.predictions.items()
        }

    @property
    def _score_sign(self) -> int:
        return 1 if self.metric.higher_is_better else -1

    def _compare_with_proxy(self, system: str) -> Comparison:
        pairs = zip(self.predictions["proxy"], self.predictions[system], strict=True)
        gains = [self._score_sign * (proxy.score - other.score) for proxy, other in pairs]
        wins = sum(gain > 0 for gain in gains)
        losses = sum(gain < 0 for gain in gains)
        if self.metric.is_accuracy:
            p_value = None if self.seen_rows else PairedTest.from_counts(wins, losses).p_value
            return {"wins": wins, "losses": losses, "p_value": p_value}
        differences = self._bootstrap_scores["proxy"] - self._bootstrap_scores[system]
        return {
            "wins": wins,
            "losses": losses,
            "p_value": None if self.seen_rows else compute_bootstrap_p_value(differences, len(gains)),
            "difference": self.score["proxy"] - self.score[system],
            "interval": None if self.seen_rows else compute_percentile_interval(differences),
        }

    def _compute_gap_closed(self) -> tuple[float | None, Interval | None]:
        """Return the proxy's gain over the base as a fraction of the reference's gain, and its interval."""
        if not {"proxy", "reference"} <= self.predictions.keys():
            return None, None
        gap = self.score["reference"] - self.score["base"]
        if self._score_sign * gap <= 0:
            return None, None
        fraction = (self.score["proxy"] - self.score["base"]) / gap
        if self.seen_rows:
            return fraction, None
        samples = self._bootstrap_scores
        gains = self._score_sign * (samples["proxy"] - samples["base"])
        gaps = self._score_sign * (samples["reference"] - samples["base"])
        return fraction, compute_ratio_interval(gains, gaps)


def evaluate(
    model: ProxyModel | Ensemble,
    data: DataInput,
    *,
    reference: NameOrPath | None = None,
    shots_from: DataInput | None = None,
    hardware: EngineConfig | None = None,
    **options: Unpack[EvalOptions],
) -> Evaluation:
    """Score the base, the expert, the anti-expert and the steered model on `data`, with greedy decoding.

    Args:
        model: The steered model. An `Ensemble` is loaded only if a result is not cached, and is freed before
            `reference` is loaded.
        data: Prompts with reference answers.
        reference: A fine-tuned large model, against which the fraction of the gap closed is measured.
        shots_from: The source of few-shot examples. By default, the rows that training stored on this machine.
        hardware: How to load an `Ensemble`.
        **options: The fields of `EvalConfig`.
    """
    config = EvalConfig(**options)
    ensemble = model if isinstance(model, Ensemble) else model.lineup
    task = EvalTask(read_examples(data, "test"), ensemble, config)
    ensemble = apply_templates(ensemble, task.protocol)
    if config.shots == 0 and ensemble.recipe:
        ensemble = ensemble.with_recipe(replace(ensemble.recipe, few_shot_weights=None, shots=()))
    shots = _select_baseline_shots(task, ensemble, config.shots, shots_from)
    systems = _create_systems(ensemble, shots, config.plausibility)
    checkpoints = list(ensemble.checkpoints)
    reference_system = None
    if reference:
        checkpoints.append(Checkpoint(reference))
        reference_ensemble = Ensemble(checkpoints[-1], chat_template_kwargs=ensemble.encoder.chat_template_kwargs)
        reference_system = EvalSystem(apply_templates(reference_ensemble, task.protocol, ensemble.encoder.formats[0]))
        task.check_system(reference_system)
    seen_count = _count_seen_rows(task.examples, checkpoints, ensemble.encoder.shots)

    models = LazyRuntime(model, hardware)
    predictions = task.run_evaluation(models, systems, "Evaluating")
    recipe = ensemble.recipe
    settings: EvalSettings = {
        "protocol": task.protocol,
        "metric": task.metric.name,
        "max_new_tokens": task.max_new_tokens,
        "shots": len(shots),
        "alpha": ensemble.alpha,
        "weights": list(recipe.few_shot_weights or recipe.weights) if recipe else ensemble.get_weights(),
        "proxy_shots": len(ensemble.encoder.shots),
        "plausibility": ensemble.plausibility if config.plausibility is None else config.plausibility,
        "dtype": models.precision.removeprefix("torch."),
    }
    if reference_system:
        models = LazyRuntime(reference_system.ensemble, models.config)  # releases the other models
        predictions |= task.run_evaluation(models, {"reference": reference_system}, "Evaluating the reference")
    return Evaluation(task.examples, predictions, settings, task.metric, seen_count)


def _create_systems(ensemble: Ensemble, shots: Sequence[Shot], plausibility: float | None) -> dict[str, EvalSystem]:
    base = ensemble.select_model(0)
    systems = {"base": EvalSystem(base)}
    if shots:
        systems["base_few_shot"] = EvalSystem(base, shots)
    for expert_index in range(1, len(ensemble.checkpoints), 2):
        for model_index in (expert_index + 1, expert_index):
            systems[ensemble.labels[model_index]] = EvalSystem(ensemble.select_model(model_index))
    if ensemble.experts:
        systems["proxy"] = EvalSystem(ensemble, plausibility=plausibility)
    return systems


def _select_baseline_shots(
    task: EvalTask, ensemble: Ensemble, count: int | None, shots_from: DataInput | None
) -> list[Shot]:
    """Return `count` examples that are not in the test. The recipe's come first, so the baseline shares them."""
    test_questions = {example.question for example in task.examples}
    recipe_shots = [shot for shot in ensemble.encoder.shots if shot[0] not in test_questions]
    if count is None:
        count = len(recipe_shots)
    if count == 0:
        return []
    if shots_from is not None:
        shots = []
        candidates = order_shot_candidates(read_examples(shots_from, "train"), test_questions)
    else:
        shots = recipe_shots if task.protocol == ensemble.protocol else []
        local_examples = load_local_examples(ensemble.experts)
        if not (shots or local_examples.shots or local_examples.held_out):
            raise RegraftError("`shots` needs examples, and this machine has none for the expert. Give `shots_from`.")
        excluded_questions = test_questions | {question for question, _ in shots}
        candidates = [example for example in local_examples.shots if example.question not in excluded_questions]
        candidates += order_shot_candidates(local_examples.held_out, excluded_questions)
    if len(shots) + len(candidates) < count:
        raise RegraftError(
            f"`shots` is {count}, but the number of examples that are not in the test is "
            f"{len(shots) + len(candidates)}. Lower it, or give more in `shots_from`."
        )
    return [*shots, *(example.to_shot(task.protocol) for example in candidates[:count])][:count]


def _count_seen_rows(examples: Sequence[Example], checkpoints: Sequence[Checkpoint], shots: Sequence[Shot]) -> int:
    shot_questions = {question for question, _ in shots}
    other_examples = [example for example in examples if example.question not in shot_questions]
    seen_count = len(examples) - len(other_examples) + count_seen_examples(other_examples, checkpoints)
    if seen_count:
        logger.warning(
            "%d of the %d rows were in the training data, so the scores are too high and no significance is reported.",
            seen_count,
            len(examples),
        )
    return seen_count
