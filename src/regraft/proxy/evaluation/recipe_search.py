"""Scores candidate recipes by cross-validated loss, from one pass of each model over the development examples."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from regraft.engine.request import ScoringRequest, WeightedInput
from regraft.engine.sampling.sampler import combine_logits
from regraft.errors import add_error_location
from regraft.progress import track_progress
from regraft.proxy.dataset import Example
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.evaluation.answers import AnswerProtocol
from regraft.proxy.evaluation.task import LazyRuntime, encode_target, find_separator_token_id
from regraft.proxy.evaluation.weight_fitting import LogitSample
from regraft.proxy.recipe import PUBLISHED_WEIGHTS, Weights
from regraft.proxy.runtime import ProxyRuntime

logger = logging.getLogger(__name__)

_FOLD_COUNT = 5
_MAX_SAMPLED_POSITIONS = 16_000  # at 10 kB each
# A cheaper or simpler candidate is preferred if its loss is within this fraction of the lowest.
_LOSS_TOLERANCE = 0.003


class _CandidateSpec(NamedTuple):
    name: str
    weights: Weights  # fixed, or the prior of the fit
    uses_shots: bool = False
    is_fitted: bool = False


# In order of preference: fewer models, then no shots, then fixed weights. A scaled model generates the same greedy
# text as the unscaled one. It is listed so that a gain from the temperature alone doesn't add a second model.
_CANDIDATE_SPECS = (
    _CandidateSpec("expert", (0.0, 1.0, 0.0)),
    _CandidateSpec("expert_scaled", (0.0, 1.0, 0.0), is_fitted=True),
    _CandidateSpec("base", (1.0, 0.0, 0.0)),
    _CandidateSpec("base_scaled", (1.0, 0.0, 0.0), is_fitted=True),
    _CandidateSpec("base_few_shot", (1.0, 0.0, 0.0), uses_shots=True),
    _CandidateSpec("base_few_shot_scaled", (1.0, 0.0, 0.0), uses_shots=True, is_fitted=True),
    _CandidateSpec("expert_pair", (0.0, 1.0, -0.5), is_fitted=True),
    _CandidateSpec("two_weights", (0.5, 0.5, 0.0), is_fitted=True),
    _CandidateSpec("two_weights_few_shot", (0.5, 0.5, 0.0), uses_shots=True, is_fitted=True),
    _CandidateSpec("published", PUBLISHED_WEIGHTS),
    _CandidateSpec("three_weights", (1.0, 0.5, -0.5), is_fitted=True),
    _CandidateSpec("three_weights_few_shot", (1.0, 0.5, -0.5), uses_shots=True, is_fitted=True),
)
BASELINE_NAMES = ("expert", "base", "base_few_shot")


@dataclass(frozen=True)
class Candidate:
    """One recipe that calibration compared.

    Attributes:
        name: What kind of recipe it is, such as "base_few_shot" or "three_weights".
        weights: The weights of the base, the expert and the anti-expert, fitted on all rows.
        shots: The number of few-shot examples in the base's prompt.
        value: The loss per token or the metric's score. Each row is scored with weights fitted on other rows.
        plausibility: The threshold that it was scored with.
        example_weights: The weights that scored each example.
    """

    name: str
    weights: Weights
    shots: int
    value: float
    plausibility: float | None = None
    example_weights: Sequence[Weights] = field(default=(), repr=False)

    @property
    def model_count(self) -> int:
        """The number of models that the recipe runs."""
        return sum(weight != 0 for weight in self.weights)

    @property
    def is_usable(self) -> bool:
        """False if the fit left no positive weight, or left the base out of a recipe that has shots."""
        return self.weights[0] > 0 if self.shots else max(self.weights) > 0

    def to_dict(self) -> dict[str, object]:
        """Return the fields under their `--json` keys."""
        return {"name": self.name, "weights": list(self.weights), "shots": self.shots, "value": self.value}


class LikelihoodPass:
    """Runs each model once over the references, and keeps what scoring any weights needs.

    Args:
        ensemble: The models. If its recipe has shots, the base also runs with them.
        examples: The development examples.
        protocol: The form of the references.
        alphas: The settings of the published formula, whose loss is computed exactly.
    """

    def __init__(
        self, ensemble: Ensemble, examples: Sequence[Example], protocol: AnswerProtocol, alphas: Sequence[list[float]]
    ) -> None:
        self._ensemble = ensemble
        self._examples = examples
        self._alpha_weights = [ensemble.get_weights(alpha) for alpha in alphas]
        self._targets = [
            (index, encode_target(reference, protocol, ensemble))
            for index, example in enumerate(examples)
            for reference in example.iter_references()
        ]
        self._token_count = sum(len(target.token_ids) for _, target in self._targets)
        prompts = [target.prompt for _, target in self._targets]
        few_shot_count = sum(prompt.few_shot_token_ids is not None for prompt in prompts)
        self._shot_count = len(ensemble.encoder.shots) if 2 * few_shot_count > len(prompts) else 0
        if ensemble.encoder.shots and not self._shot_count:
            logger.warning("With the few-shot examples, most prompts exceed the base's context. Lower `shots`.")
        self._separator_id = find_separator_token_id(ensemble, prompts[0], is_steered=False)
        self._steering_keeps_separator = find_separator_token_id(ensemble, prompts[0], is_steered=True) is not None
        self._alpha_loss_sums = [0.0] * len(alphas)
        self._samples: dict[tuple[int, int], LogitSample] = {}  # by target index and first position

    def run_models(self, models: LazyRuntime, keeps_samples: bool) -> list[float]:
        """Return the loss per token for each of `alphas`. `score_candidates` needs `keeps_samples`."""
        requests = []
        for target_index, (example_index, _) in enumerate(self._targets):
            with add_error_location(self._examples[example_index].location):
                requests.append(self._create_request(models.runtime, target_index, keeps_samples))
        with track_progress("Calibrating", len(requests)) as progress:
            models.runtime.engine.run_requests(requests, progress.advance)
        return [loss_sum / self._token_count for loss_sum in self._alpha_loss_sums]

    def score_candidates(self, excluded_indices: Collection[int]) -> list[Candidate]:
        """Fit and score the candidates on the examples other than `excluded_indices`, in order of preference.

        Examples with the same prompt are in the same fold. With a single prompt, no weights are fitted.
        """
        samples = [self._samples[key] for key in sorted(self._samples)]
        sample = LogitSample.concatenate(samples)
        self._samples.clear()
        prompt_numbers: dict[str, int] = {}
        for example in self._examples:
            prompt_numbers.setdefault(example.prompt_key, len(prompt_numbers))
        example_folds = [
            -1 if index in excluded_indices else prompt_numbers[example.prompt_key] % _FOLD_COUNT
            for index, example in enumerate(self._examples)
        ]
        position_folds = sample.example_indices.new_tensor(example_folds)[sample.example_indices]
        sample = sample.select_positions(position_folds >= 0)
        position_folds = position_folds[position_folds >= 0]
        can_fit = len(position_folds.unique()) > 1
        candidates = [
            self._score_candidate(spec, sample, position_folds, example_folds)
            for spec in _CANDIDATE_SPECS
            if (can_fit or not spec.is_fitted) and (self._shot_count or not spec.uses_shots)
        ]
        return [candidate for candidate in candidates if candidate.is_usable]

    def _score_candidate(
        self, spec: _CandidateSpec, sample: LogitSample, position_folds: Tensor, example_folds: Sequence[int]
    ) -> Candidate:
        base_index = 3 if spec.uses_shots else 0
        sample = sample.select_models([base_index, 1, 2])
        accepts_separator = spec.uses_shots and (self._steering_keeps_separator or not any(spec.weights[1:]))
        shot_count = self._shot_count if spec.uses_shots else 0
        if not spec.is_fitted:
            loss = sample.compute_loss(spec.weights, accepts_separator) / len(position_folds)
            return Candidate(spec.name, spec.weights, shot_count, loss, None, [spec.weights] * len(example_folds))
        weights = sample.fit_weights(spec.weights, accepts_separator)
        fold_weights = {}
        loss_sum = 0.0
        for fold in position_folds.unique().tolist():
            is_held_out = position_folds == fold
            training_sample = sample.select_positions(~is_held_out)
            fold_weights[fold] = training_sample.fit_weights(spec.weights, accepts_separator, start=weights)
            loss_sum += sample.select_positions(is_held_out).compute_loss(fold_weights[fold], accepts_separator)
        example_weights = [fold_weights.get(fold, weights) for fold in example_folds]
        return Candidate(spec.name, weights, shot_count, loss_sum / len(position_folds), None, example_weights)

    def _create_request(self, runtime: ProxyRuntime, target_index: int, keeps_samples: bool) -> ScoringRequest:
        ensemble = self._ensemble
        _, target = self._targets[target_index]
        ensemble.check_pairs(target.prompt)
        signs = ensemble.get_weights(1.0)  # a remote base finds the anti-expert by its negative weight
        inputs = [
            WeightedInput(runtime.runners[checkpoint], index, target.prompt.token_ids[index], signs[index])
            for index, checkpoint in enumerate(ensemble.checkpoints)
        ]
        if self._shot_count and target.prompt.few_shot_token_ids:
            inputs.append(WeightedInput(inputs[0].runner, 0, target.prompt.few_shot_token_ids, 1.0))
        start = 0

        def observe_logits(model_logits: list[Tensor], _: Tensor, targets: Tensor) -> None:
            nonlocal start
            for index, weights in enumerate(self._alpha_weights):
                logits = combine_logits(model_logits[: len(weights)], weights, ensemble.vocabulary)
                self._alpha_loss_sums[index] += float(F.cross_entropy(logits, targets, reduction="sum"))
            if keeps_samples:
                self._keep_sample(model_logits, targets, target_index, start)
            start += len(targets)

        request = ScoringRequest(inputs, ensemble.vocabulary, target.token_ids, observe_logits)
        runtime.engine.check_request(request)
        return request

    def _keep_sample(self, model_logits: list[Tensor], targets: Tensor, target_index: int, start: int) -> None:
        """Sample the positions from `start` of one target. On large data, only every n-th position is kept."""
        example_index, target = self._targets[target_index]
        stride = math.ceil(self._token_count / _MAX_SAMPLED_POSITIONS)
        positions = torch.arange(start, start + len(targets), device=targets.device)
        is_kept = (positions + target_index) % stride == 0
        if not is_kept.any():
            return
        if self._shot_count and len(model_logits) == 3:  # the shots don't fit before this prompt
            model_logits = [*model_logits, model_logits[0]]
        vocabulary = self._ensemble.vocabulary
        logprobs = torch.stack([vocabulary.mask_logits(logits[is_kept]).log_softmax(1) for logits in model_logits], 2)
        separator_ids = torch.full_like(targets, -1)
        if self._separator_id is not None:
            separator_ids[positions == len(target.token_ids) - 1] = self._separator_id
        noise = 1 - torch.rand(vocabulary.vocab_size, generator=torch.Generator().manual_seed(target_index))
        self._samples[target_index, start] = LogitSample.from_logprobs(
            logprobs, targets[is_kept], separator_ids[is_kept], example_index, noise.to(targets.device)
        )


def select_by_loss(candidates: Sequence[Candidate]) -> Candidate:
    """Return the first candidate whose loss is close to the lowest and is not above that of any baseline."""
    max_loss = min(candidate.value for candidate in candidates) * (1 + _LOSS_TOLERANCE)
    max_loss = min([max_loss, *(candidate.value for candidate in candidates if candidate.name in BASELINE_NAMES)])
    return next(candidate for candidate in candidates if candidate.value <= max_loss)
