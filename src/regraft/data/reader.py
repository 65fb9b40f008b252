"""Reads the user's table as records: each row, with the values of the requested roles extracted."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from regraft.data.columns import ColumnIndex, ColumnSelection, Role
from regraft.data.formats import read_rows
from regraft.data.source import DataInput, Row, Source, as_source
from regraft.errors import RegraftError, add_error_location

_MAX_LISTED_COLUMNS = 12


class Record(NamedTuple):
    """One row of the user's table."""

    values: list[Any]  # one for each role; None where an optional role is empty
    fields: dict[str, Any]  # the whole row, unchanged
    location: str  # such as "data.csv, line 7"


def read_records(
    data: DataInput, roles: Sequence[Role], default_split: str = "train", *, skip_empty_rows: bool = True
) -> Iterator[Record]:
    """Stream the rows of `data`. A row that lacks a required role raises a `RegraftError` that names its location.

    Args:
        data: A file, a hub data set or an in-memory table.
        roles: The values to extract from each row.
        default_split: The split to read from a data set, unless `data` names one.
        skip_empty_rows: Whether rows in which every cell is empty are skipped.
    """
    source = as_source(data)
    select_columns = lru_cache(maxsize=64)(partial(_select_columns, source, roles))  # JSON rows differ in their keys
    rows = read_rows(source, partial(_is_header, source, roles), default_split)
    if skip_empty_rows:
        rows = (row for row in rows if not all(map(_is_empty, row.fields.values())))
    row_count = 0
    for row in islice(rows, source.limit):
        with add_error_location(row.location):
            values = _extract_values(row, roles, select_columns(tuple(row.fields)))
        row_count += 1
        yield Record(values, row.fields, row.location)
    if not row_count:
        raise RegraftError(f"{source.name} has no rows.")


def _is_empty(value: object) -> bool:
    return value is None or value == ""


def _is_header(source: Source, roles: Sequence[Role], names: Sequence[str]) -> bool:
    index = ColumnIndex(names)
    try:
        return all(role.select_columns(index, source.columns).paths for role in roles if role.required)
    except RegraftError:  # an ambiguous header, which `_select_columns` reports
        return True


def _select_columns(source: Source, roles: Sequence[Role], names: tuple[str, ...]) -> list[ColumnSelection]:
    index = ColumnIndex(names)
    choices = source.columns
    if names == ("1",):  # the only column of a table with no header
        choices = {roles[0].name: "1"} | choices
    selections = []
    for role in roles:
        selection = role.select_columns(index, choices)
        choice = choices.get(role.name)
        if not selection.paths and (role.required or choice):
            missing = f"column {choice!r}" if choice else f"{role.name} column"
            listed_names = ", ".join(repr(name[:30]) for name in names[:_MAX_LISTED_COLUMNS])
            hint = ", and `header=False` if there is no header" if source.header and source.table is None else ""
            raise RegraftError(f"no {missing} among {listed_names}. Use {role.option}{hint}.")
        selections.append(selection)
    return selections


def _extract_values(row: Row, roles: Sequence[Role], selections: Sequence[ColumnSelection]) -> list[object]:
    values = []
    for role, selection in zip(roles, selections, strict=True):
        fields = _normalize_line_ends(row.fields, selection) if row.is_delimited_text else row.fields
        value = role.extract_value(fields, selection)
        if value is None and role.required:
            raise RegraftError(f"the {role.name} is empty. Fill it in, or remove the row.")
        values.append(value)
    return values


def _normalize_line_ends(cells: Mapping[str, str | None], selection: ColumnSelection) -> dict[str, str]:
    """Return the selected cells with LF line ends, so that a model's input is the same for a file saved on Windows."""
    names = [path[0] for path in (*selection.paths, *selection.pair_paths)]
    return {name: (cells[name] or "").replace("\r\n", "\n").replace("\r", "\n") for name in names}
