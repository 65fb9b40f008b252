"""The runner for any transformers model, on the model's own cache.

Sequences that start together form a static batch, padded on the left, which lasts until they finish.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.models.checkpoint import Model, get_context_length
from regraft.runners.base import LocalModelRunner, ModelOutput, ScheduledSequence, SequenceState

_CACHE_ARGUMENT_NAMES = ("cache", "past_key_values", "cache_params", "state")
_MAX_BATCH_PROMPT_TOKENS = 8192  # padding included


@dataclass(eq=False)
class StaticBatch:
    sequences: list[SequenceState]  # one for each row of the cache
    cache: Any = None
    attention_mask: Tensor | None = None  # [rows, cached tokens]


class HFCacheModelRunner(LocalModelRunner):
    """Supports no rollback: a recurrent state or a sliding-window cache has discarded its past."""

    supports_rollback = False

    def __init__(self, model: Model, uses_static_batches: bool) -> None:
        super().__init__(model)
        self.uses_static_batches = uses_static_batches
        config = model.config.get_text_config()
        self._forward_parameters = set(inspect.signature(model.forward).parameters)
        self._cache_argument = next((name for name in _CACHE_ARGUMENT_NAMES if name in self._forward_parameters), None)
        self._masks_cached_tokens = hasattr(config, "num_attention_heads")  # a recurrent model masks new tokens only
        self._context_length = get_context_length(model.config)
        self._rope_switch_length = get_rope_switch_length(model)
        hidden_size = model.get_input_embeddings().weight.shape[1]
        self.bytes_per_token = 2 * self.num_layers * hidden_size * self.dtype.itemsize  # an upper bound
        self._batches: dict[SequenceState, StaticBatch] = {}

    def reset(self, num_blocks: int) -> None:
        self._batches = {}

    def match_prefix(self, sequence: SequenceState) -> int:
        return 0

    def allocate(self, sequence: SequenceState, end: int) -> None:
        """Do nothing: the model grows its own cache."""

    def can_execute(self, sequence: SequenceState) -> bool:
        """A static batch waits until each of its live sequences has a pending token."""
        batch = self._batches.get(sequence)
        return batch is None or all(other.num_pending_tokens for other in batch.sequences if other in self._batches)

    def truncate(self, sequence: SequenceState, length: int) -> None:
        raise NotImplementedError("The model's own cache cannot be truncated.")

    def free(self, sequence: SequenceState) -> None:
        self._batches.pop(sequence, None)

    def execute_model(self, batch: list[ScheduledSequence]) -> ModelOutput:
        sequences = [scheduled.sequence for scheduled in batch]
        self._create_batches([sequence for sequence in sequences if sequence not in self._batches])
        outputs = []
        first_rows = {}
        row_count = 0
        for static_batch in dict.fromkeys(self._batches[sequence] for sequence in sequences):
            self._drop_freed_rows(static_batch)
            logits = self._forward(static_batch)
            outputs.append(logits.flatten(0, 1))
            for sequence in static_batch.sequences:
                first_rows[sequence] = row_count
                row_count += logits.shape[1]
        return ModelOutput(torch.cat(outputs), first_rows)

    def _create_batches(self, sequences: list[SequenceState]) -> None:
        batch = StaticBatch([])
        for sequence in sorted(sequences, key=lambda sequence: -len(sequence.token_ids)):
            if not (self.uses_static_batches and batch.sequences and self._can_join(sequence, batch)):
                batch = StaticBatch([])
            batch.sequences.append(sequence)
            self._batches[sequence] = batch

    def _can_join(self, sequence: SequenceState, batch: StaticBatch) -> bool:
        """A sequence with a continuation to score runs alone, as does one that would need much padding."""
        longest = batch.sequences[0]
        padded_length = len(longest.token_ids)
        length = len(sequence.token_ids)
        return (
            padded_length == longest.prompt_length
            and length == sequence.prompt_length
            and padded_length <= 2 * length + 16
            and padded_length * (len(batch.sequences) + 1) <= _MAX_BATCH_PROMPT_TOKENS
            and (self._context_length is None or sequence.max_length + padded_length - length <= self._context_length)
        )

    def _drop_freed_rows(self, batch: StaticBatch) -> None:
        rows = [row for row, sequence in enumerate(batch.sequences) if sequence in self._batches]
        if len(rows) == len(batch.sequences):
            return
        batch.sequences = [batch.sequences[row] for row in rows]
        if batch.cache is not None and batch.attention_mask is not None:
            batch.cache.reorder_cache(torch.tensor(rows, device=self.device))
            batch.attention_mask = batch.attention_mask[rows]

    def _forward(self, batch: StaticBatch) -> Tensor:
        """Return the logits that the batch needs, `[rows, positions, vocab]`."""
        first = batch.sequences[0]
        length = len(first.token_ids)
        first_position = max(first.num_computed_tokens, first.prompt_length - 1)
        switch_length = self._rope_switch_length
        if switch_length is None or not first.num_computed_tokens <= switch_length < length:
            return self._forward_tokens(batch, None, length - first_position)
        # LongRoPE changes its frequencies for all positions once a sequence passes the switch length. Earlier
        # predictions use the short frequencies, and the cache is then recomputed with the long ones.
        outputs = []
        if first_position < switch_length:
            outputs.append(self._forward_tokens(batch, switch_length, switch_length - first_position))
        batch.cache = None
        outputs.append(self._forward_tokens(batch, None, length - max(first_position, switch_length)))
        return torch.cat(outputs, 1)

    def _forward_tokens(self, batch: StaticBatch, end: int | None, logits_count: int) -> Tensor:
        """Run each sequence's uncached tokens before `end`, and return the last `logits_count` logits of each."""
        is_cached = batch.cache is not None
        rows = [
            sequence.token_ids[sequence.num_computed_tokens if is_cached else 0 : end] for sequence in batch.sequences
        ]
        padded_length = max(map(len, rows))
        input_ids = torch.tensor([[0] * (padded_length - len(row)) + row for row in rows], device=self.device)
        new_mask = torch.tensor([[0] * (padded_length - len(row)) + [1] * len(row) for row in rows], device=self.device)
        full_mask = new_mask
        if is_cached and batch.attention_mask is not None:
            full_mask = torch.cat([batch.attention_mask, new_mask], 1)
        arguments: dict[str, object] = {
            "logits_to_keep": logits_count,
            "position_ids": (full_mask.cumsum(1)[:, -padded_length:] - 1).clamp_(min=0),
        }
        if self.uses_static_batches:
            arguments["attention_mask"] = full_mask if self._masks_cached_tokens else new_mask
        if self._cache_argument:
            arguments |= {self._cache_argument: batch.cache, "use_cache": True}
        accepted_arguments = {name: value for name, value in arguments.items() if name in self._forward_parameters}
        output = self.model(input_ids=input_ids, **accepted_arguments)
        batch.cache = next((output[name] for name in _CACHE_ARGUMENT_NAMES if name in output), None)
        batch.attention_mask = full_mask
        return output.logits[:, -logits_count:]


def get_rope_switch_length(model: Model) -> int | None:
    """Return the length past which a LongRoPE model uses its long-context frequencies, or None for other models."""
    config = model.config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    for layer_parameters in (parameters, *parameters.values()):  # some models have one entry for each layer type
        if isinstance(layer_parameters, dict) and layer_parameters.get("rope_type") == "longrope":
            return int(layer_parameters["original_max_position_embeddings"])
    return None
