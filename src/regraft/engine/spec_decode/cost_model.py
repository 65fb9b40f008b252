"""Estimates whether a draft token is worth verifying, and whether another is worth proposing.

Costs come from the models' sizes and not from a clock, so that one call always makes the same forward passes. In
bfloat16, passes of other shapes could flip a near-tie.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from regraft.devices.capabilities import has_fast_bf16
from regraft.runners.base import ModelRunner

MAX_DRAFT_TOKENS = 12
_CONFIDENCE_BINS = 5
_PRIOR_ACCEPTANCE_RATE = 0.75
_PRIOR_WEIGHT = 2  # in observed draft tokens
_EXPECTED_TOKENS_PER_ROUND = 2.5

# For rounds that replay as CUDA graphs. Costs are in bytes of memory that could be read in the same time.
_GRAPH_DRAFT_LENGTHS = (0, 1, 2, 3, 4, 6)
_MAX_GRAPH_TOKENS = 256
_GRAPH_COST_PER_OPERATION = 2.5e6
_GRAPH_HOST_COST = 1e9
_GRAPH_BREAK_EVEN_TOKENS = 300
_PROBE_INTERVAL = 32  # output tokens; drafting that has stopped paying is tried again this often


class DraftToken(NamedTuple):
    token_id: int
    confidence: float  # its probability under the draft model


class AcceptanceTracker:
    """How often one request's draft tokens matched its output, by confidence. Unverified drafts count too."""

    def __init__(self) -> None:
        self.proposed_count = 0
        self.accepted_count = 0
        self._proposed_by_bin = [0] * _CONFIDENCE_BINS
        self._accepted_by_bin = [0] * _CONFIDENCE_BINS

    def record(self, draft: DraftToken, is_accepted: bool) -> None:
        bin_index = _get_confidence_bin(draft)
        self.proposed_count += 1
        self.accepted_count += is_accepted
        self._proposed_by_bin[bin_index] += 1
        self._accepted_by_bin[bin_index] += is_accepted

    @property
    def acceptance_rate(self) -> float:
        """The observed rate, smoothed toward a prior."""
        return (self.accepted_count + _PRIOR_ACCEPTANCE_RATE * _PRIOR_WEIGHT) / (self.proposed_count + _PRIOR_WEIGHT)

    def estimate_acceptance_probability(self, draft: DraftToken) -> float:
        """Return the rate in the draft's confidence bin, smoothed toward a prior that rises with the confidence."""
        prior = min(1.0, self.acceptance_rate * (0.6 + 0.7 * draft.confidence))
        bin_index = _get_confidence_bin(draft)
        accepted_count = self._accepted_by_bin[bin_index] + prior * _PRIOR_WEIGHT
        return accepted_count / (self._proposed_by_bin[bin_index] + _PRIOR_WEIGHT)


def _get_confidence_bin(draft: DraftToken) -> int:
    return min(int(draft.confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)


@dataclass(frozen=True)
class ForwardCost:
    """The duration of a forward pass, in bytes of memory that could be read in that time."""

    per_pass: float
    per_token: float

    @classmethod
    def from_runners(cls, runners: Iterable[ModelRunner]) -> ForwardCost:
        """Return the cost of one pass of each runner, dispatched from Python."""
        per_pass = 0.0
        per_token = 0.0
        for runner in runners:
            # `break_even_tokens` is the batch size at which arithmetic takes as long as reading the weights.
            if runner.device.type == "cpu":
                dispatch_cost = 0.25e6
                break_even_tokens = 15 if runner.dtype == torch.bfloat16 and has_fast_bf16(runner.device) else 8
            else:
                dispatch_cost = 6e6
                break_even_tokens = 200
            per_pass += runner.weight_bytes + dispatch_cost * runner.operation_count
            per_token += runner.weight_bytes / break_even_tokens
        return cls(per_pass, per_token)


@dataclass(frozen=True)
class SpeculationCostModel:
    """The expected savings of drafting for one request in a batch of `batch_size` requests."""

    draft_cost: ForwardCost
    target_cost: ForwardCost  # of the models that verify the draft
    batch_size: int

    @property
    def is_compute_bound(self) -> bool:
        return self.batch_size * self.target_cost.per_token > 2 * self.target_cost.per_pass

    @property
    def max_lookahead_tokens(self) -> int:
        """How many tokens each request may add to the draft model's pass for under half the cost of that pass."""
        return int(self.draft_cost.per_pass / 2 / self.draft_cost.per_token / self.batch_size)

    def estimate_verification_gain(self, acceptance_probability: float) -> float:
        """An accepted token saves this request's part of a target pass; a rejected one wastes a token of it."""
        saved_cost = self.target_cost.per_pass / self.batch_size / _EXPECTED_TOKENS_PER_ROUND
        return acceptance_probability * saved_cost - (1 - acceptance_probability) * self.target_cost.per_token

    def estimate_proposal_gain(self, prefix_probability: float, next_probability: float) -> float:
        """Return the gain of one more draft token, without the fixed cost of the draft model's pass.

        If the draft so far is accepted, which has `prefix_probability`, the draft model's token is needed anyway.
        """
        verification_gain = max(0.0, self.estimate_verification_gain(prefix_probability * next_probability))
        return verification_gain - (1 - prefix_probability) * self.draft_cost.per_token


def select_draft_length(
    runners: Sequence[ModelRunner],
    draft_index: int,
    trackers: Sequence[AcceptanceTracker],
    context_tokens: int,
    batch_size: int,
    output_length: int,
) -> int:
    """Return the draft length with the most expected tokens per unit of time, for a round in a CUDA graph.

    `trackers` has one entry for each request, `context_tokens` is their total length, and `output_length` is the
    number of tokens that the oldest has generated.
    """
    pass_costs = [runner.weight_bytes + runner.bytes_per_token * context_tokens for runner in runners]
    # Concurrent passes hide each other's launch gaps, but the draft model runs alone.
    draft_cost = pass_costs[draft_index] + _GRAPH_COST_PER_OPERATION * runners[draft_index].operation_count
    token_cost = batch_size * sum(runner.weight_bytes for runner in runners) / _GRAPH_BREAK_EVEN_TOKENS
    round_cost = sum(pass_costs) + token_cost + _GRAPH_HOST_COST
    draft_lengths = [length for length in _GRAPH_DRAFT_LENGTHS if batch_size * (length + 1) <= _MAX_GRAPH_TOKENS]

    def find_best_length(acceptance_rate: float) -> int:
        def estimate_speed(length: int) -> float:
            expected_tokens = sum(acceptance_rate**position for position in range(length + 1))
            return expected_tokens / (round_cost + length * (draft_cost + token_cost))

        return max(draft_lengths, key=estimate_speed)

    best_length = find_best_length(sum(tracker.acceptance_rate for tracker in trackers) / len(trackers))
    if not best_length and output_length % _PROBE_INTERVAL == 0:
        return min(1, find_best_length(_PRIOR_ACCEPTANCE_RATE))
    return best_length
