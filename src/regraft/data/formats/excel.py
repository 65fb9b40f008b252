"""Excel workbooks."""

import copy
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import datetime, time, timedelta
from itertools import chain, islice
from typing import IO, Any

lazy from openpyxl import Workbook, load_workbook
lazy from openpyxl.cell import WriteOnlyCell

from regraft.data.formats.header import (
    HEADER_SEARCH_LINES,
    Line,
    collect_column_names,
    find_header,
    get_nonempty_texts,
    name_cells,
)
from regraft.data.formats.json_rows import convert_to_string
from regraft.data.source import HeaderTest, Row, RowFactory, Source
from regraft.errors import RegraftError, add_error_location

MAX_ROWS = 1_048_576  # including the header
MAX_COLUMNS = 16_384
MAX_CELL_LENGTH = 32_767  # in UTF-16 code units
_MAX_EXACT_INTEGER = 10**15 - 1  # Excel keeps 15 significant digits
_COPY_BUFFER_SIZE = 1 << 20

# Excel writes a character that XML forbids as _xHHHH_, and the underscore of such a literal sequence as _x005F_.
_CHARACTER_TO_ESCAPE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ESCAPE_SEQUENCE = re.compile(r"_x(00[01][0-9A-F]|005F|D[89A-F][0-9A-F]{2}|FFF[EF])_")


def read_excel(file: IO[bytes], source: Source, is_header: HeaderTest) -> Iterator[Row]:
    """Read the sheet that `source` names, or else the only sheet that has the required columns."""
    with closing(load_workbook(file, read_only=True, data_only=True)) as workbook:
        sheet = _choose_sheet(workbook.worksheets, source, is_header)
        header_index = find_header(_read_first_lines(sheet), is_header) if source.header else None
        yield from name_cells(_iter_lines(sheet), header_index or 0, source, "row")


def _choose_sheet(sheets: list[Any], source: Source, is_header: HeaderTest) -> Any:
    if source.sheet:
        candidates = [sheet for sheet in sheets if sheet.title.casefold() == source.sheet.casefold()]
    else:
        first_lines = {sheet: _read_first_lines(sheet) for sheet in sheets}
        nonempty = [sheet for sheet in sheets if any(get_nonempty_texts(line.cells) for line in first_lines[sheet])]
        with_header = [sheet for sheet in nonempty if find_header(first_lines[sheet], is_header) is not None]
        candidates = with_header or nonempty or sheets[:1]
    if len(candidates) != 1:
        titles = ", ".join(sheet.title for sheet in sheets)
        raise RegraftError(f"{source.location} has the sheets {titles}. Choose one with `sheet`.")
    return candidates[0]


def _read_first_lines(sheet: Any) -> list[Line]:
    return list(islice(_iter_lines(sheet), HEADER_SEARCH_LINES))


def _iter_lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # some programs record too few rows
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield Line(number, [_unescape_text(value) if isinstance(value, str) else value for value in values])


def _unescape_text(text: str) -> str:
    return _ESCAPE_SEQUENCE.sub(lambda match: chr(int(match[1], 16)), text)


def check_sheet_size(row_count: int, column_count: int) -> None:
    """Raise a `RegraftError` if a header and `row_count` rows don't fit in a sheet."""
    if row_count >= MAX_ROWS:
        raise RegraftError(f"Excel holds at most {MAX_ROWS - 1:,} rows below the header. Write .csv or .jsonl.")
    if column_count > MAX_COLUMNS:
        raise RegraftError(f"Excel holds {MAX_COLUMNS:,} columns, not {column_count:,}. Write .csv or .jsonl.")


def check_cell_lengths(values: Iterable[object]) -> None:
    """Raise a `RegraftError` if a value is too long for a cell."""
    for value in values:
        length = len(convert_to_string(value).encode("utf-16-le", "surrogatepass")) // 2
        if length > MAX_CELL_LENGTH:
            raise RegraftError(
                f"Excel holds {MAX_CELL_LENGTH:,} characters in a cell, not {length:,}. Write .csv or .jsonl."
            )


def write_excel(file: IO[bytes], rows: RowFactory) -> None:
    """Write one sheet. Text is never a formula, and a value that Excel would round is written as text."""
    names = collect_column_names(rows)
    for row_count, row in enumerate(rows(), 1):  # openpyxl can't abandon a sheet that it has begun to write
        with add_error_location(f"Output row {row_count}"):
            check_sheet_size(row_count, len(names))
            check_cell_lengths(row.values())
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for values in chain([names], (map(row.get, names) for row in rows())):
        sheet.append([_create_cell(sheet, value) for value in values])
    with tempfile.TemporaryFile() as workbook_file:
        workbook.save(workbook_file)
        _copy_escaping_carriage_returns(workbook_file, file)


def _create_cell(sheet: object, value: object) -> object:
    if value is None or _is_stored_exactly(value):
        return value
    if isinstance(value, float) and math.isnan(value):
        return None
    cell = WriteOnlyCell(sheet)
    if isinstance(value, float) and math.isfinite(value):
        cell.value = repr(value)  # openpyxl would round a float to 16 digits
        cell.data_type = "n"
    else:
        text = _CHARACTER_TO_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", convert_to_string(value))
        cell._value = text  # the `value` setter would truncate the escaped text to 32,767 characters
        cell.data_type = "s"
    return cell


def _is_stored_exactly(value: object) -> bool:
    if isinstance(value, int):
        return abs(value) <= _MAX_EXACT_INTEGER
    if isinstance(value, datetime) and value.year < 1900:
        return False
    if isinstance(value, datetime | time):
        return value.tzinfo is None and value.microsecond % 1000 == 0
    return isinstance(value, timedelta)


def _copy_escaping_carriage_returns(workbook_file: IO[bytes], destination: IO[bytes]) -> None:
    """openpyxl leaves a carriage return unescaped, and XML parsers turn an unescaped one into a line feed."""
    with zipfile.ZipFile(workbook_file) as original, tempfile.TemporaryFile() as escaped_file:
        with zipfile.ZipFile(escaped_file, "w", zipfile.ZIP_DEFLATED) as escaped:
            for info in original.infolist():
                is_sheet = info.filename.startswith("xl/worksheets/")
                with original.open(info) as reader, escaped.open(copy.copy(info), "w") as writer:
                    while chunk := reader.read(_COPY_BUFFER_SIZE):
                        writer.write(chunk.replace(b"\r", b"&#13;") if is_sheet else chunk)
        escaped_file.seek(0)
        shutil.copyfileobj(escaped_file, destination)  # `destination` may be compressed, and then can't seek
