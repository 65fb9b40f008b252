"""DataFrames, `datasets` objects and lists of dicts. They are recognized by their attributes, without imports."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from regraft.data.formats.header import check_unique_names
from regraft.data.formats.json_rows import create_row
from regraft.data.source import Row
from regraft.errors import RegraftError

_DATAFRAME_CHUNK_SIZE = 4096


def has_named_columns(table: object) -> bool:
    """Return whether `table` is a DataFrame, a `datasets.Dataset` or an Arrow table."""
    return hasattr(table, "columns") or hasattr(table, "column_names")


def read_table(table: object, name: str, split: str) -> Iterator[Row]:
    """Yield the rows of an in-memory table, with plain Python values. `split` selects from a `DatasetDict`."""
    for row_number, item in enumerate(_iter_items(table, name, split), 1):
        yield create_row(_convert_to_python(item), f"{name}, row {row_number}")


def _iter_items(table: Any, name: str, split: str) -> Iterable[object]:
    if isinstance(table, Mapping):
        if not has_named_columns(table):
            return [table]
        if split not in table:
            raise RegraftError(f"{name} has the splits {', '.join(map(str, table))}, and no {split!r}. Pass one split.")
        table = table[split]
    if hasattr(table, "itertuples"):
        return _iter_dataframe(table, name)
    if hasattr(table, "with_format"):
        return _iter_dataset(table)
    if hasattr(table, "to_pylist"):  # pyarrow
        return table.to_pylist()
    if hasattr(table, "to_dicts"):  # polars
        return table.to_dicts()
    if not isinstance(table, Iterable):
        raise RegraftError(f"{name} is not a table. Give a file name, a DataFrame, a Dataset or a list of dicts.")
    return table


def _iter_dataframe(dataframe: Any, name: str) -> Iterator[dict[str, object]]:
    column_names = [str(label) for label in dataframe.columns]
    check_unique_names(column_names, name)
    for start in range(0, len(dataframe), _DATAFRAME_CHUNK_SIZE):
        chunk = dataframe.iloc[start : start + _DATAFRAME_CHUNK_SIZE].astype(object)
        for values in chunk.where(chunk.notna(), None).itertuples(index=False, name=None):
            yield dict(zip(column_names, values, strict=True))


def _iter_dataset(dataset: Any) -> Iterator[dict[str, object]]:
    """Yield the rows, with each `ClassLabel` index replaced by its name."""
    features = dataset.features or {}
    class_names = {column: feature.names for column, feature in features.items() if hasattr(feature, "int2str")}
    for row in dataset.with_format(None):
        for column, names in class_names.items():
            row[column] = None if row[column] in (None, -1) else names[row[column]]
        yield row


def _convert_to_python(value: object) -> object:
    """Convert NumPy scalars and arrays at any depth. NaN, which pandas uses for a missing value, becomes None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _convert_to_python(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_python(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
