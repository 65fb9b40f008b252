"""The results of requests."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Completion:
    """The result of one generation request.

    Attributes:
        text: The generated text, cut before a stop string.
        token_ids: Every generated token, without the closing end token.
        finish_reason: "stop" for an end token or a stop string, "length" for the token limit or the context, and
            "abort" for a stream that was closed early.
        logprobs: Each token's log-probability under the steered distribution, before penalties, temperature and
            truncation. None unless `logprobs` was given.
        top_logprobs: For each token, the most likely token ids with their log-probabilities.
        reasoning_content: The reasoning that a thinking model wrote before its answer, if any.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    reasoning_content: str | None = None

    def to_dict(self) -> dict[str, object]:
        """Return the JSON form, which `--json` prints and result caches store."""
        return {
            "text": self.text,
            "token_ids": self.token_ids,
            "finish_reason": self.finish_reason,
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
            "reasoning_content": self.reasoning_content,
        }

    @classmethod
    def from_dict(cls, fields: dict) -> Completion:
        """Invert `to_dict` after a round trip through JSON, which turns token id keys into strings."""
        top_logprobs = fields["top_logprobs"]
        if top_logprobs:
            top_logprobs = [{int(token_id): logprob for token_id, logprob in top.items()} for top in top_logprobs]
        return cls(
            text=fields["text"],
            token_ids=fields["token_ids"],
            finish_reason=fields["finish_reason"],
            logprobs=fields["logprobs"],
            top_logprobs=top_logprobs,
            reasoning_content=fields.get("reasoning_content"),
        )


@dataclass(frozen=True)
class Score:
    """The likelihood of a continuation under the steered model. `float(score)` is its log-probability.

    Attributes:
        token_ids: The continuation's tokens.
        token_logprobs: The log-probability of each token.
        is_greedy: Whether greedy decoding would produce the continuation.
    """

    token_ids: list[int]
    token_logprobs: list[float]
    is_greedy: bool

    @property
    def logprob(self) -> float:
        """The log-probability of the whole continuation."""
        return sum(self.token_logprobs, 0.0)

    def __float__(self) -> float:
        return self.logprob


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The log-probabilities at one generated or scored position."""

    token_id: int
    logprob: float  # under the steered distribution
    base_logprob: float | None  # under the base alone; computed only with top log-probabilities
    top_logprobs: dict[int, float]


@dataclass(frozen=True, slots=True)
class RequestOutput:
    """What a request added since its previous output. It is immutable, so it may be passed to another thread."""

    text: str = ""
    reasoning_content: str = ""
    token_ids: tuple[int, ...] = ()  # without the end token
    logprobs: tuple[TokenLogprobs, ...] = ()  # if requested; the end token has an entry too
    finish_reason: FinishReason | None = None
    error: str | None = None
