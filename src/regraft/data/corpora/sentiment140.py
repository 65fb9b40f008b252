"""Sentiment140 (Go, Bhayani and Huang 2009) as it is distributed: Latin-1, with no header, and sorted by label."""

import logging
import random
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from regraft.data.columns import LABEL, TEXT
from regraft.data.formats.compression import find_zip_archive, open_input
from regraft.data.reader import Record, read_records
from regraft.data.source import Source
from regraft.errors import RegraftError, wrap_read_errors

log = logging.getLogger(__name__)

_COLUMN_NAMES = ["target", "ids", "date", "flag", "user", "text"]
_LABELS = {"0": "negative", "4": "positive", "2": None}
_FIRST_ROW = re.compile(rb"[\s\"]*[024](\.0)?\W+[\d.]+\W+\w{3} \w{3} \d\d [\d:]{8} \w{3} \d{4}\W")
_ARCHIVE_MEMBERS = {"train": "training.1600000.processed.noemoticon.csv", "test": "testdata.manual.2009.06.14.csv"}


def detect_sentiment140(source: Source, split: str) -> Source | None:
    """Return the source to read if `source` is the corpus's zip, one of its files, or a copy with a header."""
    path = Path(source.location).expanduser()
    has_default_columns = source.columns.items() <= {"text": "text", "label": "target"}.items()
    if not has_default_columns or not (path.is_file() or find_zip_archive(path)):
        return None
    with wrap_read_errors(source.location):
        member = _ARCHIVE_MEMBERS.get(split)
        if member and path == find_zip_archive(path) and zipfile.Path(path, member).exists():
            path /= member
        with open_input(path) as (file, _):
            if _FIRST_ROW.match(file.read(200)):
                encoding = source.encoding if "encoding" in source.model_fields_set else "latin-1"
                return Source(location=str(path), header=False, encoding=encoding, columns={"text": "6", "label": "1"})
    first_record = next(read_records(source, [TEXT]))
    if [name.casefold() for name in first_record.fields] == _COLUMN_NAMES:
        return source.model_copy(update={"limit": None})
    return None


def read_sentiment140(source: Source, limit: int | None, keep_neutral: bool) -> Iterator[Record]:
    """Stream the tweets. The file is sorted by label, so `limit` selects a seeded sample and not the first rows."""
    sampled_indexes = None
    if limit:
        indexes = [index for index, tweet in enumerate(_iter_tweets(source)) if keep_neutral or tweet.values[1]]
        sampled_indexes = set(random.Random(0).sample(indexes, min(limit, len(indexes))))
    neutral_count = 0
    for index, tweet in enumerate(_iter_tweets(source)):
        if not (keep_neutral or tweet.values[1]):
            neutral_count += 1
        elif sampled_indexes is None or index in sampled_indexes:
            yield tweet
    if neutral_count:
        log.info("%s: skipping %d neutral tweets, as the published protocol does.", source.location, neutral_count)


def _iter_tweets(source: Source) -> Iterator[Record]:
    for (text, target), fields, location in read_records(source, [TEXT, LABEL]):
        code = target.strip().removesuffix(".0")
        if code not in _LABELS:
            raise RegraftError(f"{location}: Sentiment140's labels are 0, 2 and 4, not {code!r}. Use {LABEL.option}.")
        yield Record([text, _LABELS[code]], dict(zip(_COLUMN_NAMES, fields.values(), strict=False)), location)
