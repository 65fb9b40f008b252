"""Runs a model that has another tokenizer as if it had the base's vocabulary."""

import logging
import math
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.attention.kv_cache import BLOCK_SIZE
from regraft.runners.base import ModelOutput, ModelRunner, ScheduledSequence, SequenceState
from regraft.tokenization.projection import MAX_HEALING_DEPTH, PartialToken, Retokenizer, VocabularyProjection

logger = logging.getLogger(__name__)

_MAX_EXPANSION = 4  # inner tokens that the cache holds for each token that the scheduler counts
_MIN_LOG_WEIGHT = -50.0  # of a hypothesis relative to the best, so that its probabilities don't underflow
_MIN_TOKEN_PROBABILITY = 1e-30

# Yields the inner positions to compute, and receives the distributions that they give, `[rows, inner vocab]`.
type _Steps[T] = Generator[ScheduledSequence, Tensor, T]


class _Prediction(NamedTuple):
    """The inner model's state after some number of the base's output tokens."""

    probabilities: Tensor  # of the next inner token
    text_logprob: float  # of the inner tokens so far
    window_start: int  # how many inner output tokens were dropped to fit the context


@dataclass(eq=False)
class _AlignedSequence:
    inner: SequenceState
    retokenizer: Retokenizer
    window_starts: list[int] = field(default_factory=lambda: [0])  # by base output length
    predictions: dict[int, _Prediction] = field(default_factory=dict)  # by base output length; only recent ones
    text_logprobs: list[float] = field(default_factory=lambda: [0.0])  # by inner output length
    distributions: dict[int, Tensor] = field(default_factory=dict)  # for inner output length 0 and the current one


class _RunnerWrapper(ModelRunner):
    """One of two views of the same runner.

    The inner runner may offer a prompt's blocks to other sequences as soon as they are allocated. The scheduler
    allocates for all runners before any executes, so a view allocates only immediately before its own forward pass.
    """

    def __init__(self, inner: ModelRunner) -> None:
        self.inner = inner
        self.device = inner.device
        self.dtype = inner.dtype
        self.supports_rollback = inner.supports_rollback
        self.max_prefill_tokens = inner.max_prefill_tokens
        self.bytes_per_token = inner.bytes_per_token
        self.weight_bytes = inner.weight_bytes
        self.operation_count = inner.operation_count

    def allocate(self, sequence: SequenceState, end: int) -> None:
        """Do nothing: `execute_model` allocates."""


class NativeVocabularyRunner(_RunnerWrapper):
    """The model of a `ByteAlignedRunner` in its own vocabulary, for requests that run it without the base."""

    def reset(self, num_blocks: int) -> None:
        """Do nothing: the `ByteAlignedRunner` resets the shared cache."""

    def match_prefix(self, sequence: SequenceState) -> int:
        return self.inner.match_prefix(sequence)

    def execute_model(self, batch: list[ScheduledSequence]) -> ModelOutput:
        for scheduled in batch:
            self.inner.allocate(scheduled.sequence, scheduled.end)
        return self.inner.execute_model(batch)

    def truncate(self, sequence: SequenceState, length: int) -> None:
        self.inner.truncate(sequence, length)

    def free(self, sequence: SequenceState) -> None:
        self.inner.free(sequence)


class ByteAlignedRunner(_RunnerWrapper):
    """Takes sequences of the model's own prompt tokens followed by base output tokens, and returns base logits.

    Each has an inner sequence with the model's own tokenization of the output. If that outgrows the model's context
    or its part of the cache, the older half of the output is dropped from it. A request's first input must be the base.
    """

    def __init__(self, inner: ModelRunner, projection: VocabularyProjection, context_length: int | None) -> None:
        super().__init__(inner)
        inner.uses_static_batches = False  # inner sequences advance by different numbers of tokens
        self.bytes_per_token *= _MAX_EXPANSION
        self.projection = projection
        self._context_length = context_length or math.inf
        self._sequences: dict[SequenceState, _AlignedSequence] = {}
        self._has_logged_window = False

    def reset(self, num_blocks: int) -> None:
        self._sequences = {}
        self.inner.reset(num_blocks * (_MAX_EXPANSION + 1))  # one part is the `NativeVocabularyRunner`'s

    def match_prefix(self, sequence: SequenceState) -> int:
        """Return 0. The inner runner's prefix cache is used when the prompt is executed."""
        retokenizer = Retokenizer(self.projection, is_append_only=not self.supports_rollback)
        self._sequences[sequence] = _AlignedSequence(self._create_inner_sequence(sequence), retokenizer)
        return 0

    def truncate(self, sequence: SequenceState, length: int) -> None:
        """Do nothing: the next pass discards whatever follows its first position."""

    def free(self, sequence: SequenceState) -> None:
        inner_sequence = self._sequences.pop(sequence).inner
        if inner_sequence.is_allocated:
            self.inner.free(inner_sequence)

    def execute_model(self, batch: list[ScheduledSequence]) -> ModelOutput:
        self._run_inner_passes([self._predict_positions(scheduled) for scheduled in batch])
        distributions: list[Tensor] = []
        boundary_weights = []
        partial_tokens = []
        first_rows = {}
        for scheduled in batch:
            sequence = scheduled.sequence
            first_rows[sequence] = len(distributions)
            last_length = scheduled.end - sequence.input_length
            for output_length in range(last_length - scheduled.logits_count + 1, last_length + 1):
                boundary_weight, row_partial_tokens = self._compute_hypothesis_weights(sequence, output_length)
                distributions.append(self._sequences[sequence].predictions[output_length].probabilities)
                boundary_weights.append(boundary_weight)
                partial_tokens.append(row_partial_tokens)
        if not distributions:
            return ModelOutput(torch.empty(0, 0), first_rows)
        return ModelOutput(
            self.projection.project(torch.stack(distributions), boundary_weights, partial_tokens), first_rows
        )

    def complete_logits(self, logits: list[Tensor], weights: Sequence[float], input_index: int) -> None:
        self.projection.split_groups(logits[input_index], logits[0])

    def _create_inner_sequence(self, sequence: SequenceState) -> SequenceState:
        prompt_length = sequence.input_length
        max_length = int(min(self._context_length, _MAX_EXPANSION * sequence.max_length))
        return SequenceState(self.inner, sequence.token_ids[:prompt_length], prompt_length, max_length, prompt_length)

    def _run_inner_passes(self, tasks: list[_Steps[None]]) -> None:
        """Advance all tasks together, with one inner forward pass for each round of their steps."""
        steps = {}
        for task in tasks:
            with suppress(StopIteration):
                steps[task] = next(task)
        while steps:
            output = self.inner.execute_model(list(steps.values()))
            probabilities = output.logits.softmax(1, dtype=torch.float32).to(self.device)
            finished_steps = steps
            steps = {}
            for task, step in finished_steps.items():
                first_row = output.first_rows[step.sequence]
                step.sequence.num_computed_tokens = step.end
                with suppress(StopIteration):
                    steps[task] = task.send(probabilities[first_row : first_row + step.logits_count])

    def _predict_positions(self, scheduled: ScheduledSequence) -> _Steps[None]:
        """Store a `_Prediction` for each scheduled position from the prompt's last token on."""
        sequence = scheduled.sequence
        state = self._sequences[sequence]
        if scheduled.end < sequence.input_length:
            yield from self._compute_inner_tokens(state.inner, scheduled.end)
            return
        first_length = max(0, scheduled.start + 1 - sequence.input_length)
        # A rollback can return to any position whose logits are still queued.
        oldest_length = first_length - len(sequence.logits) - MAX_HEALING_DEPTH
        state.predictions = {
            length: prediction
            for length, prediction in state.predictions.items()
            if oldest_length <= length < first_length
        }
        state.retokenizer.truncate(max(0, first_length - 1))
        del state.window_starts[max(1, first_length) :]

        # A chain is a run of positions whose inner tokens extend each other, so that one pass computes them all.
        chain: dict[int, int] = {}  # inner output length by base output length
        chain_ids: list[int] = []
        for output_length in range(first_length, scheduled.end - sequence.input_length + 1):
            inner_ids = self._append_position(sequence, output_length) if output_length else []
            if inner_ids[: len(chain_ids)] != chain_ids:
                yield from self._predict_chain(sequence, chain, chain_ids)
                chain = {}
            chain[output_length] = len(inner_ids)
            chain_ids = inner_ids
        yield from self._predict_chain(sequence, chain, chain_ids)

    def _append_position(self, sequence: SequenceState, output_length: int) -> list[int]:
        """Retokenize one more base token, and return the inner output tokens that fit."""
        state = self._sequences[sequence]
        state.retokenizer.append(sequence.token_ids[sequence.input_length + output_length - 1])
        inner_ids = state.retokenizer.get_inner_ids(output_length)
        max_length = min(self._context_length, _MAX_EXPANSION * (sequence.input_length + output_length))
        capacity = int(max_length) - sequence.input_length
        window_start = state.window_starts[-1]
        if len(inner_ids) - window_start > capacity:
            window_start = len(inner_ids) - (capacity + 1) // 2
            if not self._has_logged_window:
                logger.warning("An output is too long in the small models' tokens, so they read only its later part.")
                self._has_logged_window = True
        state.window_starts.append(window_start)
        return inner_ids[window_start:]

    def _predict_chain(self, sequence: SequenceState, chain: dict[int, int], inner_ids: list[int]) -> _Steps[None]:
        state = self._sequences[sequence]
        kept_length = self._roll_back(sequence, inner_ids[: min(chain.values())])
        inner = state.inner
        inner.token_ids[inner.prompt_length + kept_length :] = inner_ids[kept_length:]
        new_rows = yield from self._compute_inner_tokens(inner, len(inner.token_ids))
        distributions = state.distributions | dict(enumerate(new_rows, len(inner_ids) - len(new_rows) + 1))
        state.distributions = {length: distributions[length] for length in (0, len(inner_ids))}
        for length in range(kept_length, len(inner_ids)):
            probability = max(float(distributions[length][inner_ids[length]]), _MIN_TOKEN_PROBABILITY)
            state.text_logprobs.append(state.text_logprobs[-1] + math.log(probability))
        for output_length, length in chain.items():
            window_start = state.window_starts[output_length]
            state.predictions[output_length] = _Prediction(
                distributions[length], state.text_logprobs[length], window_start
            )

    def _roll_back(self, sequence: SequenceState, inner_ids: list[int]) -> int:
        """Cut the inner output to its common prefix with `inner_ids`, and return that prefix's length.

        The distribution after that prefix is either stored, or left for the next pass to compute.
        """
        state = self._sequences[sequence]
        inner = state.inner
        cached_ids = inner.token_ids[inner.prompt_length :]
        kept_length = min(len(cached_ids), len(inner_ids))
        while cached_ids[:kept_length] != inner_ids[:kept_length]:
            kept_length -= 1
        if kept_length < len(cached_ids):
            if self.supports_rollback:
                inner.num_computed_tokens = inner.prompt_length + max(0, kept_length - 1)
                self.inner.truncate(inner, inner.num_computed_tokens)
            else:
                self.inner.free(inner)
                state.inner = self._create_inner_sequence(sequence)
                kept_length = 0
        del state.text_logprobs[kept_length + 1 :]
        return kept_length

    def _compute_inner_tokens(self, inner: SequenceState, end: int) -> _Steps[list[Tensor]]:
        """Compute the inner sequence up to `end`. Return the new distributions from the prompt's last token on."""
        if not inner.is_allocated:
            inner.num_computed_tokens = self.inner.match_prefix(inner)
            inner.is_allocated = True
        token_ids = inner.token_ids
        rows: list[Tensor] = []
        while inner.num_computed_tokens < end:
            start = inner.num_computed_tokens
            step_end = end
            if start and not self.supports_rollback:  # a recurrent cache advances by one token at a time
                step_end = start + 1
                inner.token_ids = token_ids[:step_end]
            self.inner.allocate(inner, step_end)
            is_decode = start >= inner.prompt_length and step_end - start <= BLOCK_SIZE
            rows += (yield ScheduledSequence(inner, start, step_end, is_decode)).unbind()
        return rows

    def _compute_hypothesis_weights(
        self, sequence: SequenceState, output_length: int
    ) -> tuple[float, list[PartialToken]]:
        """Return the weight of an inner token ending at this position, and the inner tokens that may span it."""
        predictions = self._sequences[sequence].predictions
        current = predictions[output_length]
        end = sequence.input_length + output_length
        earlier_predictions = {}
        for depth in range(1, min(MAX_HEALING_DEPTH, output_length) + 1):
            base_token_ids = tuple(sequence.token_ids[end - depth : end])
            prediction = predictions[output_length - depth]
            if self.projection.has_continuations(base_token_ids) and prediction.window_start == current.window_start:
                earlier_predictions[base_token_ids] = prediction
        max_logprob = max(prediction.text_logprob for prediction in (current, *earlier_predictions.values()))

        def get_weight(prediction: _Prediction) -> float:
            return math.exp(max(prediction.text_logprob - max_logprob, _MIN_LOG_WEIGHT))

        return get_weight(current), [
            PartialToken(base_token_ids, prediction.probabilities, get_weight(prediction))
            for base_token_ids, prediction in earlier_predictions.items()
        ]
