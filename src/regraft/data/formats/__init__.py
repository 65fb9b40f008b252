"""Chooses the reader for a source: a file by its extension, a hub data set, or an in-memory table."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from regraft.data.formats.compression import find_zip_archive, make_seekable, open_input
from regraft.data.formats.delimited import is_tab_separated, read_delimited
from regraft.data.formats.excel import read_excel
from regraft.data.formats.in_memory import read_table
from regraft.data.formats.json_rows import read_json, read_json_lines
from regraft.data.formats.lines import TextLines
from regraft.data.formats.parquet import read_parquet
from regraft.data.source import DEFAULT_TEXT_COLUMN, HeaderTest, Row, Source
from regraft.errors import RegraftError, import_extra, wrap_read_errors

_INPUT_FORMATS = ("csv", "tsv", "json", "jsonl", "ndjson", "txt", "parquet", "xlsx", "xlsm")
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_FILE_NAME = re.compile(r".*\.[A-Za-z][A-Za-z0-9]{1,6}")


def read_rows(source: Source, is_header: HeaderTest, default_split: str) -> Iterator[Row]:
    """Yield the rows of `source`. All file formats except .json are streamed."""
    location = source.location
    split = source.split or default_split
    with wrap_read_errors(source.name):
        path = Path(location).expanduser()
        is_hub_name = _HUB_NAME.fullmatch(location) and not _FILE_NAME.fullmatch(location)
        if source.table is not None:
            yield from read_table(source.table, source.name, split)
        elif path.is_file() or find_zip_archive(path):
            try:
                with open_input(path) as (file, file_format):
                    yield from _read_file(file, file_format, source, is_header)
            except UnicodeError as error:
                raise RegraftError(
                    f"{location} is not {source.encoding} text. Save it as UTF-8, or name its encoding, as in "
                    '`encoding="cp1252"` or `encoding="utf-16"`.'
                ) from error
        elif (location and path.is_dir()) or is_hub_name:
            yield from read_table(_load_dataset(source, split), location, split)
        else:
            raise RegraftError(f"There is no file {location}. Give a file, or a hub data set such as openai/gsm8k.")


def _read_file(file: IO[bytes], file_format: str, source: Source, is_header: HeaderTest) -> Iterator[Row]:
    location = source.location
    if file_format not in _INPUT_FORMATS:
        raise RegraftError(f"{location} is of no known format. Save it as one of: {', '.join(_INPUT_FORMATS)}.")
    if file_format == "parquet":
        return read_parquet(make_seekable(file), location)
    if file_format in ("xlsx", "xlsm"):
        return read_excel(make_seekable(file), source, is_header)
    lines = TextLines(io.TextIOWrapper(file, encoding=source.encoding, newline=""), location)
    if file_format == "json":
        return read_json(lines, location, is_header)
    if file_format in ("jsonl", "ndjson"):
        return read_json_lines(lines, location)
    if file_format == "csv":
        return read_delimited(lines, ",;\t|", source, is_header)
    if file_format == "tsv":
        return read_delimited(lines, "\t,;|", source, is_header)
    if is_tab_separated(lines, source, is_header):
        return read_delimited(lines, "\t", source, is_header)
    return (
        Row({DEFAULT_TEXT_COLUMN: line.strip()}, f"{location}, line {line_number}")
        for line_number, line in enumerate(lines, 1)
        if line.strip()
    )


def _load_dataset(source: Source, split: str) -> object:
    datasets = import_extra("datasets", "datasets")
    try:
        return datasets.load_dataset(os.path.expanduser(source.location), source.config, split=split)
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise RegraftError(f"Can't load the data set {source.location} (see `config` and `split`): {reason}") from error
