"""Logits processors: per-request changes to the logits, applied before temperature and truncation."""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from regraft.devices.transfer import copy_to_device
from regraft.engine.sampling_params import SamplingParams
from regraft.errors import RegraftError
from regraft.tokenization.alignment import VocabularyAlignment


@dataclass(frozen=True)
class LogitsBatch:
    """The tensors that processors read and change in place, each `[rows, vocab]`."""

    logits: Tensor  # tokens are sampled from these
    base_logits: Tensor | None = None  # None for draft tokens
    reported_logits: Tensor | None = None  # log-probabilities are computed from these; None if none are requested


class LogitsProcessor(ABC):
    """One request's rule. Its state follows the output tokens, and is rolled back when draft tokens are rejected.

    A processor must not raise during a step, which would fail the whole batch. If it masks every token, only its own
    request fails.
    """

    priority: ClassVar[int] = 0  # lower values are applied first

    @classmethod
    @abstractmethod
    def apply(cls, batch: LogitsBatch, processors: Mapping[int, Self]) -> None:
        """Apply each processor of this class to its row of `batch`. The keys of `processors` are row indices."""

    @abstractmethod
    def accept_token(self, token_id: int) -> None:
        """Advance the state by one output or draft token."""

    @abstractmethod
    def rollback(self, token_count: int) -> None:
        """Undo the last `token_count` calls of `accept_token`."""


class StatelessProcessor(LogitsProcessor):
    """A processor that does not depend on the output so far."""

    def accept_token(self, token_id: int) -> None:
        """Do nothing: there is no state."""

    def rollback(self, token_count: int) -> None:
        """Do nothing: there is no state."""


class MinTokensProcessor(LogitsProcessor):
    """Masks the end tokens until `min_new_tokens` tokens have been generated."""

    def __init__(self, min_new_tokens: int, eos_token_ids: Collection[int]) -> None:
        self._remaining_tokens = min_new_tokens
        self._eos_token_ids = eos_token_ids

    @classmethod
    def apply(cls, batch: LogitsBatch, processors: Mapping[int, Self]) -> None:
        masked = {
            row: processor._eos_token_ids for row, processor in processors.items() if processor._remaining_tokens > 0
        }
        if masked:
            batch.logits.view(-1).index_fill_(0, _get_flat_indices(batch.logits, masked), -torch.inf)

    def accept_token(self, token_id: int) -> None:
        self._remaining_tokens -= 1

    def rollback(self, token_count: int) -> None:
        self._remaining_tokens += token_count


class PenaltyProcessor(LogitsProcessor):
    """The repetition penalty, which counts prompt tokens too, and then the presence and frequency penalties."""

    def __init__(self, params: SamplingParams, prompt_token_ids: Iterable[int], vocab_size: int) -> None:
        self._params = params
        self._prompt_token_ids = frozenset(token_id for token_id in prompt_token_ids if token_id < vocab_size)
        self._output_token_ids: list[int] = []

    @classmethod
    def apply(cls, batch: LogitsBatch, processors: Mapping[int, Self]) -> None:
        seen_token_ids = {}
        scales: list[float] = []
        counts = {}
        offsets: list[float] = []
        for row, processor in processors.items():
            params = processor._params
            if params.repetition_penalty != 1:
                seen_token_ids[row] = processor._prompt_token_ids.union(processor._output_token_ids)
                scales += [params.repetition_penalty] * len(seen_token_ids[row])
            if params.presence_penalty or params.frequency_penalty:
                counts[row] = Counter(processor._output_token_ids)
                offsets += [
                    params.presence_penalty + params.frequency_penalty * count for count in counts[row].values()
                ]
        flat_logits = batch.logits.view(-1)
        if scales:
            indices = _get_flat_indices(batch.logits, seen_token_ids)
            values = flat_logits[indices]
            scale = copy_to_device(np.array(scales, np.float32), values.device)
            flat_logits[indices] = torch.where(values > 0, values / scale, values * scale)
        if offsets:
            offset = copy_to_device(np.array(offsets, np.float32), flat_logits.device)
            flat_logits[_get_flat_indices(batch.logits, counts)] -= offset

    def accept_token(self, token_id: int) -> None:
        self._output_token_ids.append(token_id)

    def rollback(self, token_count: int) -> None:
        del self._output_token_ids[len(self._output_token_ids) - token_count :]


class LogitBiasProcessor(StatelessProcessor):
    """Adds a constant to the logits of given tokens."""

    priority = 1

    def __init__(self, logit_bias: Mapping[int, float], vocab_size: int) -> None:
        for token_id in logit_bias:
            if not 0 <= token_id < vocab_size:
                raise RegraftError(f"`logit_bias` has the token id {token_id}; ids are from 0 to {vocab_size - 1}.")
        self._logit_bias = logit_bias

    @classmethod
    def apply(cls, batch: LogitsBatch, processors: Mapping[int, Self]) -> None:
        biases = {row: processor._logit_bias for row, processor in processors.items()}
        values = np.array([value for bias in biases.values() for value in bias.values()], np.float32)
        batch.logits.view(-1)[_get_flat_indices(batch.logits, biases)] += copy_to_device(values, batch.logits.device)


class PlausibilityProcessor(StatelessProcessor):
    """Masks tokens whose base probability is below `plausibility` times that of the base's best unmasked token.

    It runs after all other masks, so it always leaves a token. End tokens are exempt, since when to stop is much of
    what an expert adds. Unlike other processors, it also changes the reported log-probabilities.
    """

    priority = 2

    def __init__(self, plausibility: float, eos_token_ids: Collection[int]) -> None:
        self._log_plausibility = math.log(plausibility)
        self._eos_token_ids = eos_token_ids

    @classmethod
    def apply(cls, batch: LogitsBatch, processors: Mapping[int, Self]) -> None:
        if batch.base_logits is None:
            return
        margins = np.full((len(batch.logits), 1), -np.inf, np.float32)
        for row, processor in processors.items():
            margins[row] = processor._log_plausibility
        best_logits = batch.base_logits.masked_fill(batch.logits.isneginf(), -torch.inf).amax(1, keepdim=True)
        is_implausible = batch.base_logits < best_logits + copy_to_device(margins, best_logits.device)
        eos_token_ids = {row: processor._eos_token_ids for row, processor in processors.items()}
        is_implausible.view(-1).index_fill_(0, _get_flat_indices(is_implausible, eos_token_ids), False)
        batch.logits.masked_fill_(is_implausible, -torch.inf)
        if batch.reported_logits is not None:
            batch.reported_logits.masked_fill_(is_implausible, -torch.inf)


class LogitsProcessorChain:
    """One request's processors, and the token history that their state reflects."""

    def __init__(self, processors: Sequence[LogitsProcessor]) -> None:
        self.processors = processors
        self._output_length = 0
        self._draft_length = 0

    def seek(self, output_token_ids: Sequence[int], draft_token_ids: Sequence[int] = ()) -> None:
        """Move the processors to the state after these tokens. `output_token_ids` only ever grows."""
        for processor in self.processors:
            if self._draft_length:
                processor.rollback(self._draft_length)
            for token_id in (*output_token_ids[self._output_length :], *draft_token_ids):
                processor.accept_token(token_id)
        self._output_length = len(output_token_ids)
        self._draft_length = len(draft_token_ids)


def apply_processors(batch: LogitsBatch, chains: Sequence[LogitsProcessorChain]) -> None:
    """Apply each row's chain, with one call for each processor class."""
    by_class: dict[type[LogitsProcessor], dict[int, LogitsProcessor]] = defaultdict(dict)
    for row, chain in enumerate(chains):
        for processor in chain.processors:
            by_class[type(processor)][row] = processor
    for processor_class in sorted(by_class, key=lambda processor_class: processor_class.priority):
        processor_class.apply(batch, by_class[processor_class])


def create_processors(
    params: SamplingParams, prompt_token_ids: list[int], vocabulary: VocabularyAlignment
) -> list[LogitsProcessor]:
    """Return the processors that `params` ask for."""
    processors: list[LogitsProcessor] = []
    if params.min_new_tokens:
        processors.append(MinTokensProcessor(params.min_new_tokens, vocabulary.eos_token_ids))
    if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
        processors.append(PenaltyProcessor(params, prompt_token_ids, vocabulary.vocab_size))
    if params.logit_bias:
        processors.append(LogitBiasProcessor(params.logit_bias, vocabulary.vocab_size))
    if params.plausibility:
        processors.append(PlausibilityProcessor(params.plausibility, vocabulary.eos_token_ids))
    return processors


def _get_flat_indices(matrix: Tensor, token_ids_by_row: Mapping[int, Iterable[int]]) -> Tensor:
    """Return the indices into `matrix.view(-1)` of the given tokens, in iteration order."""
    vocab_size = matrix.shape[1]
    indices = [row * vocab_size + token_id for row, token_ids in token_ids_by_row.items() for token_id in token_ids]
    return copy_to_device(np.array(indices, np.int64), matrix.device)
