"""CSV and TSV: finds the separator and the quoting, and escapes cells that a spreadsheet would evaluate."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

from regraft.data.formats.header import (
    HEADER_SEARCH_LINES,
    Line,
    collect_column_names,
    find_header,
    get_nonempty_texts,
    name_cells,
)
from regraft.data.formats.json_rows import convert_to_string
from regraft.data.formats.lines import TextLines
from regraft.data.source import MAX_LINE_LENGTH, HeaderTest, Row, RowFactory, Source
from regraft.errors import RegraftError

log = logging.getLogger(__name__)

_NO_SEPARATOR = "\ud800"  # a lone surrogate, which decoded text does not contain

_SIGNED_NUMBER = re.compile(r"[+-](\d[\d,.]*+|\.\d++)([eE][+-]?\d+)?%?\s*")
_FUNCTION_CALL_OR_SHEET_REFERENCE = re.compile(r"\w\(|['\]]!\$?[A-Za-z]")
_STRING_LITERAL = re.compile(r'"[^"]*"')
_ADJACENT_WORDS = re.compile(r"\w[.,:;!?]?\s+\w")


@dataclass(frozen=True)
class _Dialect:
    separator: str
    skip_initial_space: bool = False
    uses_quotes: bool = True


@dataclass(frozen=True)
class _Layout:
    """The result of parsing the first lines of a file with one dialect."""

    dialect: _Dialect
    header_index: int | None
    lines: list[Line]  # those that are not blank, from the header on

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each separator in the first line."""
        cells = self.lines[0].cells
        return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])

    def count_columns(self, has_header: bool) -> int:
        return min(len(line.cells) for line in (self.lines[:1] if has_header else self.lines))


def read_delimited(lines: TextLines, separators: str, source: Source, is_header: HeaderTest) -> Iterator[Row]:
    """Read delimited text. The separator is the one of `separators` under which the required columns appear."""
    layout = _choose_layout(list(islice(lines, HEADER_SEARCH_LINES)), separators, source, is_header)
    if layout is None:
        layout = _Layout(_Dialect(separators[0]), None, [Line(1, [""])])
    dialect = layout.dialect
    column_count = layout.count_columns(source.header)
    if dialect.separator == "\t":
        dialect = replace(dialect, uses_quotes=_uses_quotes(lines, layout, source.location))
    if column_count == 1:  # the commas of a single column are part of its text
        dialect = _Dialect(_NO_SEPARATOR, uses_quotes=dialect.uses_quotes)
    parsed_lines = _parse_lines(lines, dialect, source.location)
    if not dialect.uses_quotes:
        parsed_lines = _check_quotes_are_literal(parsed_lines, column_count, layout.lines[0].number, source.location)
    unescaped_lines = (Line(number, list(map(_unescape_formula, cells))) for number, cells in parsed_lines)
    return name_cells(unescaped_lines, layout.header_index or 0, source, "line")


def is_tab_separated(lines: TextLines, source: Source, is_header: HeaderTest) -> bool:
    """Return whether a .txt file is a table, as Excel exports one, and not one text on each line."""
    first_lines = list(islice(lines, HEADER_SEARCH_LINES))
    layout = _choose_layout(first_lines, "\t", source, is_header)
    if layout is None:
        return False
    if layout.header_index is not None:
        return len(layout.lines[0].cells) > 1 or (bool(source.columns) and layout.header_index == 0)
    widths = {len(line.cells) for line in layout.lines}
    has_two_values = len(get_nonempty_texts(layout.lines[0].cells)) > 1
    return len(widths) == 1 and has_two_values and (len(layout.lines) > 1 or not source.header)


def _choose_layout(first_lines: list[str], separators: str, source: Source, is_header: HeaderTest) -> _Layout | None:
    dialects = [_Dialect(separator, skip_space) for separator in separators for skip_space in (False, True)]
    layouts = [_try_dialect(first_lines, dialect, source, is_header) for dialect in dialects]
    if "\t" in separators and (separators[0] == "\t" or not any(layout.lines for layout in layouts)):
        layouts.append(_try_dialect(first_lines, _Dialect("\t", uses_quotes=False), source, is_header))
    layouts = [layout for layout in layouts if layout.lines]
    single_column = _try_dialect(first_lines, _Dialect(_NO_SEPARATOR), source, is_header)
    starts_with_header = single_column.header_index is not None
    has_padded_header = {layout.dialect.separator for layout in layouts if layout.is_padded}

    def rank_layout(layout: _Layout) -> tuple[bool, int, bool]:
        column_count = layout.count_columns(source.header)
        return layout.header_index is not None, column_count, not layout.is_padded

    def is_plausible(layout: _Layout) -> bool:
        """Reject a data row of a one-column file, such as "Nice, comment", that looks like a header below a title."""
        if not layout.header_index or len(layout.lines[0].cells) == 1:
            return True
        widths = [len(line.cells) for line in layout.lines[1:]]
        if starts_with_header and single_column.lines[0].number < layout.lines[0].number:
            return set(widths) == {len(layout.lines[0].cells)} and layout.dialect.separator not in has_padded_header
        return widths.count(1) * 2 < len(widths) or not widths

    plausible_layouts = list(filter(is_plausible, layouts))
    if len(plausible_layouts) < len(layouts) and single_column.lines:
        plausible_layouts.append(single_column)
    return max(plausible_layouts, key=rank_layout, default=None)


def _try_dialect(first_lines: list[str], dialect: _Dialect, source: Source, is_header: HeaderTest) -> _Layout:
    lines: list[Line] = []
    with suppress(RegraftError):  # `first_lines` can end inside a quoted cell
        lines.extend(_parse_lines(first_lines, dialect, source.location))
    header_index = find_header(lines, is_header) if source.header else None
    return _Layout(dialect, header_index, [line for line in lines[header_index:] if get_nonempty_texts(line.cells)])


def _parse_lines(text_lines: Iterable[str], dialect: _Dialect, location: str) -> Iterator[Line]:
    reader = csv.reader(
        text_lines,
        delimiter=dialect.separator,
        skipinitialspace=dialect.skip_initial_space,
        quoting=csv.QUOTE_MINIMAL if dialect.uses_quotes else csv.QUOTE_NONE,
        strict=True,
    )
    while True:
        line_number = reader.line_num + 1
        previous_limit = csv.field_size_limit(MAX_LINE_LENGTH)  # process-wide, so it is restored after each record
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise RegraftError(
                f'{location}, line {line_number}: {error}. A cell that opens with " must close with one, and double '
                "any inside."
            ) from error
        finally:
            csv.field_size_limit(previous_limit)
        if cells is None:
            return
        yield Line(line_number, cells)


def _uses_quotes(lines: TextLines, layout: _Layout, location: str) -> bool:
    """Return whether a tab-separated file quotes cells, as Excel and pandas do, or has literal quotes, as GLUE does.

    Quotes are literal if quoted parsing fails, or would merge lines that each are a complete row, or into a short row.
    """
    first_line_number, first_cells = layout.lines[0]
    record_lines: list[str] = []

    def iter_recorded_lines() -> Iterator[str]:
        for line in islice(lines, first_line_number - 1, None):
            record_lines.append(line)
            yield line

    line_number = first_line_number
    with suppress(RegraftError):
        for _, cells in _parse_lines(iter_recorded_lines(), replace(layout.dialect, uses_quotes=True), location):
            if line_number == first_line_number and layout.header_index is not None and record_lines[0][0] == '"':
                return True
            widths = [line.count("\t") + 1 for line in record_lines if line.strip()]
            if len(widths) > 1 and (set(widths) == {len(first_cells)} or len(cells) < len(first_cells)):
                break
            line_number += len(record_lines)
            record_lines.clear()
        else:
            return True
    log.info('%s, line %d: a " does not enclose a cell, so all quotes are read as text.', location, line_number)
    return False


def _check_quotes_are_literal(
    lines: Iterator[Line], column_count: int, first_line_number: int, location: str
) -> Iterator[Line]:
    """Reject a short line with an unbalanced quote: it is a fragment of a quoted cell, and not a row."""
    for line in lines:
        is_short = line.number > first_line_number and len(line.cells) < column_count
        if is_short and any(cell.count('"') % 2 for cell in line.cells):
            raise RegraftError(
                f"{location}, line {line.number}: {len(line.cells)} of {column_count} cells. The file mixes quoted "
                'cells with literal quotes. Enclose each cell that holds a " in quotes, and double any inside.'
            )
        yield line


def write_delimited(file: IO[bytes], rows: RowFactory, separator: str) -> None:
    """Write a header and the rows. A cell that a spreadsheet would evaluate gets a leading apostrophe."""
    names = collect_column_names(rows)
    # A quoted header tells `_uses_quotes` that a cell with tabs and line ends is not a run of rows.
    needs_quoted_header = separator == "\t" and any(_resembles_rows(row.values(), len(names)) for row in rows())
    with io.TextIOWrapper(file, encoding="utf-8", errors="backslashreplace", newline="") as stream:
        header_writer = csv.writer(
            stream, delimiter=separator, quoting=csv.QUOTE_ALL if needs_quoted_header else csv.QUOTE_MINIMAL
        )
        header_writer.writerow(map(_format_cell, names))
        writer = csv.writer(stream, delimiter=separator)
        for row in rows():
            writer.writerow([_format_cell(row.get(name)) for name in names])


def _resembles_rows(values: Iterable[object], column_count: int) -> bool:
    text = "".join(value for value in values if isinstance(value, str))
    return ("\n" in text or "\r" in text) and ("\t" in text or column_count == 1)


def _format_cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    text = convert_to_string(value)
    return f"'{text}" if _is_formula(text) else text


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell) else cell


def _is_formula(cell: str) -> bool:
    """Return whether a spreadsheet would evaluate `cell`. Leading apostrophes are ignored, so escaping is reversible.

    Numbers such as "-5", and prose such as "@user hello" or "- a list item", are not formulas.
    """
    text = cell.lstrip("'").lstrip()
    if text.startswith("="):
        return True
    if not text.startswith(("+", "-", "@")) or _SIGNED_NUMBER.fullmatch(text):
        return False
    is_dde_link = "!" in text.partition("|")[2]
    if is_dde_link or _FUNCTION_CALL_OR_SHEET_REFERENCE.search(text):
        return True
    return any(map(str.isalnum, text)) and not _ADJACENT_WORDS.search(_STRING_LITERAL.sub('""', text))
