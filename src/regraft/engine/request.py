"""Requests and their state. Only the `Scheduler` changes that state."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum

from torch import Tensor

from regraft.engine.outputs import Completion, FinishReason, Score, TokenLogprobs
from regraft.engine.sampling.noise import GumbelNoise
from regraft.engine.sampling.processors import LogitsProcessor, LogitsProcessorChain
from regraft.engine.sampling_params import MAX_MAGNITUDE, SamplingParams
from regraft.engine.spec_decode.cost_model import AcceptanceTracker, DraftToken
from regraft.errors import RegraftError
from regraft.runners.base import ModelRunner, SequenceState
from regraft.tokenization.alignment import VocabularyAlignment
from regraft.tokenization.detokenizer import IncrementalDetokenizer

# Called with each input's logits and their weighted sum, all [rows, vocab], and the scored token ids, [rows].
LogitsObserver = Callable[[list[Tensor], Tensor, Tensor], None]


class RequestStatus(Enum):
    """A preempted request is WAITING again."""

    WAITING = "waiting"
    RUNNING = "running"
    STOPPED = "stop"
    LENGTH = "length"
    ABORTED = "abort"
    FAILED = "error"


_FINISH_REASONS: dict[RequestStatus, FinishReason] = {
    RequestStatus.STOPPED: "stop",
    RequestStatus.LENGTH: "length",
    RequestStatus.ABORTED: "abort",
    RequestStatus.FAILED: "error",
}


@dataclass(frozen=True)
class WeightedInput:
    """One model's prompt, and the weight of its logits. A request's first input is its base."""

    runner: ModelRunner
    model_index: int  # in the `VocabularyAlignment`
    prompt_token_ids: list[int]
    weight: float


class Request:
    """Work on the weighted sum of several models' logits, with one sequence for each model."""

    def __init__(
        self,
        inputs: list[WeightedInput],
        vocabulary: VocabularyAlignment,
        max_new_tokens: int,
        processors: Sequence[LogitsProcessor],
    ) -> None:
        self.inputs = inputs
        self.weights = [model_input.weight for model_input in inputs]
        for weight in self.weights:
            if not abs(weight) <= MAX_MAGNITUDE:
                raise RegraftError(f"`alpha` gives a model the weight {weight:g}; the limit is ±{MAX_MAGNITUDE:g}.")
        self.vocabulary = vocabulary
        self.max_new_tokens = max_new_tokens
        self.processors = LogitsProcessorChain(processors)
        # Equal for requests that combine the same models over the same vocabulary.
        self.models_key: Hashable = (
            vocabulary,
            *((model_input.runner, model_input.model_index) for model_input in inputs),
        )
        self.status = RequestStatus.WAITING
        self.is_finished = False
        self.error: RegraftError | None = None
        self.client: Hashable = None  # the scheduler shares the batch evenly among clients
        self.queued_step = 0
        self.sequences: list[SequenceState] = []  # while it is running
        self.output_token_ids: list[int] = []  # generated or scored so far, without an end token that was generated
        self.logprobs: list[TokenLogprobs] = []

    @property
    def finish_reason(self) -> FinishReason | None:
        return _FINISH_REASONS.get(self.status)

    @property
    def forced_token_ids(self) -> list[int]:
        """The tokens after `output_token_ids` that are known in advance and must be computed."""
        return []

    def raise_if_failed(self) -> None:
        if self.error:
            raise self.error


class GenerationRequest(Request):
    """Generates a completion. With one seed, each `sample_index` of a prompt is an independent sample."""

    def __init__(
        self,
        inputs: list[WeightedInput],
        vocabulary: VocabularyAlignment,
        params: SamplingParams,
        detokenizer: IncrementalDetokenizer,
        processors: Sequence[LogitsProcessor] = (),
        sample_index: int = 0,
    ) -> None:
        super().__init__(inputs, vocabulary, params.max_new_tokens, processors)
        self.params = params
        self.detokenizer = detokenizer
        self.noise = GumbelNoise(params.seed, inputs[0].prompt_token_ids, sample_index)
        self.eos_token_id: int | None = None  # the end token that finished it
        self.draft_input_index = self._select_draft_input()
        self.acceptance = AcceptanceTracker()
        self.draft_tokens: deque[DraftToken] = deque()  # proposed for the positions after `output_token_ids`
        self.num_scheduled_drafts = 0  # how many of those were appended to the sequences for verification

    def _select_draft_input(self) -> int | None:
        """Return the index of the input with the largest positive weight after the base, if drafting is possible."""
        if not self.params.draft or not all(model_input.runner.supports_rollback for model_input in self.inputs):
            return None
        candidates = [index for index, weight in enumerate(self.weights) if index and weight > 0]
        return max(candidates, key=self.weights.__getitem__, default=None)

    def can_schedule_draft(self, token_id: int) -> bool:
        """Return false for an end token and for the last allowed token, whose next logits are never used."""
        remaining_tokens = self.max_new_tokens - len(self.output_token_ids) - self.num_scheduled_drafts
        return remaining_tokens > 1 and token_id not in self.vocabulary.eos_token_ids

    def get_completion(self) -> Completion:
        """Return the result of a finished request, or raise its error."""
        self.raise_if_failed()
        assert self.finish_reason is not None
        logprobs = self.logprobs[: len(self.output_token_ids)]
        has_logprobs = self.params.logprobs is not None
        return Completion(
            text=self.detokenizer.text,
            token_ids=self.output_token_ids,
            finish_reason=self.finish_reason,
            logprobs=[entry.logprob for entry in logprobs] if has_logprobs else None,
            top_logprobs=[entry.top_logprobs for entry in logprobs] if has_logprobs else None,
            reasoning_content=self.detokenizer.reasoning_text or None,
        )


class ScoringRequest(Request):
    """Computes the log-probabilities of a given continuation.

    `observer` receives the logits along it, and `top_logprob_count` adds that many alternatives at each position.
    Of `processors`, only those that change the reported distribution, such as the plausibility mask, have an effect.
    """

    def __init__(
        self,
        inputs: list[WeightedInput],
        vocabulary: VocabularyAlignment,
        token_ids: list[int],
        observer: LogitsObserver | None = None,
        processors: Sequence[LogitsProcessor] = (),
        top_logprob_count: int | None = None,
    ) -> None:
        super().__init__(inputs, vocabulary, len(token_ids), processors)
        self.token_ids = token_ids
        self.observer = observer
        self.top_logprob_count = top_logprob_count
        self.is_greedy = True

    @property
    def forced_token_ids(self) -> list[int]:
        return self.token_ids[len(self.output_token_ids) : -1]

    def get_score(self) -> Score:
        """Return the result of a finished request, or raise its error."""
        self.raise_if_failed()
        return Score(self.token_ids, [entry.logprob for entry in self.logprobs], self.is_greedy)
