"""Translates between the base's vocabulary and that of a model with another tokenizer, by the bytes of the tokens.

"Base" tokens are the base's, and "inner" tokens are the other model's.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.models.checkpoint import Checkpoint
from regraft.tokenization.token_bytes import get_special_token_ids, get_token_bytes

MAX_HEALING_DEPTH = 4  # how many base tokens of an unfinished inner token are taken into account

_MIN_PROBABILITY = 1e-12  # added to each group, so that a difference of log-probabilities is finite
_MIN_LOG_FRACTION = -100.0  # of a token within its group
_MEMBER_LOG_PRIOR = -8.0  # ranks a group's other members below its main token while drafting
_ENCODE_CACHE_SIZE = 4096
_LAST_WORD = re.compile(rb"(?s:.*)\S(?= )")  # matches up to the space that starts the last word
_MAX_TAIL_BYTES = 128  # a longer run without spaces is not retokenized as a whole
_KEPT_TAIL_TOKENS = 8


class ByteEncoder:
    """Tokenizes any bytes as the middle of a text: with no dummy prefix, and with no special tokens."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        tokenizer = checkpoint.tokenizer
        self._tokenizer = tokenizer
        self.special_token_ids = get_special_token_ids(tokenizer) | checkpoint.eos_token_ids
        self.token_bytes = [get_token_bytes(tokenizer, token_id) for token_id in range(checkpoint.vocab_size)]
        # A byte-fallback token has a lower id than the regular token with the same bytes, which replaces it here.
        self.id_by_bytes = {
            token_bytes: token_id
            for token_id, token_bytes in enumerate(self.token_bytes)
            if token_bytes and token_id not in self.special_token_ids
        }
        self._max_token_length = max(map(len, self.id_by_bytes))
        self.encode = lru_cache(_ENCODE_CACHE_SIZE)(self._encode)

    def _encode(self, data: bytes) -> tuple[int, ...]:
        """Return the tokens of `data`. Bytes that no token has, as in a WordPiece vocabulary, are omitted."""
        token_ids: list[int] = []
        while data:
            try:
                return (*token_ids, *self._encode_text(data.decode()))
            except UnicodeDecodeError as error:
                token_ids += self._encode_text(data[: error.start].decode())
                token_ids += self._encode_greedily(data[error.start : error.end])
                data = data[error.end :]
        return tuple(token_ids)

    def _encode_text(self, text: str) -> list[int]:
        """Return the tokenizer's own tokens if they spell `text` exactly, and otherwise the longest matches."""
        data = text.encode()
        for prefix in ("", "\n"):  # a newline absorbs the space that SentencePiece prepends
            token_ids = self._call_tokenizer(prefix + text)
            start = len(token_ids)
            suffix = b""
            while start and len(suffix) < len(data) and self._is_regular(token_ids[start - 1]):
                start -= 1
                suffix = self.token_bytes[token_ids[start]] + suffix
            if suffix == data:
                return token_ids[start:]
        return self._encode_greedily(data)

    def _call_tokenizer(self, text: str) -> list[int]:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)  # several times faster for short texts
        if backend is None:
            return list(self._tokenizer.encode(text, add_special_tokens=False))
        return list(backend.encode(text, add_special_tokens=False).ids)

    def _is_regular(self, token_id: int) -> bool:
        return token_id < len(self.token_bytes) and token_id not in self.special_token_ids

    def _encode_greedily(self, data: bytes) -> list[int]:
        token_ids = []
        start = 0
        while start < len(data):
            end = min(len(data), start + self._max_token_length)
            while end > start + 1 and data[start:end] not in self.id_by_bytes:
                end -= 1
            if data[start:end] in self.id_by_bytes:
                token_ids.append(self.id_by_bytes[data[start:end]])
            start = end
        return token_ids


class PartialToken(NamedTuple):
    """The hypothesis that an inner token began some base tokens ago, and is not finished."""

    base_token_ids: tuple[int, ...]  # since it began
    probabilities: Tensor  # [inner vocab], at the position where it began
    weight: float  # the probability of the text before it, on the scale of `boundary_weights`


class VocabularyProjection:
    """Converts a distribution over inner tokens to one over base tokens.

    Base tokens form groups. A token that both vocabularies have starts a group, and any other token of either joins
    the group of its first token in the other vocabulary. End tokens are one group. `project` gives each base token the
    probability of its group, and `split_groups` divides that among the members as the base does.
    """

    def __init__(self, base: Checkpoint, inner: Checkpoint, device: torch.device) -> None:
        self.base_encoder = ByteEncoder(base)
        self.inner_encoder = ByteEncoder(inner)
        self._device = device
        self._inner_size = inner.vocab_size
        # A group's id is that of its main base token, or one of these.
        self._end_group = base.vocab_size
        self._unsteered_group = base.vocab_size + 1  # base tokens that the inner model can't express
        self._discarded_group = base.vocab_size + 2  # inner tokens that the base can't express
        self.inner_id_by_special_id = self._match_special_tokens(base, inner)

        group_by_bytes, splits = self._group_by_bytes()
        base_groups = [
            group_by_bytes.get(token_bytes, self._unsteered_group) for token_bytes in self.base_encoder.token_bytes
        ]
        inner_groups = [
            group_by_bytes.get(token_bytes, self._discarded_group) for token_bytes in self.inner_encoder.token_bytes
        ]
        for token_id in self.base_encoder.special_token_ids.intersection(range(len(base_groups))):
            base_groups[token_id] = self._end_group if token_id in base.eos_token_ids else self._unsteered_group
        for token_id in self.inner_encoder.special_token_ids.intersection(range(len(inner_groups))):
            is_end = token_id in inner.eos_token_ids and base.eos_token_ids
            inner_groups[token_id] = self._end_group if is_end else self._discarded_group
        for base_id, inner_id in self.inner_id_by_special_id.items():
            base_groups[base_id] = base_id
            inner_groups[inner_id] = base_id

        # For the first base tokens of each longer inner token: its id, and the group of its next base token.
        self._continuations: dict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
        for inner_id, base_ids in splits.items():
            for length in range(1, min(len(base_ids), MAX_HEALING_DEPTH + 1)):
                if base_groups[base_ids[length]] != self._unsteered_group:
                    self._continuations[base_ids[:length]].append((inner_id, base_groups[base_ids[length]]))
        self._continuation_tensors: dict[tuple[int, ...], Tensor] = {}
        self._inner_groups = torch.tensor(inner_groups, device=device)
        self._base_groups = torch.tensor(base_groups, device=device)
        is_main = (self._base_groups == torch.arange(len(base_groups), device=device)) | (
            self._base_groups == self._end_group
        )
        self._log_priors = torch.where(is_main, 0.0, _MEMBER_LOG_PRIOR)

    def has_continuations(self, base_token_ids: tuple[int, ...]) -> bool:
        """Return whether some inner token begins with these base tokens, and is longer."""
        return base_token_ids in self._continuations

    def project(
        self, probabilities: Tensor, boundary_weights: Sequence[float], partial_tokens: Sequence[Sequence[PartialToken]]
    ) -> Tensor:
        """Return the log-probability of each base token's group plus a fixed prior, `[rows, base vocab]`.

        For each row, `probabilities` is the inner distribution if an inner token ends here, `boundary_weights` the
        weight of that hypothesis, and `partial_tokens` the competing hypotheses.
        """
        probabilities = probabilities[:, : self._inner_size] * probabilities.new_tensor(boundary_weights)[:, None]
        masses = probabilities.new_zeros(len(probabilities), self._discarded_group + 1)
        masses.scatter_add_(1, self._inner_groups.expand_as(probabilities), probabilities)
        for row_masses, row_partial_tokens in zip(masses, partial_tokens, strict=True):
            for partial in row_partial_tokens:
                inner_ids, groups = self._get_continuations(partial.base_token_ids)
                row_masses.index_add_(0, groups, partial.probabilities[inner_ids], alpha=partial.weight)
        masses = masses[:, : self._discarded_group]
        totals = masses.sum(1, keepdim=True).clamp_min_(torch.finfo(masses.dtype).tiny)
        log_masses = (masses / totals).add_(_MIN_PROBABILITY).log_()
        return log_masses.index_select(1, self._base_groups).add_(self._log_priors)

    def split_groups(self, projected_logits: Tensor, base_logits: Tensor) -> None:
        """Replace the fixed prior, in place, with each token's fraction of its group's probability under the base."""
        vocab_size = min(base_logits.shape[1], len(self._base_groups))
        base_logits = base_logits[:, :vocab_size].clamp_min(torch.finfo(base_logits.dtype).min)
        groups = self._base_groups[:vocab_size].to(base_logits.device).expand_as(base_logits)
        maxima = base_logits.new_full((len(base_logits), self._discarded_group), -torch.inf)
        shifted_logits = base_logits - maxima.scatter_reduce_(1, groups, base_logits, "amax").gather(1, groups)
        log_sums = torch.zeros_like(maxima).scatter_add_(1, groups, shifted_logits.exp()).log_()
        log_fractions = shifted_logits.sub_(log_sums.gather(1, groups)).clamp_min_(_MIN_LOG_FRACTION)
        projected_logits[:, :vocab_size] += log_fractions - self._log_priors[:vocab_size].to(base_logits.device)

    def _get_continuations(self, base_token_ids: tuple[int, ...]) -> Tensor:
        """Return the inner ids and the next groups, `[2, continuations]`."""
        if base_token_ids not in self._continuation_tensors:
            entries = self._continuations[base_token_ids]
            self._continuation_tensors[base_token_ids] = torch.tensor(entries, device=self._device).T.contiguous()
        return self._continuation_tensors[base_token_ids]

    def _match_special_tokens(self, base: Checkpoint, inner: Checkpoint) -> dict[int, int]:
        """Return the inner id of each special base token that the inner model has too, except end tokens."""
        inner_bytes = self.inner_encoder.token_bytes
        base_bytes = self.base_encoder.token_bytes
        inner_id_by_name = {
            inner_bytes[token_id]: token_id
            for token_id in self.inner_encoder.special_token_ids - inner.eos_token_ids
            if token_id < len(inner_bytes)
        }
        return {
            token_id: inner_id_by_name[base_bytes[token_id]]
            for token_id in self.base_encoder.special_token_ids - base.eos_token_ids
            if token_id < len(base_bytes) and base_bytes[token_id] in inner_id_by_name
        }

    def _group_by_bytes(self) -> tuple[dict[bytes, int], dict[int, tuple[int, ...]]]:
        """Return the group of each regular token's bytes, and the base tokens of each inner-only token."""
        base_ids = self.base_encoder.id_by_bytes
        inner_ids = self.inner_encoder.id_by_bytes
        group_by_bytes = {token_bytes: base_ids[token_bytes] for token_bytes in base_ids.keys() & inner_ids.keys()}
        splits = {}
        for token_bytes in sorted(base_ids.keys() ^ inner_ids.keys(), key=len):  # a first token is always shorter
            encoder = self.inner_encoder if token_bytes in base_ids else self.base_encoder
            token_ids = encoder.encode(token_bytes)
            if token_ids and encoder.token_bytes[token_ids[0]] in group_by_bytes:
                group_by_bytes[token_bytes] = group_by_bytes[encoder.token_bytes[token_ids[0]]]
            if token_bytes in inner_ids:
                splits[inner_ids[token_bytes]] = token_ids
        return group_by_bytes, splits


class _Tokenization(NamedTuple):
    frozen_count: int
    tail: bytes  # the last word, whose tokens may still change
    tail_ids: tuple[int, ...]


class Retokenizer:
    """The inner tokens of every prefix of a sequence of base tokens. Only the last word is ever tokenized again."""

    def __init__(self, projection: VocabularyProjection, is_append_only: bool) -> None:
        """If `is_append_only` is true, each base token is tokenized alone, so earlier inner tokens never change."""
        self._projection = projection
        self._is_append_only = is_append_only
        self._frozen_ids: list[int] = []
        self._tokenizations = [_Tokenization(0, b"", ())]  # by number of base tokens

    def get_inner_ids(self, base_length: int) -> list[int]:
        """Return the inner tokens of the first `base_length` base tokens."""
        tokenization = self._tokenizations[base_length]
        return [*self._frozen_ids[: tokenization.frozen_count], *tokenization.tail_ids]

    def truncate(self, base_length: int) -> None:
        """Keep only the first `base_length` base tokens."""
        del self._tokenizations[base_length + 1 :]
        del self._frozen_ids[self._tokenizations[-1].frozen_count :]

    def append(self, base_token_id: int) -> None:
        """Add one base token. A special token that the inner model lacks adds nothing."""
        base_encoder = self._projection.base_encoder
        encoder = self._projection.inner_encoder
        previous = self._tokenizations[-1]
        tail = previous.tail
        if base_token_id in self._projection.inner_id_by_special_id:
            self._frozen_ids += [*previous.tail_ids, self._projection.inner_id_by_special_id[base_token_id]]
            tail = b""
        elif base_token_id < len(base_encoder.token_bytes) and base_token_id not in base_encoder.special_token_ids:
            tail += base_encoder.token_bytes[base_token_id]
        finished_words = _LAST_WORD.match(tail)
        frozen_length = len(tail) if self._is_append_only else finished_words.end() if finished_words else 0
        self._frozen_ids += encoder.encode(tail[:frozen_length])
        tail = tail[frozen_length:]
        tail_ids = encoder.encode(tail)
        if len(tail) > _MAX_TAIL_BYTES:
            self._frozen_ids += tail_ids[:-_KEPT_TAIL_TOKENS]
            tail_ids = tail_ids[-_KEPT_TAIL_TOKENS:]
            tail = b"".join(encoder.token_bytes[token_id] for token_id in tail_ids)
        self._tokenizations.append(_Tokenization(len(self._frozen_ids), tail, tail_ids))
