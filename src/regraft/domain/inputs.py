"""Converts the forms in which callers pass texts to strings. A sentence pair becomes a `TextPair`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice

import numpy as np

from regraft.data.columns import TextPair
from regraft.data.formats.in_memory import has_named_columns
from regraft.data.reader import Record
from regraft.data.source import DataInput, Source
from regraft.data.texts import load_texts, read_texts
from regraft.domain.classifier.tokenization import check_text
from regraft.errors import RegraftError, add_error_location

type TextsInput = DataInput | Iterable[str | tuple[str, str]]


def iter_texts(data: TextsInput, default_split: str = "train") -> Iterator[str]:
    """Yield the validated texts of `data`. A str is the name of a file or a hub data set, not a text.

    An in-memory table or an iterable gives exactly one text for each of its rows.
    """
    if isinstance(data, str | os.PathLike) or (isinstance(data, Source) and data.table is None):
        for record in iter_checked_records(read_texts(data, default_split)):
            yield record.values[0]
        return
    for text in _iter_in_memory_texts(data, default_split):
        check_text(text)
        yield text


def iter_checked_records(records: Iterable[Record]) -> Iterator[Record]:
    """Yield each record after validating its text. An error names the record's location."""
    for record in records:
        with add_error_location(record.location):
            check_text(record.values[0])
        yield record


def is_single_row(data: object) -> bool:
    """Return whether `data` is one row, such as `{"text": ..., "text_pair": ...}`, and not a table."""
    return isinstance(data, Mapping) and any(isinstance(value, str) for value in data.values())


def get_text_key(text: str) -> str | list[str]:
    """Return a JSON value for cache keys that distinguishes a sentence pair from its concatenation."""
    return [text.first, text.second] if isinstance(text, TextPair) else text


def _iter_in_memory_texts(data: TextsInput, default_split: str) -> Iterable[str]:
    if isinstance(data, Source) or has_named_columns(data):
        is_empty = isinstance(data, Sized) and not len(data)
        return [] if is_empty else load_texts(data, default_split)  # type: ignore[arg-type]
    if isinstance(data, Mapping):
        return _iter_in_memory_texts([data] if is_single_row(data) else _transpose_columns(data), default_split)
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise RegraftError(f"`texts` must be a str, an iterable of texts or a table, not {type(data).__name__}.")
    items = iter(data)
    first_items = list(islice(items, 1))
    if first_items and isinstance(first_items[0], Mapping):
        return load_texts([*first_items, *items], default_split)  # type: ignore[arg-type]
    return map(_convert_to_text, chain(first_items, items))


def _transpose_columns(columns: Mapping[str, Iterable[object]]) -> list[dict[str, object]]:
    """Return the rows of a dict of lists, such as a batch in `Dataset.map`."""
    try:
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    except (TypeError, ValueError) as error:
        raise RegraftError("A dict of texts must be one row with a text, or have lists of equal length.") from error


def _convert_to_text(item: object) -> str:
    if isinstance(item, str):
        return item
    if isinstance(item, Sequence | np.ndarray) and all(isinstance(part, str) for part in item):
        if len(item) == 1:  # a row of a one-column array
            return str(item[0])
        if len(item) == 2:
            return TextPair(item[0], item[1]) if item[1].strip() else str(item[0])
    raise RegraftError(f"A text must be a str or a pair of str, not {type(item).__name__}.")
