"""The runner with a paged KV cache: all scheduled sequences share one forward pass, without padding."""

import numpy as np
from torch import Tensor

from regraft.attention.base import AttentionBackend, SequenceSpan
from regraft.attention.hf_interface import PagedAttentionCall
from regraft.attention.kv_cache import BLOCK_SIZE
from regraft.devices.transfer import copy_to_device
from regraft.models.checkpoint import Model
from regraft.runners.base import LocalModelRunner, ModelOutput, ScheduledSequence, SequenceState
from regraft.runners.block_pool import BlockPool, BlockTable

_MIN_CASCADE_PREFIX_LENGTH = 128  # tokens; below it, attending to a shared prefix once is no faster
# Enough tokens to be compute-bound, and few enough that activations stay small.
_CPU_PREFILL_TOKENS = 512
_ACCELERATOR_PREFILL_TOKENS = 4096
# On a CPU, cached blocks are resident memory, so only 2,048 tokens of unreferenced prefixes are kept.
_CPU_IDLE_BLOCKS = 128


class PagedModelRunner(LocalModelRunner):
    """Runs the stock model's layers, with an `AttentionBackend` in place of their attention function."""

    supports_rollback = True

    def __init__(self, model: Model, attention_backend: AttentionBackend) -> None:
        super().__init__(model)
        self.attention_backend = attention_backend
        self.max_prefill_tokens = _CPU_PREFILL_TOKENS if self.device.type == "cpu" else _ACCELERATOR_PREFILL_TOKENS
        self.bytes_per_token = 0

    def reset(self, num_blocks: int) -> None:
        # The cache's shapes are known only once a forward pass has run.
        self.bytes_per_token = max(self.bytes_per_token, self.attention_backend.kv_cache.bytes_per_token)
        self.scratch_block_id = num_blocks  # receives the writes of padding rows
        self.attention_backend.reset(num_blocks + 1)
        self.block_pool = BlockPool(num_blocks, _CPU_IDLE_BLOCKS if self.device.type == "cpu" else num_blocks)
        self.block_tables: dict[SequenceState, BlockTable] = {}
        self.forward_count = 0
        self.computed_token_count = 0

    def match_prefix(self, sequence: SequenceState) -> int:
        table = self.block_pool.match_prefix(sequence.token_ids[: sequence.prompt_length - 1])
        self.block_tables[sequence] = table
        return len(table.block_ids) * BLOCK_SIZE

    def allocate(self, sequence: SequenceState, end: int) -> None:
        table = self.block_tables[sequence]
        if end <= len(table.block_ids) * BLOCK_SIZE and sequence.num_computed_tokens >= sequence.prompt_length:
            return
        self.block_pool.allocate(table, end)
        # Prompt blocks are cached before they are computed. A layer writes all its keys before it reads any, so a
        # later sequence of the same pass can use them.
        self.block_pool.cache_full_blocks(table, sequence.token_ids, min(end, sequence.prompt_length))

    def truncate(self, sequence: SequenceState, length: int) -> None:
        """Do nothing: the sequence keeps its blocks, and the next pass overwrites the discarded positions."""

    def free(self, sequence: SequenceState) -> None:
        table = self.block_tables.pop(sequence)
        self.block_pool.cache_full_blocks(table, sequence.token_ids, sequence.num_computed_tokens)
        self.block_pool.free(table)

    def execute_model(self, batch: list[ScheduledSequence]) -> ModelOutput:
        entries = [(self._build_span(scheduled), scheduled) for scheduled in batch]
        entries.sort(key=lambda entry: (entry[0].prefix_block_id, entry[0].query_length, entry[0].end))
        token_ids: list[int] = []
        positions: list[int] = []
        logits_indices: list[int] = []
        first_rows = {}
        for span, scheduled in entries:
            token_ids += scheduled.sequence.token_ids[span.start : span.end]
            positions += range(span.start, span.end)
            first_rows[scheduled.sequence] = len(logits_indices)
            logits_indices += range(len(token_ids) - scheduled.logits_count, len(token_ids))

        inputs = copy_to_device(np.array([token_ids, positions]), self.device)
        metadata = self.attention_backend.build_metadata([span for span, _ in entries], inputs[1])
        # transformers reads an empty selection as all positions, so at least one row is computed.
        selection = None if len(logits_indices) == len(token_ids) else np.array(logits_indices or [0])
        logits = self.forward(inputs[0], inputs[1], metadata, selection)
        self.forward_count += 1
        self.computed_token_count += len(token_ids)
        return ModelOutput(logits, first_rows)

    def forward(
        self, token_ids: Tensor, positions: Tensor, metadata: object, logits_indices: np.ndarray | None = None
    ) -> Tensor:
        """Return the logits, `[rows, vocab]`, of the tokens at `logits_indices`, or of all tokens."""
        call = PagedAttentionCall(self.attention_backend, metadata)
        output = self.model(
            input_ids=token_ids[None],
            position_ids=positions[None],
            # Unlike a tensor, an array indexes on whichever device holds the last layer.
            logits_to_keep=0 if logits_indices is None else logits_indices,
            use_cache=False,
            paged_attention_call=call,
        )
        if call.layer_indices != list(range(self.num_layers)):
            raise NotImplementedError("its layers do not each call the attention interface once")
        logits: Tensor = output.logits[0]
        return logits

    def _build_span(self, scheduled: ScheduledSequence) -> SequenceSpan:
        table = self.block_tables[scheduled.sequence]
        span = SequenceSpan(table.block_ids, scheduled.start, scheduled.end)
        if scheduled.is_decode:
            shared_blocks = min(self.block_pool.count_shared_blocks(table), scheduled.start // BLOCK_SIZE)
            if shared_blocks * BLOCK_SIZE >= _MIN_CASCADE_PREFIX_LENGTH:
                span.shared_prefix_length = shared_blocks * BLOCK_SIZE
        return span
