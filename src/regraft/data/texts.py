"""Reads a classifier's texts and labels from any table, or from one of the published corpora."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from regraft.data.columns import LABEL, TEXT
from regraft.data.corpora.blitzer import find_review_files, read_blitzer
from regraft.data.corpora.sentiment140 import detect_sentiment140, read_sentiment140
from regraft.data.formats.in_memory import has_named_columns
from regraft.data.reader import Record, read_records
from regraft.data.source import DataInput, Source, as_source


def read_texts(data: DataInput, default_split: str, labeled: bool = False) -> Iterator[Record]:
    """Stream records whose values are `[text]`, or `[text, label]` if `labeled`. A text may be a `TextPair`."""
    source = as_source(data)
    split = source.split or default_split
    if source.location:
        path = Path(source.location).expanduser()
        if find_review_files(path):
            if path.is_file() and not source.split:
                split = "all"
            return iter(read_blitzer(path, split)[: source.limit])
        tweet_source = detect_sentiment140(source, split)
        if tweet_source:
            return read_sentiment140(tweet_source, source.limit, keep_neutral=not labeled)
    return read_records(source, [TEXT, LABEL] if labeled else [TEXT], default_split)


def load_texts(data: DataInput, default_split: str = "test") -> list[str]:
    """Return the texts of `data`. A string is the name of a file or a hub data set, not a text.

    An in-memory table gives exactly one text for each row, so that results line up with its rows. A sequence of
    strings is returned unchanged, including empty strings.
    """
    is_sequence = not isinstance(data, Source | str | Mapping) and not has_named_columns(data)
    if is_sequence and isinstance(data, Iterable):
        items: list[Any] = list(data)
        if all(isinstance(item, str) for item in items):
            return items
        data = items
    source = as_source(data)
    if source.table is None:
        records = read_texts(source, default_split)
    else:
        records = read_records(source, [TEXT], default_split, skip_empty_rows=False)
    return [record.values[0] for record in records]
