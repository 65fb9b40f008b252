"""Writes rows in the format that the output's extension states."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import IO

from regraft.data.formats.compression import get_file_format, open_binary
from regraft.data.formats.delimited import write_delimited
from regraft.data.formats.excel import check_cell_lengths, check_sheet_size, write_excel
from regraft.data.formats.json_rows import to_json, write_json, write_json_lines
from regraft.data.formats.parquet import write_parquet
from regraft.data.source import RowFactory
from regraft.errors import RegraftError
from regraft.storage.atomic import atomic_write
from regraft.storage.outputs import OutputFile

__all__ = ["RowFactory", "TableOutput", "make_unique_column_names", "to_json", "write_table"]

_WRITERS: dict[str, Callable[[IO[bytes], RowFactory], None]] = {
    "jsonl": write_json_lines,
    "json": write_json,
    "csv": partial(write_delimited, separator=","),
    "tsv": partial(write_delimited, separator="\t"),
    "parquet": write_parquet,
    "xlsx": write_excel,
}


class TableOutput(OutputFile):
    """An output file that holds a table. The constructor also checks that the extension names a known format."""

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool, inputs: Iterable[object]) -> None:
        self._format = get_file_format(Path(path))
        if self._format not in _WRITERS:
            raise RegraftError(f"Can't tell which format to give {path}. End its name in .{', .'.join(_WRITERS)}.")
        super().__init__(path, overwrite=overwrite, inputs=inputs)

    def check_limits(self, row_count: int, column_count: int, values: Iterable[object] = ()) -> None:
        """Raise a `RegraftError` if the format can't hold a table of this size, or one of `values` in a cell."""
        if self._format == "xlsx":
            check_sheet_size(row_count, column_count)
            check_cell_lengths(values)

    def write_rows(self, rows: RowFactory) -> None:
        """Publish the rows."""
        self.publish(partial(_write_rows, rows=rows))


def write_table(path: Path, rows: RowFactory) -> None:
    """Write `rows` to `path` atomically. For a path that the user named, use `TableOutput`."""
    with atomic_write(path) as temporary_path:
        _write_rows(temporary_path, rows)


def _write_rows(path: Path, rows: RowFactory) -> None:
    with open_binary(path, "wb") as file:
        _WRITERS[get_file_format(path)](file, rows)


def make_unique_column_names(names: Iterable[str], existing_names: Iterable[str]) -> list[str]:
    """Return `names`, with a suffix such as "_2" on each that equals an existing or earlier name in any letter case."""
    used_names = {name.casefold() for name in existing_names}
    unique_names = []
    for name in names:
        unique_name = name
        suffix = 1
        while unique_name.casefold() in used_names:
            suffix += 1
            unique_name = f"{name}_{suffix}"
        used_names.add(unique_name.casefold())
        unique_names.append(unique_name)
    return unique_names
