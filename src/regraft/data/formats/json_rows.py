"""JSON and JSON Lines."""

import base64
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import IO

from regraft.data.formats.lines import TextLines
from regraft.data.source import DEFAULT_TEXT_COLUMN, HeaderTest, Row, RowFactory
from regraft.errors import RegraftError


def read_json_lines(lines: Iterable[str], location: str) -> Iterator[Row]:
    """Yield one row for each line that is not blank."""
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        line_location = f"{location}, line {line_number}"
        if line_number == 1 and line.lstrip().startswith("["):
            raise RegraftError(f"{location} holds a JSON array, not one row on each line. End its name in .json.")
        try:
            item = json.loads(line)
        except json.JSONDecodeError as error:
            raise RegraftError(
                f"{line_location}: not JSON ({error.msg}). Each line must hold one whole row."
            ) from error
        yield create_row(item, line_location)


def read_json(lines: TextLines, location: str, is_header: HeaderTest) -> Iterator[Row]:
    """Read an array of rows, an object that wraps one such as `{"data": [...]}`, a single row, or JSON Lines."""
    try:
        content = json.loads(lines.read_all())
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" or not error.doc.strip():
            return read_json_lines(lines, location)
        raise RegraftError(f"{location}, line {error.lineno}: not JSON ({error.msg}).") from error
    if isinstance(content, dict) and not is_header(list(content)):
        arrays = [value for value in content.values() if isinstance(value, list)]
        if len(arrays) == 1:
            content = arrays[0]
    items = content if isinstance(content, list) else [content]
    return (create_row(item, f"{location}, item {number}") for number, item in enumerate(items, 1))


def create_row(item: object, location: str) -> Row:
    """Convert a dict or a string to a row."""
    if isinstance(item, dict):
        return Row(item, location)
    if isinstance(item, str):
        return Row({DEFAULT_TEXT_COLUMN: item}, location)
    raise RegraftError(f'{location}: a row is a text or an object such as {{"text": "..."}}, not {str(item)[:40]}.')


def to_json(value: object) -> str:
    """Serialize `value` as strict JSON that can be encoded as UTF-8.

    NaN and infinities become null, bytes become Base64, other unknown types become strings, and lone surrogates
    stay escaped.
    """
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=convert_to_string)
    except ValueError:
        text = json.dumps(_replace_non_finite(value), ensure_ascii=False, default=convert_to_string)
    return escape_surrogates(text)


def escape_surrogates(text: str) -> str:
    r"""Replace each lone surrogate, which JSON input can hold and UTF-8 can't, with its escape, such as `\ud83d`."""
    return text.encode(errors="backslashreplace").decode()


def convert_to_string(value: object) -> str:
    """Return the text that stands for `value` in a format that lacks its type."""
    if isinstance(value, list | tuple | dict):
        return to_json(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)


def write_json_lines(file: IO[bytes], rows: RowFactory) -> None:
    """Write one JSON object on each line."""
    for row in rows():
        file.write(f"{to_json(row)}\n".encode())


def write_json(file: IO[bytes], rows: RowFactory) -> None:
    """Write a JSON array with one object on each line."""
    file.write(b"[")
    for index, row in enumerate(rows()):
        separator = "," if index else ""
        file.write(f"{separator}\n{to_json(row)}".encode())
    file.write(b"\n]\n")


def _replace_non_finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, Mapping):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return value
