"""The bytes that each token adds to a text. A token may hold only a part of a UTF-8 character."""

import json
import re
from weakref import WeakKeyDictionary

from transformers.convert_slow_tokenizer import bytes_to_unicode

from regraft.models.checkpoint import Tokenizer

_BYTE_BY_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class _TokenTable:
    """One tokenizer's token bytes, computed on first use. It holds no reference to the tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added_tokens = tokenizer.added_tokens_decoder
        self.special_token_ids = frozenset(
            [*tokenizer.all_special_ids, *(token_id for token_id, token in added_tokens.items() if token.special)]
        )
        self.bytes_by_token_id: dict[int, bytes] = {}
        self._added_token_ids = frozenset(added_tokens)
        self._is_byte_level = "ByteLevel" in _get_decoder_types(tokenizer)
        letter_id = tokenizer.convert_tokens_to_ids("a")
        is_known = letter_id is not None and letter_id not in self.special_token_ids
        self._anchor_ids: list[int] = [letter_id] if is_known else tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._prefix_length = len(_decode(tokenizer, self._anchor_ids))
        self._suffix_length = len(_decode(tokenizer, self._anchor_ids * 2)) - self._prefix_length

    def compute_bytes(self, tokenizer: Tokenizer, token_id: int) -> bytes:
        token = tokenizer.convert_ids_to_tokens(token_id)
        if token is None:  # a padding row of the embeddings
            return b""
        is_added = token_id in self._added_token_ids
        if token_id in self.special_token_ids or (is_added and self._is_byte_level):
            return str(token).encode()
        if self._is_byte_level and all(character in _BYTE_BY_CHARACTER for character in token):
            return bytes(_BYTE_BY_CHARACTER[character] for character in token)
        byte_fallback = _BYTE_FALLBACK_TOKEN.fullmatch(token)
        if byte_fallback:
            return bytes.fromhex(byte_fallback[1])
        # Decoders strip spaces at both ends of a text, so the token is decoded between two others.
        anchor_ids = self._anchor_ids
        text = _decode(tokenizer, [*anchor_ids, token_id, *anchor_ids])
        return text[self._prefix_length : len(text) - self._suffix_length].encode()


_tables: WeakKeyDictionary[Tokenizer, _TokenTable] = WeakKeyDictionary()


def get_token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    """Return the bytes of a token in the middle of a text, with its leading space. A special token gives its name."""
    table = _get_table(tokenizer)
    token_bytes = table.bytes_by_token_id.get(token_id)
    if token_bytes is None:
        token_bytes = table.compute_bytes(tokenizer, token_id)
        table.bytes_by_token_id[token_id] = token_bytes
    return token_bytes


def get_special_token_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """Return the ids that decoding with `skip_special_tokens=True` omits."""
    return _get_table(tokenizer).special_token_ids


def _get_table(tokenizer: Tokenizer) -> _TokenTable:
    table = _tables.get(tokenizer)
    if table is None:
        table = _TokenTable(tokenizer)
        _tables[tokenizer] = table
    return table


def _get_decoder_types(tokenizer: Tokenizer) -> set[str]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        return {"ByteLevel"} if hasattr(tokenizer, "byte_decoder") else set()
    decoder = tokenizer.backend_tokenizer.decoder
    if decoder is None:
        return set()
    state = json.loads(decoder.__getstate__())
    return {step["type"] for step in state.get("decoders", [state])}


def _decode(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    return str(tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))
