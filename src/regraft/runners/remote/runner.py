"""A `ModelRunner` whose forward pass is a batch of concurrent API calls."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from regraft.runners.base import ModelOutput, ModelRunner, ScheduledSequence, SequenceState
from regraft.runners.remote.checkpoint import RemoteCheckpoint
from regraft.runners.remote.connection import RequestRejectedError
from regraft.runners.remote.protocols import TopLogprobs

_MAX_CONCURRENT_CALLS = 64
_MIN_LEFTOVER_MASS = 1e-7  # Below this, one minus a float32 sum of probabilities is rounding noise.
_MIN_PRIOR_LOGIT = -1e4


class RemoteModelRunner(ModelRunner):
    """Returns log-probabilities for the server's top tokens, and -inf for the others until `complete_logits`.

    It keeps no cache: every call carries the whole sequence, so a call can be repeated after any failure.
    """

    bytes_per_token = 8
    # For the drafting cost model: a call takes about 100 ms, and one more token in it about 1 ms.
    operation_count = 10_000
    weight_bytes = 200_000_000

    def __init__(self, checkpoint: RemoteCheckpoint, device: torch.device, dtype: torch.dtype) -> None:
        """`device` and `dtype` are those of the local models."""
        self.device = device
        self.dtype = dtype
        self.supports_rollback = checkpoint.protocol.scores_drafts
        # The budget of the local runners, so that dense logits don't queue up while they wait for those.
        self.max_prefill_tokens = 512 if device.type == "cpu" else 4096
        self._protocol = checkpoint.protocol
        self._vocab_size = checkpoint.vocab_size
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, thread_name_prefix="regraft-remote")
        self._pending_calls: dict[SequenceState, list[Future[list[TopLogprobs]]]] = {}

    def reset(self, num_blocks: int) -> None:
        for futures in self._pending_calls.values():
            for future in futures:
                future.cancel()
        self._pending_calls = {}

    def match_prefix(self, sequence: SequenceState) -> int:
        return 0

    def allocate(self, sequence: SequenceState, end: int) -> None:
        """Do nothing: the server owns the cache."""

    def truncate(self, sequence: SequenceState, length: int) -> None:
        """Do nothing: the next call carries the truncated sequence."""

    def free(self, sequence: SequenceState) -> None:
        """Do nothing: the server evicts its own cache."""

    def start_execution(self, batch: list[ScheduledSequence]) -> None:
        for scheduled in batch:
            token_ids = scheduled.sequence.token_ids[: scheduled.end]
            self._pending_calls[scheduled.sequence] = self._submit_calls(token_ids, scheduled.logits_count)

    def _submit_calls(self, token_ids: list[int], position_count: int) -> list[Future[list[TopLogprobs]]]:
        if not position_count:
            return []
        if self._protocol.should_use_one_call(len(token_ids), position_count):
            return [self._executor.submit(lambda: self._protocol.fetch_top_logprobs(token_ids, position_count).rows)]
        lengths = range(len(token_ids) - position_count + 1, len(token_ids) + 1)
        if self._protocol.scores_drafts:  # Such a server shares its prefix cache among concurrent calls.
            return [self._executor.submit(self._fetch_prefixes, token_ids, [length]) for length in lengths]
        return [self._executor.submit(self._fetch_prefixes, token_ids, lengths)]

    def _fetch_prefixes(self, token_ids: list[int], lengths: Sequence[int]) -> list[TopLogprobs]:
        """Make one call for each prefix, in order, so that each extends the prompt that the server has cached."""
        return [self._protocol.fetch_top_logprobs(token_ids[:length]).rows[0] for length in lengths]

    def execute_model(self, batch: list[ScheduledSequence]) -> ModelOutput:
        self.start_execution([scheduled for scheduled in batch if scheduled.sequence not in self._pending_calls])
        logits = torch.full((sum(scheduled.logits_count for scheduled in batch), self._vocab_size), -torch.inf)
        first_rows = {}
        errors = {}
        row_count = 0
        for scheduled in batch:
            first_rows[scheduled.sequence] = row_count
            sequence_logits = logits.narrow(0, row_count, scheduled.logits_count)
            row_count += scheduled.logits_count
            try:
                rows = [row for future in self._pending_calls[scheduled.sequence] for row in future.result()]
            except RequestRejectedError as error:
                if error.status in (404, 405):  # The server no longer has the model or the route.
                    raise
                errors[scheduled.sequence] = str(error)
                continue
            for row_logits, row in zip(sequence_logits, rows, strict=True):
                token_ids = [token_id for token_id in row if 0 <= token_id < self._vocab_size]
                row_logits[token_ids] = torch.tensor([row[token_id] for token_id in token_ids])
        self._pending_calls = {}
        return ModelOutput(logits.to(self.device), first_rows, errors)

    def complete_logits(self, logits: list[Tensor], weights: Sequence[float], input_index: int) -> None:
        """Fill in the omitted tokens, with the input that has the most negative weight as the prior."""
        prior_index = min(range(len(weights)), key=weights.__getitem__)
        has_prior = weights[prior_index] < 0 and prior_index != input_index
        fill_omitted_logprobs(logits[input_index], logits[prior_index] if has_prior else None)


def fill_omitted_logprobs(logprobs: Tensor, prior_logits: Tensor | None) -> None:
    """Replace each -inf of `logprobs`, `[rows, vocab]`, in place.

    A row's leftover probability mass is divided among its omitted tokens in proportion to the softmax of
    `prior_logits`, or uniformly if that is None. No omitted token becomes more likely than a returned one.
    """
    is_omitted = logprobs.isneginf()
    leftover_mass = (1 - logprobs.exp().sum(1, keepdim=True)).clamp_(min=_MIN_LEFTOVER_MASS)
    prior = torch.zeros_like(logprobs) if prior_logits is None else prior_logits.clamp(min=_MIN_PRIOR_LOGIT)
    estimates = prior.masked_fill_(~is_omitted, -torch.inf).log_softmax(1).add_(leftover_mass.log_())
    lowest_returned = logprobs.masked_fill(is_omitted, 0).amin(1, keepdim=True)
    torch.where(is_omitted, estimates.clamp_(max=lowest_returned), logprobs, out=logprobs)
