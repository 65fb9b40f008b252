"""What CSV and Excel share: finds the header among the first lines, and converts between cells and named fields."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from regraft.data.source import HeaderTest, Row, RowFactory, Source
from regraft.errors import RegraftError

log = logging.getLogger(__name__)

HEADER_SEARCH_LINES = 30
_SEPARATOR_DECLARATION = re.compile(r"sep=.?")  # Excel's optional first line
_MAX_TITLE_LINES = 3  # above a header that nothing but a blank line distinguishes from data


class Line(NamedTuple):
    """The cells of a CSV record or a sheet's row."""

    number: int
    cells: list[Any]


def get_nonempty_texts(cells: Iterable[object]) -> list[str]:
    """Return the stripped text of each cell that is not empty."""
    texts = (str(cell).strip() for cell in cells if cell is not None)
    return [text for text in texts if text]


def find_header(lines: Sequence[Line], is_header: HeaderTest) -> int | None:
    """Return the index of the header in `lines`, or None.

    Only title lines can precede the header. They have fewer cells than it has, or a blank line follows them. A title
    can itself be a column name, such as "Questions", so a header of several cells is preferred.
    """
    texts = [get_nonempty_texts(line.cells) for line in lines]
    if texts and _SEPARATOR_DECLARATION.fullmatch("".join(texts[0])):
        texts[0] = []
    for index in sorted(range(len(lines)), key=lambda index: len(texts[index]) == 1):
        if texts[index] and _can_be_header(texts, index) and is_header(texts[index]):
            return index
    return None


def _can_be_header(texts: Sequence[list[str]], index: int) -> bool:
    title_widths = [len(line) for line in texts[:index] if line]
    if not title_widths:
        return True
    follows_blank_line = not texts[index - 1]
    if len(texts[index]) > 1:
        return follows_blank_line or max(title_widths) < len(texts[index])
    is_followed_by_data = any(texts[index + 1 : index + 2])
    return follows_blank_line and is_followed_by_data and len(title_widths) <= _MAX_TITLE_LINES


def name_cells(lines: Iterator[Line], header_index: int, source: Source, unit: str) -> Iterator[Row]:
    """Yield a row for each line below the header. Blank lines and repeats of the header are skipped.

    Args:
        lines: All lines of the table.
        header_index: The index of the header in `lines`. It is 0 if `source.header` is false.
        source: The table's source.
        unit: "line" for delimited text, and "row" for a sheet.
    """
    title_lines = [line for line in islice(lines, header_index) if get_nonempty_texts(line.cells)]
    if title_lines:
        log.info("%s: skipping the title above the header, up to %s %d.", source.location, unit, title_lines[-1].number)
    is_delimited_text = unit == "line"
    names: list[str] = []
    header_texts = None
    for number, cells in lines:
        location = f"{source.location}, {unit} {number}"
        texts = get_nonempty_texts(cells)
        if not texts or (texts == header_texts and len(texts) > 1):
            continue
        if source.header and not names:
            names = _parse_column_names(cells, location)
            header_texts = texts
            continue
        if not source.header and not (names and is_delimited_text):  # a sheet's rows omit trailing empty cells
            names = [str(position) for position in range(1, len(cells) + 1)]
        if get_nonempty_texts(cells[len(names) :]):
            raise RegraftError(
                f"{location}: more cells than the {len(names)} columns. Name every column, and quote cells that "
                "hold the separator."
            )
        yield Row(dict(zip(names, chain(cells, repeat(None)), strict=False)), location, is_delimited_text)


def check_unique_names(names: Iterable[str], location: str, hint: str = "") -> None:
    """Raise a `RegraftError` if two columns have the same name."""
    for name, count in Counter(names).items():
        if count > 1:
            raise RegraftError(f"{location}: two columns are named {name!r}. Rename one{hint}.")


def collect_column_names(rows: RowFactory) -> list[str]:
    """Return the keys of all rows, in order of first appearance."""
    return list(dict.fromkeys(name for row in rows() for name in row))


def _parse_column_names(cells: Sequence[object], location: str) -> list[str]:
    names = ["" if cell is None else str(cell).strip() for cell in cells]
    while not names[-1]:
        names.pop()
    names = [name or f"column_{position}" for position, name in enumerate(names, 1)]
    check_unique_names(names, location, hint=", or pass `header=False`")
    return names
