"""The resumable pipeline of commands that add columns to a table: scan, compute into a cache, write."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from regraft.data.reader import Record
from regraft.data.writer import TableOutput, make_unique_column_names
from regraft.distributed.env import get_world_size, is_main_process
from regraft.errors import RegraftError, add_error_location
from regraft.storage.result_cache import ResultCache, open_result_cache
from regraft.storage.resumable import commit_on_all_ranks

log = logging.getLogger(__name__)

# Returns a new iterator over each input record and its new fields, or None if the cache has no result for it.
type ResultFactory = Callable[[], Iterable[tuple[Record, Mapping[str, object] | None]]]


class FileJob:
    """One run over a table. Create it with `open_file_job`, then call `scan`, `add_columns` and `finish` in order.

    Attributes:
        cache: Holds finished results until the output is written, so that the same command resumes.
        row_count: The number of records that `scan` has seen.
    """

    def __init__(self, output: TableOutput | None, cache: ResultCache) -> None:
        self.cache = cache
        self.row_count = 0
        self._output = output
        self._input_columns: set[str] = set()
        self._output_names: dict[str, str] = {}

    def add_inputs(self, inputs: Iterable[object]) -> None:
        """Protect further inputs from being replaced by the output."""
        if self._output:
            self._output.add_inputs(inputs)

    def scan(self, records: Iterable[Record]) -> Iterator[Record]:
        """Count the records and check them against the output format's limits. Yield each for the caller's checks."""
        for record in records:
            self.row_count += 1
            self._input_columns.update(record.fields)
            if self._output:
                with add_error_location(record.location):
                    self._output.check_limits(self.row_count, len(self._input_columns), record.fields.values())
            yield record

    def add_columns(self, names: Sequence[str]) -> None:
        """Declare the new columns. One whose name the input already has gets a suffix, as in "completion_2"."""
        self._output_names = dict(zip(names, make_unique_column_names(names, self._input_columns), strict=True))
        renamed = [(name, unique_name) for name, unique_name in self._output_names.items() if name != unique_name]
        if renamed:
            log.info("The input has a column named %s, so the new one is %s.", *renamed[0])
        if self._output:
            self._output.check_limits(self.row_count, len(self._input_columns) + len(names))

    def finish(self, get_results: ResultFactory, show_row: Callable[[dict[str, Any]], object]) -> None:
        """Write the input rows with their new fields, and delete the cache. With no output, call `show_row` on each.

        Under torchrun every rank must call this, and only the main process writes.
        """

        def iter_rows() -> Iterator[dict[str, Any]]:
            for record, new_fields in get_results():
                if new_fields is None:
                    raise RegraftError(f"{record.location}, or a row near it, changed during the run. Run it again.")
                yield record.fields | {self._output_names[name]: value for name, value in new_fields.items()}

        commit_on_all_ranks(self.cache)
        if self._output:
            self._output.write_rows(iter_rows)
        elif is_main_process():
            for row in iter_rows():
                show_row(row)


@contextmanager
def open_file_job(output: Path | None, *, overwrite: bool, inputs: Iterable[object]) -> Iterator[FileJob]:
    """Check and lock `output`, and open its cache. `overwrite` and `inputs` are those of `OutputFile`."""
    if output is None:
        with open_result_cache(None) as cache:
            yield FileJob(None, cache)
        return
    table_output = TableOutput(output, overwrite=overwrite, inputs=inputs)
    with table_output, open_result_cache(table_output.work_directory / "results.sqlite") as cache:
        try:
            yield FileJob(table_output, cache)
        except RegraftError:
            if get_world_size() == 1 and cache.is_empty():  # there is nothing to resume
                shutil.rmtree(table_output.work_directory, ignore_errors=True)
            raise
