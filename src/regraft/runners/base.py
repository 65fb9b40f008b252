"""The interface between the engine and one model."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.devices.transfer import copy_to_device
from regraft.models.checkpoint import Model
from regraft.models.prepack import count_weight_bytes


class LogitsRow(NamedTuple):
    """A reference to one row of a forward pass's logits, `[rows, vocab]`."""

    logits: Tensor
    row_index: int


def gather_logits(rows: Sequence[LogitsRow]) -> Tensor:
    """Return the referenced rows as `[rows, vocab]`. Consecutive rows of one tensor are returned as a view."""
    source = rows[0].logits
    if any(row.logits is not source for row in rows):
        return torch.stack([row.logits[row.row_index] for row in rows])
    indices = [row.row_index for row in rows]
    if indices == list(range(indices[0], indices[0] + len(indices))):
        return source[indices[0] : indices[0] + len(indices)]
    return source.index_select(0, copy_to_device(np.array(indices), source.device))


@dataclass(eq=False)
class SequenceState:
    """One request's tokens in one model. The scheduler changes it; runners only read it."""

    runner: ModelRunner
    token_ids: list[int]
    prompt_length: int  # logits are needed from the prompt's last token on; the prompt is never truncated
    max_length: int
    input_length: int = 0  # tokens of the request's own prompt; after a preemption, `prompt_length` is larger
    is_allocated: bool = False
    num_computed_tokens: int = 0
    logits: deque[LogitsRow] = field(default_factory=deque)  # computed, and not yet consumed
    # Predicted tokens that are cached after `num_computed_tokens`, each with its logits.
    lookahead: deque[tuple[int, LogitsRow]] = field(default_factory=deque)

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def has_lookahead_hit(self) -> bool:
        """Whether the one pending token is the next lookahead token, and so needs no forward pass."""
        return bool(self.lookahead) and self.token_ids[self.num_computed_tokens :] == [self.lookahead[0][0]]


class ScheduledSequence(NamedTuple):
    """The positions `[start, end)` of a sequence that one forward pass computes."""

    sequence: SequenceState
    start: int
    end: int
    is_decode: bool = False

    @property
    def logits_count(self) -> int:
        """The number of trailing positions whose logits are needed."""
        return max(0, self.end - max(self.start, self.sequence.prompt_length - 1))


class ModelOutput(NamedTuple):
    """The result of one forward pass."""

    logits: Tensor  # [rows, vocab]
    first_rows: dict[SequenceState, int]  # where each sequence's `logits_count` rows begin
    errors: Mapping[SequenceState, str] = {}  # why a sequence could not be computed; only its request fails


class ModelRunner(ABC):
    """Runs one model for the engine, and owns its cache."""

    device: torch.device
    dtype: torch.dtype
    supports_rollback: bool  # whether `truncate` can discard computed tokens, which speculation needs
    uses_static_batches = False  # whether only sequences that start together share a forward pass
    max_prefill_tokens: int | None = None  # in one forward pass; None if a prompt cannot be split
    bytes_per_token: int  # of cache
    weight_bytes: int  # read by one forward pass
    operation_count: int  # dispatched from Python by one forward pass

    @abstractmethod
    def reset(self, num_blocks: int) -> None:
        """Drop all sequences, and size the cache to `num_blocks` blocks."""

    @abstractmethod
    def match_prefix(self, sequence: SequenceState) -> int:
        """Register a new sequence, and return how many of its prompt tokens are already cached."""

    @abstractmethod
    def allocate(self, sequence: SequenceState, end: int) -> None:
        """Allocate cache for the positions before `end`, which the next `execute_model` call must compute."""

    def can_execute(self, sequence: SequenceState) -> bool:
        """Return whether the sequence's pending tokens can be part of the next forward pass."""
        return True

    def start_execution(self, batch: list[ScheduledSequence]) -> None:  # noqa: B027
        """Start work for the next `execute_model` call that can overlap with other runners' forward passes."""

    @abstractmethod
    def execute_model(self, batch: list[ScheduledSequence]) -> ModelOutput:
        """Compute and cache the scheduled positions, and return the logits that they need."""

    def complete_logits(self, logits: list[Tensor], weights: Sequence[float], input_index: int) -> None:  # noqa: B027
        """Fill in what this runner could not compute in `logits[input_index]`, in place, from the other logits.

        It is called for each input of a request in order, with aligned float32 logits, `[rows, vocab]`.
        """

    @abstractmethod
    def truncate(self, sequence: SequenceState, length: int) -> None:
        """Discard the sequence's cached positions from `length` on."""

    @abstractmethod
    def free(self, sequence: SequenceState) -> None:
        """Release the cache of a registered sequence."""


class LocalModelRunner(ModelRunner):
    """A runner of a transformers model in this process."""

    operations_per_layer = 80

    def __init__(self, model: Model) -> None:
        embeddings = model.get_input_embeddings().weight
        self.model = model
        self.device = embeddings.device
        self.dtype = embeddings.dtype
        self.num_layers: int = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
        self.weight_bytes = count_weight_bytes(model)
        self.operation_count = self.operations_per_layer * self.num_layers
