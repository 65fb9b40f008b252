"""The scheduler: the only code that changes the state of requests and their sequences."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from regraft.attention.kv_cache import BLOCK_SIZE
from regraft.engine.admission import AdmissionPolicy
from regraft.engine.outputs import TokenLogprobs
from regraft.engine.request import GenerationRequest, Request, RequestStatus, ScoringRequest
from regraft.engine.sampling.sampler import SampledToken
from regraft.engine.spec_decode.cost_model import DraftToken
from regraft.errors import RegraftError
from regraft.runners.base import LogitsRow, ModelOutput, ModelRunner, ScheduledSequence, SequenceState

_NON_FINITE_MESSAGE = "A model gave NaN or infinite logits. Its weights may be damaged; if not, try `dtype` float32."
_ALL_MASKED_MESSAGE = "The request's constraints mask every token."


class Scheduler:
    """Admits and preempts requests, divides each pass's token budget, and applies the results of each pass."""

    def __init__(self, runners: list[ModelRunner], num_blocks: int, max_batch: int) -> None:
        self.runners = runners
        self.admission = AdmissionPolicy(num_blocks, max_batch, any(runner.uses_static_batches for runner in runners))
        self.running: list[Request] = []
        self.step_count = 0
        self.preemption_count = 0
        self.reset()

    @property
    def waiting_count(self) -> int:
        return self.admission.waiting_count

    def reset(self, error_message: str = "") -> None:
        """Fail the running requests with `error_message`, and empty the caches. Waiting requests are kept."""
        for request in self.running:
            self.fail(request, error_message)
            request.sequences = []
        self.running = []
        for runner in self.runners:
            runner.reset(self.admission.num_blocks)

    def add_request(self, request: Request, client: Hashable = None) -> None:
        self.admission.check_fits(request)
        if not request.max_new_tokens:
            self._finish(request, RequestStatus.LENGTH)
            return
        request.client = client
        request.queued_step = self.step_count
        self.admission.enqueue(request)

    def abort_requests(self, requests: Iterable[Request]) -> None:
        """Finish the unfinished ones as ABORTED, and free their cache at once."""
        for request in requests:
            if request.status is RequestStatus.WAITING:
                self.admission.remove(request)
            if not request.is_finished:
                self._finish(request, RequestStatus.ABORTED)
        self.free_finished_requests()

    def schedule(self) -> None:
        """Begin a step: preempt and admit requests, so that the running ones cannot exhaust the cache during it."""
        self.step_count += 1
        preempted, admitted = self.admission.select(self.running, self.step_count)
        for request in preempted:
            self._preempt(request)
        for request in admitted:
            self._admit(request)

    def schedule_tokens(self, sequences: Iterable[SequenceState]) -> dict[ModelRunner, list[ScheduledSequence]]:
        """Allocate cache for each runner's next pass.

        Decoding sequences are always scheduled. Prompts share the runner's prefill budget, in the order given.
        """
        batches = defaultdict(list)
        budgets = {runner: runner.max_prefill_tokens or math.inf for runner in self.runners}
        for sequence in sequences:
            runner = sequence.runner
            self.consume_lookahead(sequence)
            is_decode = sequence.is_allocated and sequence.num_pending_tokens <= BLOCK_SIZE
            has_budget = is_decode or budgets[runner] > 0
            if not (sequence.num_pending_tokens and has_budget and runner.can_execute(sequence)):
                continue
            if not sequence.is_allocated:
                sequence.num_computed_tokens = runner.match_prefix(sequence)
                sequence.is_allocated = True
            token_count = sequence.num_pending_tokens
            if not is_decode:
                token_count = int(min(token_count, budgets[runner]))
                budgets[runner] -= token_count
            start = sequence.num_computed_tokens
            runner.allocate(sequence, start + token_count)
            batches[runner].append(ScheduledSequence(sequence, start, start + token_count, is_decode))
        return batches

    def get_running_sequences(self) -> list[SequenceState]:
        """Return the sequences of the unfinished requests, in the order in which prompts get the prefill budget."""
        requests = self.admission.sort_for_prefill(self.running, self.step_count)
        return [sequence for request in requests if not request.is_finished for sequence in request.sequences]

    def update_from_model_output(self, batch: list[ScheduledSequence], output: ModelOutput) -> None:
        """Mark the scheduled tokens as computed, and queue their logits."""
        for scheduled in batch:
            sequence = scheduled.sequence
            first_row = output.first_rows[sequence]
            for row_index in range(first_row, first_row + scheduled.logits_count):
                sequence.logits.append(LogitsRow(output.logits, row_index))
            sequence.num_computed_tokens = scheduled.end
        for sequence, message in output.errors.items():
            self.fail(next(request for request in self.running if sequence in request.sequences), message)

    def take_logits(self, sequence: SequenceState, count: int = 1) -> list[LogitsRow]:
        """Remove and return the sequence's oldest queued logits."""
        return [sequence.logits.popleft() for _ in range(count)]

    def update_from_sampled_token(self, request: GenerationRequest, sampled: SampledToken) -> None:
        """Append an output token. The draft is kept if it predicted that token, and is otherwise rolled back."""
        if not self._check_finite(request, sampled.max_logit):
            return
        token_id = sampled.token_id
        request.noise.discard(len(request.output_token_ids))
        draft = request.draft_tokens.popleft() if request.draft_tokens else None
        is_accepted = draft is not None and draft.token_id == token_id
        if draft:
            request.acceptance.record(draft, is_accepted)
        if is_accepted and request.num_scheduled_drafts:
            request.num_scheduled_drafts -= 1
        else:
            self._discard_drafts(request)
            for sequence in request.sequences:
                sequence.token_ids.append(token_id)
        if sampled.logprobs:
            request.logprobs.append(sampled.logprobs)
        self._append_output_token(request, token_id)

    def update_from_scores(
        self, request: ScoringRequest, logprobs: list[TokenLogprobs], is_greedy: bool, max_logit: float
    ) -> None:
        """Record the log-probabilities of the next scored tokens."""
        if request.is_finished or not self._check_finite(request, max_logit):
            return
        request.logprobs += logprobs
        request.output_token_ids += [entry.token_id for entry in logprobs]
        request.is_greedy &= is_greedy
        if len(request.output_token_ids) == request.max_new_tokens:
            self._finish(request, RequestStatus.LENGTH)

    def add_draft_token(self, request: GenerationRequest, draft: DraftToken) -> None:
        """Record a proposal for the next undrafted position. It is verified only after `schedule_draft`."""
        request.draft_tokens.append(draft)

    def schedule_draft(self, request: GenerationRequest) -> None:
        """Append the newest draft token to all the request's sequences."""
        request.num_scheduled_drafts += 1
        for sequence in request.sequences:
            sequence.token_ids.append(request.draft_tokens[-1].token_id)

    def allocate_round(self, requests: Iterable[GenerationRequest], draft_length: int) -> int:
        """Allocate cache for each pending token and its draft. Return the length that the longest sequence reaches."""
        max_length = 0
        for request in requests:
            for sequence in request.sequences:
                length = min(len(sequence.token_ids) + draft_length, sequence.max_length)
                sequence.runner.allocate(sequence, length)
                max_length = max(max_length, length)
        return max_length

    def update_from_round(self, request: GenerationRequest, draft_token_ids: Sequence[float]) -> int:
        """Record a draft that was proposed and computed on the device. Return how many of its tokens are usable."""
        draft_count = min(len(draft_token_ids), request.max_new_tokens - len(request.output_token_ids) - 1)
        for token_id in draft_token_ids[:draft_count]:
            self.add_draft_token(request, DraftToken(int(token_id), confidence=1.0))
            self.schedule_draft(request)
        for sequence in request.sequences:
            sequence.num_computed_tokens = len(sequence.token_ids)
        return draft_count

    def append_lookahead(self, sequence: SequenceState, token_ids: list[int]) -> None:
        """Add predicted tokens to the next pass. `stash_lookahead` must follow that pass."""
        sequence.token_ids += token_ids

    def stash_lookahead(self, sequence: SequenceState, token_count: int) -> None:
        """Move the last `token_count` computed tokens, with their logits, to the sequence's lookahead."""
        for _ in range(token_count):
            sequence.lookahead.appendleft((sequence.token_ids.pop(), sequence.logits.pop()))
        sequence.num_computed_tokens -= token_count

    def consume_lookahead(self, sequence: SequenceState) -> None:
        """Mark pending tokens that match the lookahead as computed, and drop the lookahead at the first mismatch."""
        while sequence.lookahead and sequence.num_pending_tokens:
            token_id, logits_row = sequence.lookahead.popleft()
            if token_id == sequence.token_ids[sequence.num_computed_tokens]:
                sequence.logits.append(logits_row)
                sequence.num_computed_tokens += 1
            else:
                sequence.lookahead.clear()
                sequence.runner.truncate(sequence, sequence.num_computed_tokens)

    def fail(self, request: Request, message: str) -> None:
        """Finish an unfinished request as FAILED."""
        if not request.is_finished:
            request.error = RegraftError(message)
            self._finish(request, RequestStatus.FAILED)

    def free_finished_requests(self) -> None:
        for request in self.running:
            if request.is_finished:
                self._free_sequences(request)
        self.running = [request for request in self.running if not request.is_finished]

    def _admit(self, request: Request) -> None:
        """Create the sequences. After a preemption, the output so far is part of their prompts."""
        for model_input in request.inputs:
            prompt_token_ids = model_input.prompt_token_ids + request.output_token_ids
            sequence = SequenceState(
                runner=model_input.runner,
                token_ids=prompt_token_ids + request.forced_token_ids,
                prompt_length=len(prompt_token_ids),
                max_length=len(model_input.prompt_token_ids) + request.max_new_tokens,
                input_length=len(model_input.prompt_token_ids),
            )
            request.sequences.append(sequence)
        request.status = RequestStatus.RUNNING
        self.running.append(request)

    def _preempt(self, request: Request) -> None:
        """Free the request's cache and queue it again. Blocks that stay in the prefix cache are not recomputed."""
        if isinstance(request, GenerationRequest):
            self._discard_drafts(request)
        self._free_sequences(request)
        self.running.remove(request)
        request.status = RequestStatus.WAITING
        self.admission.enqueue(request, at_front=True)
        self.preemption_count += 1

    def _free_sequences(self, request: Request) -> None:
        for sequence in request.sequences:
            if sequence.is_allocated:
                sequence.runner.free(sequence)
        request.sequences = []

    def _discard_drafts(self, request: GenerationRequest) -> None:
        """Truncate the sequences to the prompt and the output."""
        request.draft_tokens.clear()
        request.num_scheduled_drafts = 0
        for sequence in request.sequences:
            length = sequence.input_length + len(request.output_token_ids)
            if length < sequence.num_computed_tokens:
                sequence.runner.truncate(sequence, length)
                sequence.num_computed_tokens = length
                sequence.lookahead.clear()
            del sequence.token_ids[length:]
            sequence.logits.clear()

    def _append_output_token(self, request: GenerationRequest, token_id: int) -> None:
        if token_id in request.vocabulary.eos_token_ids:
            request.eos_token_id = token_id
        else:
            request.output_token_ids.append(token_id)
            request.detokenizer.add_token(token_id)
        is_stopped = request.eos_token_id is not None or request.detokenizer.is_stopped
        if is_stopped or len(request.output_token_ids) == request.max_new_tokens:
            request.detokenizer.finish()  # may complete a stop string
            is_stopped = is_stopped or request.detokenizer.is_stopped
            self._finish(request, RequestStatus.STOPPED if is_stopped else RequestStatus.LENGTH)

    def _check_finite(self, request: Request, max_logit: float) -> bool:
        """Fail the request, and no other, if its largest logit is not finite. An argmax would select a NaN."""
        if not math.isfinite(max_logit):
            self.fail(request, _ALL_MASKED_MESSAGE if max_logit == -math.inf else _NON_FINITE_MESSAGE)
        return not request.is_finished

    def _finish(self, request: Request, status: RequestStatus) -> None:
        request.status = status
        request.is_finished = True
        if isinstance(request, GenerationRequest):
            request.noise.discard_all()
