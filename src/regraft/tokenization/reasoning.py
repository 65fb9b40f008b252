"""Separates a thinking model's reasoning from its answer."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

lazy from regraft.models.checkpoint import Tokenizer


class ThinkTags(NamedTuple):
    """The delimiters of a reasoning block."""

    start: str
    end: str


THINK_TAGS = (
    ThinkTags("<think>", "</think>"),
    ThinkTags("[THINK]", "[/THINK]"),
    ThinkTags("<seed:think>", "</seed:think>"),
    ThinkTags("<|START_THINKING|>", "<|END_THINKING|>"),
    ThinkTags("<|channel>thought", "<channel|>"),
)

# A gpt-oss message is <|start|>ROLE<|channel|>NAME<|message|>BODY<|end|>. A tool call has "to=TOOL" in its header.
# Muse has the same syntax without channel names: reasoning is "to=self", and the answer is "to=user".
_CHANNEL_MARKER = "<|channel|>"
_BODY_MARKER = "<|message|>"
_HEADER_MARKERS = ("<|start|>", "<|end|>", "<|eom|>", "<|constrain|>", _CHANNEL_MARKER)
_RECIPIENT_PREFIX = "to="

_CHANNEL_MARKERS = frozenset({*_HEADER_MARKERS, _BODY_MARKER})
_THINK_MARKERS = frozenset({*(tag for tags in THINK_TAGS for tag in tags), "<|channel>"})


class _State(Enum):
    START = auto()
    HEADER = auto()
    REASONING = auto()
    ANSWER = auto()


class ReasoningParser:
    """Splits a streamed assistant message into reasoning and answer.

    Reasoning is a think block at the start of the message, or any gpt-oss channel but "final". Whitespace around it is
    removed. A gpt-oss tool call stays in the answer, with its header.
    """

    def __init__(self, open_tags: ThinkTags | None, is_continuation: bool, uses_channels: bool) -> None:
        self._tags = open_tags
        self._uses_channels = uses_channels
        self._state = _State.START
        if is_continuation:
            self._state = _State.REASONING if open_tags else _State.ANSWER
        self._buffer = ""
        self._skip_whitespace = False
        self._nonempty_states: set[_State] = set()

    def parse(self, delta: str) -> tuple[str, str]:
        """Return the new (reasoning, answer) text. A channel marker must be a `delta` of its own."""
        if self._uses_channels and delta in _CHANNEL_MARKERS:
            return self._parse_channel_marker(delta)
        if self._skip_whitespace:
            delta = delta.lstrip()
            self._skip_whitespace = not delta
        if self._state is _State.ANSWER:
            return "", delta
        self._buffer += delta
        if self._state is _State.START:
            return self._parse_start()
        if self._state is _State.REASONING:
            return self._parse_reasoning()
        return "", ""

    def flush(self) -> tuple[str, str]:
        """Return the (reasoning, answer) text that was buffered because it could have begun a tag."""
        text = self._take_buffer()
        if self._state is _State.HEADER:
            return "", ""
        if self._state is _State.REASONING:
            return text.rstrip(), ""
        return (text.strip(), "") if self._tags else ("", text)

    def _parse_start(self) -> tuple[str, str]:
        text = self._buffer.lstrip()
        for tags in THINK_TAGS:
            if text.startswith(tags.start):
                self._tags = tags
                return self._enter_state(_State.REASONING, text.removeprefix(tags.start))
            if tags.start.startswith(text):
                return "", ""
        if self._uses_channels and text.startswith(_RECIPIENT_PREFIX):
            self._state = _State.HEADER
            return "", ""
        if self._uses_channels and _RECIPIENT_PREFIX.startswith(text):
            return "", ""
        if self._tags:
            return self._enter_state(_State.REASONING, text)
        self._state = _State.ANSWER
        self._nonempty_states.add(_State.ANSWER)
        return "", self._take_buffer()

    def _parse_reasoning(self) -> tuple[str, str]:
        text = self._buffer
        length = len(text)
        if self._tags:
            reasoning, end_tag, remainder = text.partition(self._tags.end)
            if end_tag:
                _, answer = self._enter_state(_State.ANSWER, remainder)
                return reasoning.rstrip(), answer
            length = find_partial_match(text, [self._tags.end])
        reasoning = text[:length].rstrip()
        self._buffer = text[len(reasoning) :]
        return reasoning, ""

    def _parse_channel_marker(self, marker: str) -> tuple[str, str]:
        if marker != _BODY_MARKER:
            deltas = ("", "") if self._state is _State.HEADER else self.flush()
            self._state = _State.HEADER
            self._buffer += marker
            return deltas[0], deltas[1] if deltas[1].strip() else ""
        header = self._take_buffer() if self._state is _State.HEADER else ""
        channel = header.partition(_CHANNEL_MARKER)[2].strip()
        recipient = header.partition(_RECIPIENT_PREFIX)[2].strip()
        is_tool_call = recipient not in ("", "self", "user")
        is_reasoning = recipient == "self" or (not recipient and bool(channel) and not channel.startswith("final"))
        state = _State.REASONING if is_reasoning else _State.ANSWER
        text = "\n" if state in self._nonempty_states else ""
        if is_tool_call:
            text += header.rpartition("<|start|>assistant")[2].strip() + marker
        self._nonempty_states.add(state)
        self._enter_state(state, "")
        return (text, "") if is_reasoning else ("", text)

    def _enter_state(self, state: _State, remainder: str) -> tuple[str, str]:
        self._state = state
        self._buffer = ""
        self._skip_whitespace = True
        return self.parse(remainder)

    def _take_buffer(self) -> str:
        text = self._buffer
        self._buffer = ""
        return text


def has_channels(tokenizer: Tokenizer) -> bool:
    """Return whether the tokenizer has the channel markers of gpt-oss."""
    return tokenizer.convert_tokens_to_ids(_BODY_MARKER) not in (None, tokenizer.unk_token_id)


def get_markers(uses_channels: bool) -> frozenset[str]:
    """Return the tokens that delimit reasoning, which must not be skipped as special tokens."""
    return _THINK_MARKERS | _CHANNEL_MARKERS if uses_channels else _THINK_MARKERS


def find_partial_match(text: str, patterns: Sequence[str]) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of a pattern, or `len(text)`."""
    start = len(text)
    for pattern in patterns:
        index = text.find(pattern[0], max(0, len(text) - len(pattern)), start)
        while index >= 0 and not pattern.startswith(text[index:]):
            index = text.find(pattern[0], index + 1, start)
        if index >= 0:
            start = index
    return start


def find_open_think_tags(prompt: str, prefill: str = "") -> ThinkTags | None:
    """Return the tags of the reasoning block that is open at the end of `prompt`.

    `prefill` is the content of a continued assistant message, with which `prompt` ends.
    """
    for tags in THINK_TAGS:
        is_open_in_prefill = prefill.lstrip().startswith(tags.start) and tags.end not in prefill
        if is_open_in_prefill or prompt.rstrip().endswith(tags.start):
            return tags
    return None


def split_reasoning(content: str, tags: ThinkTags) -> tuple[str, str]:
    """Return (reasoning, answer) of a message's content. The start tag may be absent, as when the prompt had it."""
    reasoning, end_tag, answer = content.partition(tags.end)
    if not end_tag:
        return "", content
    return reasoning.strip().removeprefix(tags.start).strip(), answer.lstrip()
