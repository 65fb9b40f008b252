"""Log-probabilities in the two formats of OpenAI's API."""

import math
from collections.abc import Iterable, Sequence

from regraft.engine.outputs import TokenLogprobs
from regraft.models.checkpoint import Tokenizer
from regraft.server.protocol import ChatLogprobs, ChatTokenLogprob, CompletionLogprobs, PositionLogprobs, TokenLogprob
from regraft.tokenization.detokenizer import IncrementalDetokenizer
from regraft.tokenization.token_bytes import get_token_bytes

_MIN_LOGPROB = -9999.0  # OpenAI's substitute for -inf, which JSON lacks


class LogprobFormatter:
    """Formats log-probabilities for one tokenizer, and caches the text of each token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._token_texts: dict[int, str] = {}
        self._token_bytes: dict[int, list[int]] = {}

    def format_chat(self, entries: Iterable[TokenLogprobs]) -> ChatLogprobs:
        """Return the `logprobs` of a chat choice."""
        content = []
        for entry in entries:
            assert entry.base_logprob is not None
            content.append(
                ChatTokenLogprob(
                    **self._format_token(entry.token_id, entry.logprob),
                    top_logprobs=[self._format_token(*item) for item in entry.top_logprobs.items()],
                    base_logprob=_clamp_logprob(entry.base_logprob),
                )
            )
        return ChatLogprobs(content=content, refusal=None)

    def format_completion(
        self, entries: Iterable[TokenLogprobs], detokenizer: IncrementalDetokenizer, start_offset: int
    ) -> CompletionLogprobs:
        """Return the `logprobs` of a completion choice. `detokenizer` tracks the text offset, from `start_offset`."""
        logprobs = CompletionLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        for entry in entries:
            top_logprobs: dict[str, float] = {}
            for token_id, logprob in (*entry.top_logprobs.items(), (entry.token_id, entry.logprob)):
                top_logprobs.setdefault(self._get_token_text(token_id), _clamp_logprob(logprob))
            logprobs["tokens"].append(self._get_token_text(entry.token_id))
            logprobs["token_logprobs"].append(_clamp_logprob(entry.logprob))
            logprobs["top_logprobs"].append(top_logprobs)
            logprobs["text_offset"].append(start_offset + len(detokenizer.text))
            detokenizer.add_token(entry.token_id)
        return logprobs

    def format_prompt(self, first_token_id: int, entries: Sequence[TokenLogprobs]) -> CompletionLogprobs:
        """Return the `logprobs` of an echoed prompt. `entries` are those of the tokens after the first."""
        first_entry = TokenLogprobs(first_token_id, 0.0, None, {})
        logprobs = self.format_completion([first_entry, *entries], self.create_detokenizer([]), 0)
        logprobs["token_logprobs"][0] = None
        logprobs["top_logprobs"][0] = None
        return logprobs

    def create_detokenizer(self, prompt_token_ids: list[int]) -> IncrementalDetokenizer:
        """Return a detokenizer for `format_completion`, for the tokens after `prompt_token_ids`."""
        return IncrementalDetokenizer(self.tokenizer, prompt_token_ids, [], is_reply=False)

    def _format_token(self, token_id: int, logprob: float) -> TokenLogprob:
        text = self._get_token_text(token_id)
        return {"token": text, "logprob": _clamp_logprob(logprob), "bytes": self._token_bytes[token_id]}

    def _get_token_text(self, token_id: int) -> str:
        """A token that is not valid UTF-8 by itself is written as OpenAI writes it: `bytes:\\xe2\\x98`."""
        if token_id not in self._token_texts:
            token_bytes = get_token_bytes(self.tokenizer, token_id)
            try:
                text = token_bytes.decode()
            except UnicodeDecodeError:
                text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
            self._token_bytes[token_id] = list(token_bytes)
            self._token_texts[token_id] = text
        return self._token_texts[token_id]


def concatenate_logprobs(first: CompletionLogprobs, second: CompletionLogprobs) -> CompletionLogprobs:
    """Return the tokens of `first`, followed by those of `second`."""
    return CompletionLogprobs(
        tokens=first["tokens"] + second["tokens"],
        token_logprobs=first["token_logprobs"] + second["token_logprobs"],
        top_logprobs=first["top_logprobs"] + second["top_logprobs"],
        text_offset=first["text_offset"] + second["text_offset"],
    )


def format_position_logprobs(entry: TokenLogprobs) -> PositionLogprobs:
    """Return one item of a /v1/top_logprobs response."""
    logprobs = [_clamp_logprob(logprob) for logprob in entry.top_logprobs.values()]
    return PositionLogprobs(token_ids=list(entry.top_logprobs), logprobs=logprobs)


def _clamp_logprob(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _MIN_LOGPROB
