"""Chooses how an expert steers a base, on development data."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Unpack

from regraft.data.source import DataInput, as_source
from regraft.distributed.collectives import wait_for_all_ranks
from regraft.distributed.env import is_main_process
from regraft.engine.config import EngineConfig
from regraft.errors import RegraftError
from regraft.models.names import create_reference, resolve_reference
from regraft.proxy.dataset import (
    Example,
    LocalExamples,
    count_seen_examples,
    load_local_examples,
    order_shot_candidates,
    read_examples,
    select_shots,
)
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.evaluation.config import CalibrationConfig, CalibrationObjective, CalibrationOptions
from regraft.proxy.evaluation.recipe_search import BASELINE_NAMES, Candidate, LikelihoodPass, select_by_loss
from regraft.proxy.evaluation.task import EvalSystem, EvalTask, LazyRuntime, apply_templates
from regraft.proxy.metadata import ExpertMetadata
from regraft.proxy.model import ProxyModel
from regraft.proxy.recipe import PUBLISHED_WEIGHTS, Recipe, SavedRecipe, Shot, Weights, find_saved_recipe

logger = logging.getLogger(__name__)

_DEFAULT_ALPHAS = {
    "likelihood": (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.5, 2),
    "accuracy": (0, 0.5, 0.75, 1, 1.5),
}
_MULTI_EXPERT_ALPHAS = (0, 0.25, 0.5, 1, 1.5)  # for each expert
_MAX_TRIAL_COUNT = 200
_MIN_ROWS_PER_BORROWED_SHOT = 4  # development rows become shots only if three quarters of them remain


@dataclass(frozen=True)
class Trial:
    """One setting of the published formula.

    Attributes:
        alpha: One value for each expert.
        plausibility: The plausibility threshold, if any.
        value: The loss per token, or the metric's score.
    """

    alpha: list[float]
    plausibility: float | None
    value: float

    def to_dict(self) -> dict[str, object]:
        """Return the fields under their `--json` keys."""
        return {"alpha": self.alpha, "plausibility": self.plausibility, "value": self.value}


@dataclass(frozen=True)
class Calibration:
    """The result of `calibrate`. `save` makes it the expert's default.

    Attributes:
        by: "likelihood" or "accuracy".
        metric: The name of the metric that the values measure.
        rows: The number of development examples.
        trials: The settings of the published formula.
        best: The best of `trials`.
        candidates: The recipes that were compared. Empty with several experts, `alphas` or `plausibilities`.
        winner: The best of `candidates`.
        zero_shot_winner: The best of those without few-shot examples.
        shots: The few-shot examples that the candidates used.
    """

    by: CalibrationObjective
    metric: str
    rows: int
    trials: list[Trial]
    best: Trial
    candidates: Sequence[Candidate] = ()
    winner: Candidate | None = None
    zero_shot_winner: Candidate | None = None
    shots: tuple[Shot, ...] = ()

    @property
    def is_tie(self) -> bool:
        """Whether there were several trials or candidates, and all had the same value."""
        values = [trial.value for trial in self.trials] + [candidate.value for candidate in self.candidates]
        return len(values) > 1 and math.isclose(min(values), max(values), rel_tol=1e-6, abs_tol=1e-9)

    @property
    def recipe(self) -> Recipe | None:
        """The chosen recipe. None for several experts, which have only `best`."""
        if self.winner is None or self.zero_shot_winner is None:
            if len(self.best.alpha) > 1:
                return None
            return Recipe(_get_alpha_weights(self.best), plausibility=self.best.plausibility)
        if not self.winner.shots:
            return Recipe(self.winner.weights, plausibility=self.winner.plausibility)
        return Recipe(self.zero_shot_winner.weights, self.winner.weights, self.shots, self.winner.plausibility)

    def save(self, lineup: Ensemble, *, save_shots: bool = False) -> bool:
        """Write the choice to the experts' regraft.json, for models loaded afterwards. Return false for a tie.

        Args:
            lineup: The calibrated ensemble, such as `ProxyModel.lineup`.
            save_shots: Store the few-shot examples in the expert. By default they stay in the cache directory.
        """
        for expert in lineup.experts:
            if not expert.is_local:
                raise RegraftError(f"{expert.name} is on the hub, so it can't be changed. Download it to a directory.")
        if self.is_tie:
            logger.warning("Every candidate has the %s %g, so nothing is saved.", self.metric, self.best.value)
            return False
        wait_for_all_ranks()  # every rank has read the old metadata
        for expert, alpha in zip(lineup.experts, self.best.alpha, strict=True):
            metadata = ExpertMetadata.load(expert.directory)
            recipes = list(metadata.recipes or [])
            if self.recipe:
                replaced = find_saved_recipe(recipes, lineup.base, expert)
                recipes = [saved for saved in recipes if saved is not replaced]
                recipes.append(
                    SavedRecipe.from_recipe(self.recipe, lineup.base, expert.directory, include_shots=save_shots)
                )
            update = {
                "parent": _get_relative_parent(metadata, expert.directory),
                "alpha": alpha,
                "plausibility": self.best.plausibility,
                "tuned_for": create_reference(lineup.base.resolved_name, expert.directory),
                "recipes": recipes or None,
            }
            if is_main_process():
                metadata.model_copy(update=update).save(expert.directory)
        wait_for_all_ranks()
        return True

    def to_dict(self) -> dict[str, object]:
        """Return the result under its `--json` keys. It has no few-shot examples."""
        alpha = self.best.alpha
        return {
            "alpha": alpha[0] if len(alpha) == 1 else alpha,
            "by": self.by,
            "metric": self.metric,
            "rows": self.rows,
            "trials": [trial.to_dict() for trial in self.trials],
            "best": self.best.to_dict(),
            "tie": self.is_tie,
            "candidates": [candidate.to_dict() for candidate in self.candidates],
            "recipe": self.winner and self.winner.to_dict(),
            "zero_shot_recipe": self.zero_shot_winner and self.zero_shot_winner.to_dict(),
        }


def calibrate(
    model: ProxyModel | Ensemble,
    data: DataInput | None = None,
    *,
    hardware: EngineConfig | None = None,
    **options: Unpack[CalibrationOptions],
) -> Calibration:
    """Fit a weight for each model, with and without few-shot examples, and choose the best recipe.

    The base, the few-shot base and the expert alone are among the candidates, and fitted weights are cross-validated.
    With several experts, `alphas` or `plausibilities`, only the published formula is searched. Nothing is saved.

    Args:
        model: The steered model.
        data: Prompts with answers. By default, the rows that training held out on this machine.
        hardware: How to load an `Ensemble`.
        **options: The fields of `CalibrationConfig`.
    """
    config = CalibrationConfig(**options)
    ensemble = model if isinstance(model, Ensemble) else model.lineup
    if not ensemble.experts:
        raise RegraftError("There is nothing to calibrate without `expert`.")
    held_out, shot_pool = load_local_examples(ensemble.experts)
    if data is None:
        examples = held_out[: config.limit]
    else:
        source = as_source(data)
        examples = read_examples(source.model_copy(update={"limit": config.limit or source.limit}), "validation")
        seen_count = count_seen_examples(examples, ensemble.experts)
        if seen_count:
            logger.warning(
                "%d of the %d rows were in the training data, which favors the expert.", seen_count, len(examples)
            )
    if not examples:
        raise RegraftError("This machine has no held-out rows for the expert. Give development data as `data`.")
    questions = {example.question for example in examples}
    shot_pool = [example for example in shot_pool if example.question not in questions]
    shot_pool += order_shot_candidates(held_out, questions)
    return calibrate_on_examples(model, LocalExamples(examples, shot_pool), config, hardware)


def calibrate_on_examples(
    model: ProxyModel | Ensemble,
    local_examples: LocalExamples,
    config: CalibrationConfig,
    hardware: EngineConfig | None,
) -> Calibration:
    """Calibrate on the held-out rows of `local_examples`, with the first of its shots."""
    ensemble = model if isinstance(model, Ensemble) else model.lineup
    grid = _create_grid(ensemble, config)
    protocol = config.protocol or ensemble.protocol
    task = EvalTask(local_examples.held_out, ensemble, config) if config.by == "accuracy" else None
    if task and not task.metric.higher_is_better:
        raise RegraftError('`metric="loss"` is what `by="likelihood"` measures. Use that, or another metric.')
    examples = task.examples if task else local_examples.held_out
    fits_recipe = len(ensemble.experts) == 1 and not config.alphas and not config.plausibilities
    shot_examples = _choose_shots(examples, local_examples.shots, config.shots, ensemble) if fits_recipe else []
    shots = tuple(example.to_shot(protocol) for example in shot_examples)
    # A development row that is also a shot would be answered by copying, so it doesn't score the candidates.
    shot_questions = {question for question, _ in shots}
    shot_indices = {index for index, example in enumerate(examples) if example.question in shot_questions}
    ensemble = apply_templates(ensemble, protocol).with_recipe(_create_recipe(PUBLISHED_WEIGHTS, shots))

    models = LazyRuntime(model, hardware)
    candidates: list[Candidate] = []
    if fits_recipe or not task:
        likelihood_pass = LikelihoodPass(ensemble, examples, protocol, [] if task else [alpha for alpha, _ in grid])
        values = likelihood_pass.run_models(models, keeps_samples=fits_recipe)
        if fits_recipe:
            candidates = likelihood_pass.score_candidates(shot_indices)
    if task:
        systems = {
            index: EvalSystem(ensemble, alpha=alpha, plausibility=plausibility or 0.0)
            for index, (alpha, plausibility) in enumerate(grid)
        }
        predictions = task.run_evaluation(models, systems, "Calibrating")
        values = [task.metric.score_corpus(predictions[index]) for index in systems]
    trials = [Trial(alpha, plausibility, value) for (alpha, plausibility), value in zip(grid, values, strict=True)]
    best = _select_best_trial(trials, higher_is_better=task is not None)
    calibration = Calibration(config.by, task.metric.name if task else "loss", len(examples), trials, best)
    if not fits_recipe:
        return calibration

    if task:
        candidates = _score_by_generation(task, models, ensemble, candidates, best, shot_indices)
    select = _select_by_score if task else select_by_loss
    zero_shot_winner = select([candidate for candidate in candidates if not candidate.shots])
    return replace(
        calibration, candidates=candidates, winner=select(candidates), zero_shot_winner=zero_shot_winner, shots=shots
    )


def _get_relative_parent(metadata: ExpertMetadata, expert_directory: Path) -> str | None:
    """Return `metadata.parent`, with the absolute path of format version 1 converted to a reference."""
    if metadata.parent is None or not os.path.isabs(metadata.parent):
        return metadata.parent
    parent = resolve_reference(metadata.parent, expert_directory, metadata.parent_fingerprint)
    return create_reference(parent, expert_directory, metadata.parent_fingerprint)


def _create_grid(ensemble: Ensemble, config: CalibrationConfig) -> list[tuple[list[float], float | None]]:
    """Return the alphas and the plausibility of each trial."""
    if config.plausibilities and config.by == "likelihood":
        raise RegraftError('A masked token has no likelihood, so `plausibilities` needs `by="accuracy"`.')
    expert_count = len(ensemble.experts)
    alphas = config.alphas or (_DEFAULT_ALPHAS[config.by] if expert_count == 1 else _MULTI_EXPERT_ALPHAS)
    plausibilities = config.plausibilities or (ensemble.plausibility or None,)
    trial_count = len(alphas) ** expert_count * len(plausibilities)
    if trial_count > _MAX_TRIAL_COUNT:
        raise RegraftError(
            f"That makes {trial_count:,} trials, and the limit is {_MAX_TRIAL_COUNT}. Give fewer `alphas`."
        )
    return [
        ([float(value) for value in alpha], plausibility)
        for alpha in product(alphas, repeat=expert_count)
        for plausibility in plausibilities
    ]


def _select_best_trial(trials: Sequence[Trial], higher_is_better: bool) -> Trial:
    """Accuracies often tie. A tie goes to the trial closest to the published alpha of 1."""
    sign = -1 if higher_is_better else 1
    return min(trials, key=lambda trial: (sign * trial.value, sum(abs(alpha - 1) for alpha in trial.alpha)))


def _choose_shots(
    examples: Sequence[Example], pool: Sequence[Example], count: int | None, ensemble: Ensemble
) -> list[Example]:
    """Take the shots from `pool`, and from the development `examples` only if it has too few."""
    if pool and len(pool) >= (count or 0):
        return select_shots(pool, count, ensemble.base)
    borrowed = order_shot_candidates(examples)
    candidates = [*pool, *borrowed[: len(borrowed) // _MIN_ROWS_PER_BORROWED_SHOT]]
    if len(candidates) < (count or 0):
        raise RegraftError(
            f"`shots` is {count}, but only {len(candidates)} rows can be spared. Lower it, or give more."
        )
    return select_shots(candidates, count, ensemble.base)


def _create_recipe(weights: Weights, shots: tuple[Shot, ...]) -> Recipe:
    return Recipe(weights, weights if shots else None, shots)


def _get_alpha_weights(trial: Trial) -> Weights:
    [alpha] = trial.alpha
    return 1.0, alpha, -alpha or 0.0


def _score_by_generation(
    task: EvalTask,
    models: LazyRuntime,
    ensemble: Ensemble,
    candidates: Sequence[Candidate],
    best_trial: Trial,
    excluded_indices: set[int],
) -> list[Candidate]:
    """Generate for the baselines, the best trial, and the recipes with the lowest loss with and without shots."""
    zero_shot_candidates = [candidate for candidate in candidates if not candidate.shots]
    names = {*BASELINE_NAMES, select_by_loss(zero_shot_candidates).name, select_by_loss(candidates).name}
    finalists = [candidate for candidate in candidates if candidate.name in names]
    weights = _get_alpha_weights(best_trial)
    finalists.append(Candidate("best_alpha", weights, 0, 0.0, best_trial.plausibility, [weights] * len(task.examples)))
    systems = {}
    for candidate in finalists:
        shots = tuple(ensemble.encoder.shots) if candidate.shots else ()
        recipes = [_create_recipe(example_weights, shots) for example_weights in candidate.example_weights]
        plausibility = candidate.plausibility or 0.0
        systems[candidate.name] = EvalSystem(ensemble, plausibility=plausibility, example_recipes=recipes)
    predictions = task.run_evaluation(models, systems, "Comparing recipes")
    scored_candidates = []
    for candidate in finalists:
        scored = [entry for index, entry in enumerate(predictions[candidate.name]) if index not in excluded_indices]
        scored_candidates.append(replace(candidate, value=task.metric.score_corpus(scored)))
    return scored_candidates


def _select_by_score(candidates: Sequence[Candidate]) -> Candidate:
    """Return the candidate with the highest score. A tie goes to the first, which runs the fewest models."""
    return max(candidates, key=lambda candidate: candidate.value)
