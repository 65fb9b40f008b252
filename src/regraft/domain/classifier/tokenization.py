"""Tokenizes classifier inputs. A text that exceeds the model's input length is split into windows, not truncated."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor, nn

from regraft.data.columns import TextPair
from regraft.errors import RegraftError
from regraft.models.checkpoint import Model, Tokenizer
from regraft.training.batching import pad_sequences

MAX_CHARACTERS = 1_000_000
_DEFAULT_WINDOW_TOKENS = 512
_MAX_WINDOW_TOKENS = 2048  # attention over a longer window is slower than two windows


class SegmentedWindow(list[int]):
    """The token ids of a window whose token type ids are not all zero, such as a sentence pair for BERT."""

    def __init__(self, token_ids: list[int], token_type_ids: list[int]) -> None:
        super().__init__(token_ids)
        self.token_type_ids = token_type_ids


class _Template:
    """The special tokens that a tokenizer puts around one or two segments, and their token type ids."""

    def __init__(self, tokenizer: Tokenizer, segment_count: int, uses_token_types: bool) -> None:
        probe = tokenizer(*["a"] * segment_count, return_special_tokens_mask=True)
        self._token_ids: list[int] = probe["input_ids"]
        token_type_ids = probe.get("token_type_ids", []) if uses_token_types else []
        self._token_type_ids: list[int] | None = token_type_ids if any(token_type_ids) else None
        content_indices = [index for index, is_special in enumerate(probe["special_tokens_mask"]) if not is_special]
        segment_indices = _split_evenly(content_indices, segment_count)
        self._segment_slices = [slice(indices[0], indices[-1] + 1) for indices in segment_indices]
        self.special_token_count = len(self._token_ids) - len(content_indices)

    def create_window(self, *segments: list[int]) -> list[int]:
        """Return the token ids of `segments` with the special tokens added."""
        token_ids = list(self._token_ids)
        token_type_ids = list(self._token_type_ids or [])
        for segment_slice, segment in reversed(list(zip(self._segment_slices, segments, strict=True))):
            token_ids[segment_slice] = segment
            if self._token_type_ids:
                token_type_ids[segment_slice] = [self._token_type_ids[segment_slice.start]] * len(segment)
        return SegmentedWindow(token_ids, token_type_ids) if token_type_ids else token_ids


@dataclass(frozen=True)
class EncodedText:
    """The token ids of one text, as one or more model inputs with special tokens. Its length is its token count."""

    windows: list[list[int]]

    def __len__(self) -> int:
        return sum(map(len, self.windows))


class WindowTokenizer:
    """Encodes texts into windows that fit a model, and pads windows into batches."""

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.device = model.device
        config = model.config.get_text_config()
        pad_candidates = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self.pad_token_id = next(token_id for token_id in pad_candidates if token_id is not None)
        config.pad_token_id = self.pad_token_id  # a decoder locates its last token by this id
        self._pads_left = getattr(config, "summary_type", None) == "last"  # XLNet pools the last position

        accepts_token_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self._uses_token_types = accepts_token_types and getattr(config, "type_vocab_size", 2) > 1
        self._template = _Template(tokenizer, 1, self._uses_token_types)
        self._max_window_tokens = _get_max_window_tokens(model, tokenizer)
        self.max_content_tokens = self._max_window_tokens - self._template.special_token_count

    def encode(self, texts: Sequence[str]) -> list[EncodedText]:
        """Return the windows of each text. A `TextPair` is encoded as the tokenizer encodes a sentence pair."""
        return [
            EncodedText(self._split_pair(*segments) if len(segments) == 2 else self._split_into_windows(*segments))
            for segments in self._tokenize_segments(texts)
        ]

    def encode_truncated(self, texts: Sequence[str], max_tokens: int) -> list[list[int]]:
        """Return one window for each text, with at most `max_tokens` content tokens from its start and its end."""
        windows = []
        for segments in self._tokenize_segments(texts):
            if len(segments) == 1:
                even_limit = min(max_tokens, self.max_content_tokens) // 2 * 2
                windows += self._split_into_windows(_remove_middle(segments[0], even_limit))
                continue
            capacity = min(max_tokens, self._max_window_tokens - self._pair_template.special_token_count)
            first_limit, second_limit = _allocate_pair_tokens(len(segments[0]), len(segments[1]), capacity)
            first_ids = _remove_middle(segments[0], first_limit)
            second_ids = _remove_middle(segments[1], second_limit)
            windows.append(self._pair_template.create_window(first_ids, second_ids))
        return windows

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, without special tokens."""
        if not texts:
            return []
        for text in texts:
            check_text(text)
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def collate(self, windows: Sequence[list[int]]) -> dict[str, Tensor]:
        """Return the model's keyword arguments for a batch of windows, each of shape [windows, max length]."""
        inputs = {
            "input_ids": self._pad(windows, self.pad_token_id),
            "attention_mask": self._pad([[1] * len(window) for window in windows], 0),
        }
        if any(isinstance(window, SegmentedWindow) for window in windows):
            token_type_ids = [
                window.token_type_ids if isinstance(window, SegmentedWindow) else [0] * len(window)
                for window in windows
            ]
            inputs["token_type_ids"] = self._pad(token_type_ids, 0)
        return inputs

    @cached_property
    def _pair_template(self) -> _Template:
        return _Template(self.tokenizer, 2, self._uses_token_types)

    def _tokenize_segments(self, texts: Sequence[str]) -> list[list[list[int]]]:
        """Return the token ids of each text's segments: two for a `TextPair`, and otherwise one."""
        segment_texts = [[text.first, text.second] if isinstance(text, TextPair) else [text] for text in texts]
        token_ids = iter(self.tokenize([segment for segments in segment_texts for segment in segments]))
        return [[next(token_ids) for _ in segments] for segments in segment_texts]

    def _pad(self, sequences: Sequence[list[int]], pad_value: int) -> Tensor:
        if not self._pads_left:
            return pad_sequences(sequences, pad_value, self.device)
        reversed_sequences = [sequence[::-1] for sequence in sequences]
        return torch.flip(pad_sequences(reversed_sequences, pad_value, self.device), [1])

    def _split_into_windows(self, token_ids: list[int]) -> list[list[int]]:
        window_count = max(1, math.ceil(len(token_ids) / self.max_content_tokens))
        windows = [self._template.create_window(part) for part in _split_evenly(token_ids, window_count)]
        return [window or [self.pad_token_id] for window in windows]  # a model cannot run on zero tokens

    def _split_pair(self, first_ids: list[int], second_ids: list[int]) -> list[list[int]]:
        """Split each segment that exceeds its part of a window. One that fits is repeated in every window."""
        capacity = self._max_window_tokens - self._pair_template.special_token_count
        first_limit, second_limit = _allocate_pair_tokens(len(first_ids), len(second_ids), capacity)
        window_count = max(1, math.ceil(len(first_ids) / first_limit), math.ceil(len(second_ids) / second_limit))
        first_parts, second_parts = (
            [token_ids] * window_count if len(token_ids) <= limit else _split_evenly(token_ids, window_count)
            for token_ids, limit in ((first_ids, first_limit), (second_ids, second_limit))
        )
        windows = [self._pair_template.create_window(*parts) for parts in zip(first_parts, second_parts, strict=True)]
        return [window or [self.pad_token_id] for window in windows]


def check_text(text: object) -> None:
    """Raise `RegraftError` unless `text` is valid Unicode of at most `MAX_CHARACTERS` characters."""
    if not isinstance(text, str):
        raise RegraftError(f"A text must be a str, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise RegraftError(f"A text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RegraftError(f"A text is not valid Unicode at character {error.start}.") from error


def _allocate_pair_tokens(first_length: int, second_length: int, capacity: int) -> tuple[int, int]:
    """Return each segment's token limit in a window. Each may use half of `capacity` and what the other leaves."""
    half_capacity = capacity // 2
    first_limit = max(half_capacity, capacity - second_length)
    second_limit = capacity - min(first_length, first_limit)
    return first_limit, max(1, second_limit)


def _remove_middle(token_ids: list[int], max_tokens: int) -> list[int]:
    if len(token_ids) <= max_tokens:
        return token_ids
    tail_length = max_tokens // 2
    return token_ids[: max_tokens - tail_length] + token_ids[len(token_ids) - tail_length :]


def _split_evenly(token_ids: list[int], part_count: int) -> list[list[int]]:
    """Return parts of equal length, so that an unweighted mean over windows weights all tokens equally."""
    boundaries = [len(token_ids) * index // part_count for index in range(part_count + 1)]
    return [token_ids[start:end] for start, end in pairwise(boundaries)]


def _get_max_window_tokens(model: Model, tokenizer: Tokenizer) -> int:
    limits = [tokenizer.model_max_length, getattr(model.config.get_text_config(), "max_position_embeddings", 0)]
    for name, module in model.named_modules():
        # RoBERTa's position ids start after the padding index.
        if isinstance(module, nn.Embedding) and "position" in name and module.padding_idx is not None:
            limits.append(module.num_embeddings - module.padding_idx - 1)
    stated_limits = [limit for limit in limits if limit and 0 < limit < 1e9]  # an unset model_max_length is 1e30
    return min(_MAX_WINDOW_TOKENS, min(stated_limits, default=_DEFAULT_WINDOW_TOKENS))
