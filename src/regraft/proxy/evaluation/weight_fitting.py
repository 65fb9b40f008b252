"""Fits one weight for each model's logits by maximum likelihood.

Apart from the separator, the loss `logsumexp(logits @ weights) - logits[target] @ weights` is convex in the weights.
The logits of a whole vocabulary are too large to keep, so each position keeps a priority sample of its tokens: those
with the largest ratio of probability to uniform noise. It contains every likely token, and estimates the
softmax's denominator without bias for any weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

from regraft.proxy.recipe import Weights

SAMPLE_SIZE = 512  # tokens kept for each position

_MAX_WEIGHT = 4.0
_TARGET_INDEX = 0
_SEPARATOR_INDEX = 1


@dataclass(frozen=True)
class LogitSample:
    """Several models' log-probabilities for a sample of tokens at each position. The target is token 0.

    Attributes:
        logprobs: `[positions, tokens, models]`.
        log_multiplicities: The log of the number of tokens that each sampled token stands for, `[positions, tokens]`.
        has_separator: Whether token 1 is a separator, which ends a few-shot answer as the target does, `[positions]`.
        example_indices: The example of each position, `[positions]`.
    """

    logprobs: Tensor
    log_multiplicities: Tensor
    has_separator: Tensor
    example_indices: Tensor

    @classmethod
    def from_logprobs(
        cls, logprobs: Tensor, targets: Tensor, separator_ids: Tensor, example_index: int, uniform_noise: Tensor
    ) -> LogitSample:
        """Sample the tokens of some positions of one example.

        Args:
            logprobs: `[positions, vocab, models]` for the base, expert, anti-expert and optionally few-shot base.
            targets: `[positions]`.
            separator_ids: The separator at the position that ends the answer, and -1 elsewhere, `[positions]`.
            example_index: The example's index.
            uniform_noise: Random values in (0, 1], `[vocab]`.
        """
        is_masked = logprobs[0, :, 0].isinf()
        difference = (logprobs[..., 1] - logprobs[..., 2]).masked_fill(is_masked, 0)
        # The proposal covers each model and each steered base, and thereby the weightings between them.
        proposal = logprobs.exp().sum(2)
        for base_index in (0, *range(3, logprobs.shape[2])):
            proposal += (logprobs[..., base_index] + difference).softmax(1)
        proposal.clamp_(min=1e-30)
        priorities = (proposal / uniform_noise).masked_fill_(is_masked, 0)
        has_separator = (separator_ids >= 0) & (separator_ids != targets)
        second_ids = torch.where(has_separator, separator_ids, targets)
        priorities.scatter_(1, second_ids[:, None], torch.finfo(priorities.dtype).max)
        priorities.scatter_(1, targets[:, None], torch.inf)

        unmasked_count = int((~is_masked).sum())
        top_priorities, token_ids = priorities.topk(min(SAMPLE_SIZE + 1, unmasked_count))
        log_multiplicities = torch.zeros_like(top_priorities[:, :SAMPLE_SIZE])
        if unmasked_count > SAMPLE_SIZE:
            token_ids = token_ids[:, :SAMPLE_SIZE]
            log_multiplicities = (top_priorities[:, SAMPLE_SIZE:] / proposal.gather(1, token_ids)).log().clamp(min=0)
            log_multiplicities[:, _TARGET_INDEX] = 0
            log_multiplicities[:, _SEPARATOR_INDEX].masked_fill_(has_separator, 0)
        sampled_logprobs = logprobs.take_along_dim(token_ids[..., None], 1)
        return cls(sampled_logprobs, log_multiplicities, has_separator, torch.full_like(targets, example_index))

    @classmethod
    def concatenate(cls, samples: Sequence[LogitSample]) -> LogitSample:
        """Join the positions of `samples`."""
        return cls(
            torch.cat([sample.logprobs for sample in samples]),
            torch.cat([sample.log_multiplicities for sample in samples]),
            torch.cat([sample.has_separator for sample in samples]),
            torch.cat([sample.example_indices for sample in samples]),
        )

    def select_positions(self, mask: Tensor) -> LogitSample:
        """Return the positions at which `mask` is true."""
        return LogitSample(
            self.logprobs[mask], self.log_multiplicities[mask], self.has_separator[mask], self.example_indices[mask]
        )

    def select_models(self, model_indices: list[int]) -> LogitSample:
        """Return the log-probabilities of some of the models."""
        return replace(self, logprobs=self.logprobs[..., model_indices].contiguous())

    def compute_loss(self, weights: Weights, accepts_separator: bool) -> float:
        """Return the cross-entropy, summed over the positions."""
        return self._compute_loss_and_gradient(np.array(weights), accepts_separator)[0]

    def fit_weights(self, prior_weights: Weights, accepts_separator: bool, start: Weights | None = None) -> Weights:
        """Return the weights with the lowest loss under a unit-variance Gaussian prior around `prior_weights`.

        A model whose prior weight is 0 keeps the weight 0, and the others keep their sign. The prior keeps the weights
        finite when the targets are separable, and determines them when the expert is close to the anti-expert.
        """
        prior = np.array(prior_weights, dtype=float)
        bounds = [sorted((0.0, _MAX_WEIGHT * np.sign(weight))) for weight in prior]
        position_count = len(self.logprobs)

        def compute_objective(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            loss, gradient = self._compute_loss_and_gradient(weights, accepts_separator)
            deviation = weights - prior
            return (loss + deviation @ deviation / 2) / position_count, (gradient + deviation) / position_count

        result = minimize(
            compute_objective, start or prior, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-6}
        )
        base, expert, anti_expert = (round(float(weight), 3) or 0.0 for weight in result.x)  # never -0.0
        return base, expert, anti_expert

    def _compute_loss_and_gradient(
        self, weights: NDArray[np.float64], accepts_separator: bool
    ) -> tuple[float, NDArray[np.float64]]:
        logits = self.logprobs @ self.logprobs.new_tensor(weights) + self.log_multiplicities  # [positions, tokens]
        logprobs = logits.log_softmax(1)
        correct_logprobs = logprobs[:, : _SEPARATOR_INDEX + 1].clone()
        correct_logprobs[:, _SEPARATOR_INDEX].masked_fill_(~(self.has_separator & accepts_separator), -torch.inf)
        losses = -correct_logprobs.logsumexp(1)
        logit_gradients = logprobs.exp_()
        logit_gradients[:, : _SEPARATOR_INDEX + 1] -= correct_logprobs.softmax(1)
        gradients = torch.bmm(logit_gradients[:, None], self.logprobs)[:, 0]  # [positions, models]
        return float(losses.cpu().double().sum()), gradients.cpu().double().sum(0).numpy()
