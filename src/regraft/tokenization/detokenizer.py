"""Converts tokens to text as they are generated. Characters, stop strings and reasoning tags may span tokens."""

import codecs
from collections.abc import Sequence

from regraft.models.checkpoint import Tokenizer
from regraft.tokenization.reasoning import ReasoningParser, ThinkTags, find_partial_match, get_markers, has_channels
from regraft.tokenization.token_bytes import get_special_token_ids, get_token_bytes

_MAX_CHARACTER_BYTES = 4


class IncrementalDetokenizer:
    """Decodes one request's output from the bytes of its tokens, in constant time for each token.

    Attributes:
        text: The output so far, without reasoning, and cut before a stop string.
        reasoning_text: The reasoning of a reply so far. It is only ever appended to.
        is_stopped: Whether a stop string was found.
        stable_length: The length of the prefix of `text` that no later stop string can remove.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int],
        stop_strings: Sequence[str],
        is_reply: bool,
        *,
        is_continuation: bool = False,
        open_think_tags: ThinkTags | None = None,
        skip_special_tokens: bool = True,
    ) -> None:
        """Start after `prompt_token_ids`, which may end inside a character.

        If `is_reply` is true, the output is an assistant message: leading spaces are removed unless `is_continuation`
        is true, and reasoning is separated. `open_think_tags` is the reasoning block that the prompt leaves open.
        Reasoning and channel markers that are not parsed stay in `text`, even if they are special tokens.
        """
        self.text = ""
        self.reasoning_text = ""
        self.is_stopped = False
        self.stable_length = 0
        self._tokenizer = tokenizer
        self._special_token_ids = get_special_token_ids(tokenizer)
        self._skip_special_tokens = skip_special_tokens
        self._strip_leading_spaces = is_reply and not is_continuation
        uses_channels = has_channels(tokenizer)
        self._markers = get_markers(uses_channels)
        self._parser = ReasoningParser(open_think_tags, is_continuation, uses_channels) if is_reply else None
        self._stop_strings = stop_strings
        self._control_stop_strings = self._select_control_stop_strings()
        self._pending_deltas: list[tuple[str, bool]] = []  # (text, is_skipped) that may begin a control stop string
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._is_first_token = True
        prompt_tail = self._get_prompt_tail(prompt_token_ids)
        self._is_prompt_empty = not prompt_tail
        self._utf8_decoder.decode(prompt_tail)  # retains the bytes of an incomplete character

    def add_token(self, token_id: int) -> None:
        """Append one token. It has no effect once `is_stopped` is true."""
        if self.is_stopped:
            return
        token_bytes = get_token_bytes(self._tokenizer, token_id)
        if token_id in self._special_token_ids:
            token = token_bytes.decode()
            self._add_delta(token, is_skipped=self._skip_special_tokens and token not in self._markers)
            return
        if self._is_first_token and token_bytes:
            token_bytes = self._start_output(token_id, token_bytes)
        self._add_delta(self._utf8_decoder.decode(token_bytes), is_skipped=False)

    def finish(self) -> None:
        """Flush everything that was buffered. An incomplete character becomes U+FFFD."""
        if not self.is_stopped and not self._is_first_token:
            self._add_delta(self._utf8_decoder.decode(b"", final=True), is_skipped=False)
        self._release_deltas(sum(len(delta) for delta, _ in self._pending_deltas))
        self._flush_parser()
        self.stable_length = len(self.text)

    def _select_control_stop_strings(self) -> list[str]:
        """Return the stop strings with a special token or a marker, which must be matched before those are removed."""
        if not self._stop_strings:
            return []
        tokens = [get_token_bytes(self._tokenizer, token_id).decode() for token_id in self._special_token_ids]
        tokens += self._markers
        return [stop_string for stop_string in self._stop_strings if any(token in stop_string for token in tokens)]

    def _get_prompt_tail(self, prompt_token_ids: Sequence[int]) -> bytes:
        tail = b""
        for token_id in reversed(prompt_token_ids):
            if len(tail) >= _MAX_CHARACTER_BYTES:
                break
            if token_id not in self._special_token_ids:
                tail = get_token_bytes(self._tokenizer, token_id) + tail
        return tail

    def _start_output(self, token_id: int, token_bytes: bytes) -> bytes:
        """Handle the boundary between the prompt and the first token, and return that token's bytes."""
        self._is_first_token = False
        is_continuation_byte = 0x80 <= token_bytes[0] < 0xC0
        if not is_continuation_byte:
            self._utf8_decoder.reset()
        if self._is_prompt_empty and not self._tokenizer.decode([token_id]).startswith(" "):
            return token_bytes.removeprefix(b" ")  # SentencePiece and WordPiece omit the space that starts a text
        return token_bytes

    def _add_delta(self, delta: str, is_skipped: bool) -> None:
        if not self._control_stop_strings:
            if not is_skipped:
                self._parse_delta(delta)
            return
        self._pending_deltas.append((delta, is_skipped))
        pending_text = "".join(pending_delta for pending_delta, _ in self._pending_deltas)
        stop_index = _find_first_match(pending_text, self._control_stop_strings)
        if stop_index is None:
            self._release_deltas(find_partial_match(pending_text, self._control_stop_strings))
            return
        self._release_deltas(stop_index)
        self._flush_parser()
        self.is_stopped = True

    def _release_deltas(self, character_count: int) -> None:
        """Pass the first `character_count` pending characters on to the parser."""
        while character_count:
            delta, is_skipped = self._pending_deltas.pop(0)
            if len(delta) > character_count:
                self._pending_deltas.insert(0, (delta[character_count:], is_skipped))
                delta = delta[:character_count]
            character_count -= len(delta)
            if not is_skipped:
                self._parse_delta(delta)

    def _parse_delta(self, delta: str) -> None:
        if self._parser:
            self._append(*self._parser.parse(delta))
        else:
            self._append("", delta)

    def _flush_parser(self) -> None:
        if self._parser:
            self._append(*self._parser.flush())

    def _append(self, reasoning_delta: str, text_delta: str) -> None:
        # CPython extends a string in place only if a local variable holds the sole reference to it.
        if self.is_stopped:
            return
        if reasoning_delta:
            reasoning_text = self.reasoning_text
            self.reasoning_text = ""
            reasoning_text += reasoning_delta
            self.reasoning_text = reasoning_text
        if self._strip_leading_spaces and not self.text:
            text_delta = text_delta.lstrip(" ")
        if text_delta:
            text = self.text
            self.text = ""
            text += text_delta
            self.text = text
            self._match_stop_strings()

    def _match_stop_strings(self) -> None:
        if not self._stop_strings:
            self.stable_length = len(self.text)
            return
        unstable_text = self.text[self.stable_length :]
        stop_index = _find_first_match(unstable_text, self._stop_strings)
        if stop_index is None:
            self.stable_length += find_partial_match(unstable_text, self._stop_strings)
        else:
            self.stable_length += stop_index
            self.text = self.text[: self.stable_length]
            self.is_stopped = True


def _find_first_match(text: str, patterns: Sequence[str]) -> int | None:
    return min((text.index(pattern) for pattern in patterns if pattern in text), default=None)
