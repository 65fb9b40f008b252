"""Parquet. Columns that were read from Parquet are written back as the same Arrow data, so their types are kept."""

from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

lazy import pyarrow as pa
lazy from pyarrow.parquet import ParquetFile, ParquetWriter

from regraft.data.formats.header import check_unique_names, collect_column_names
from regraft.data.formats.json_rows import escape_surrogates, to_json
from regraft.data.source import Row, RowFactory
from regraft.iterables import iter_chunks

_READ_BATCH_SIZE = 1024
_MAX_ROWS_PER_BATCH = 4096
_MAX_CELLS_PER_BATCH = 1 << 20


class ArrowFields(dict[str, Any]):
    """The fields of a row, with the record batch and the index that they came from."""

    def __init__(self, fields: Mapping[str, object], batch: pa.RecordBatch, index: int) -> None:
        super().__init__(fields)
        self.batch = batch
        self.index = index

    def __or__(self, other: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        """Keep the link to the batch, unless `other` replaces a field."""
        merged = {**self, **other}
        return ArrowFields(merged, self.batch, self.index) if self.keys().isdisjoint(other) else merged


def read_parquet(file: IO[bytes], location: str) -> Iterator[Row]:
    """Stream the rows of a Parquet file."""
    parquet_file = ParquetFile(file)
    names = parquet_file.schema_arrow.names
    check_unique_names(names, location)
    row_number = 0
    for batch in parquet_file.iter_batches(_READ_BATCH_SIZE):
        columns = [_convert_to_python(column) for column in batch.columns]
        for index, values in enumerate(zip(*columns, strict=True)):
            row_number += 1
            fields = ArrowFields(dict(zip(names, values, strict=True)), batch, index)
            yield Row(fields, f"{location}, row {row_number}")


def _convert_to_python(column: pa.Array) -> list[object]:
    try:
        return column.to_pylist()
    except ValueError, OverflowError:  # nanoseconds, or a year outside the range of `datetime`
        return column.cast(pa.string()).to_pylist()


def write_parquet(file: IO[bytes], rows: RowFactory) -> None:
    """Write the rows. A column with no common Arrow type is written as text, with JSON for values that are not."""
    source_schema = _find_source_schema(rows)
    source_names = set(source_schema.names)
    names = [name for name in collect_column_names(rows) if name not in source_names]
    batch_size = min(_MAX_ROWS_PER_BATCH, _MAX_CELLS_PER_BATCH // (len(source_names) + len(names) + 1) + 1)
    column_types = _infer_column_types(rows, names, batch_size)
    new_fields = [pa.field(escape_surrogates(name), column_types[name] or pa.string()) for name in names]
    schema = pa.schema([*source_schema, *new_fields], source_schema.metadata)
    with ParquetWriter(file, schema) as writer:
        for batch in iter_chunks(rows(), batch_size):
            columns = _slice_source_columns(batch) if source_names else []
            for name in names:
                columns.append(_create_column([row.get(name) for row in batch], column_types[name]))
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def _find_source_schema(rows: RowFactory) -> pa.Schema:
    """Return the schema that all rows were read with, or an empty schema."""
    schema = None
    batch = None
    for row in rows():
        if not isinstance(row, ArrowFields):
            return pa.schema([])
        if row.batch is not batch:
            batch = row.batch
            if schema is not None and batch.schema != schema:
                return pa.schema([])
            schema = batch.schema
    return pa.schema([]) if schema is None else schema


def _slice_source_columns(rows: Sequence[Any]) -> list[pa.ChunkedArray]:
    slices = []
    start = 0
    for end, row in enumerate(rows, 1):
        is_run_end = end == len(rows) or rows[end].batch is not row.batch or rows[end].index != row.index + 1
        if is_run_end:
            slices.append(row.batch.slice(rows[start].index, end - start))
            start = end
    return pa.Table.from_batches(slices).columns


def _infer_column_types(rows: RowFactory, names: Sequence[str], batch_size: int) -> dict[str, pa.DataType | None]:
    """Return each column's Arrow type, or None for a column that must be written as text."""
    column_types: dict[str, pa.DataType | None] = dict.fromkeys(names, pa.null())
    promoted_names: set[str] = set()
    for batch in iter_chunks(rows(), batch_size):
        for name, previous_type in column_types.items():
            if previous_type is None:
                continue
            try:
                batch_type = pa.array([row.get(name) for row in batch]).type
                if previous_type in (pa.null(), batch_type):
                    column_types[name] = batch_type
                else:
                    schemas = [pa.schema({"column": previous_type}), pa.schema({"column": batch_type})]
                    column_types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
                    promoted_names.add(name)
            except pa.ArrowException, OverflowError, UnicodeError:
                column_types[name] = None
    if promoted_names:  # promotion can fail for some values, such as a 19-digit integer among floats
        for batch in iter_chunks(rows(), batch_size):
            for name in promoted_names:
                try:
                    _create_column([row.get(name) for row in batch], column_types[name])
                except pa.ArrowException, OverflowError:
                    column_types[name] = None
    return {name: None if _has_empty_struct(data_type) else data_type for name, data_type in column_types.items()}


def _has_empty_struct(data_type: pa.DataType | None) -> bool:
    """Return whether the type contains that of `{}`, which Parquet can't store."""
    if data_type is None:
        return False
    if pa.types.is_struct(data_type) and not data_type.num_fields:
        return True
    return any(_has_empty_struct(data_type.field(index).type) for index in range(data_type.num_fields))


def _create_column(values: list[object], data_type: pa.DataType | None) -> pa.Array:
    if data_type is not None:
        return pa.array(values, data_type)
    return pa.array([None if value is None else _format_text(value) for value in values], pa.string())


def _format_text(value: object) -> str:
    return escape_surrogates(value) if isinstance(value, str) else to_json(value)
