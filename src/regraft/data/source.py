"""`Source`, which says where rows come from and how to read them, and the row type that all formats yield."""

import codecs
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from pydantic import Field, field_validator, model_validator

from regraft.config import BaseConfig
from regraft.errors import RegraftError

DEFAULT_TEXT_COLUMN = "text"  # the column name given to a line of plain text
MAX_LINE_LENGTH = 16 << 20  # in characters; also the limit of one cell


class Source(BaseConfig):
    """A table, with the options for reading it.

    Attributes:
        location: A file, a directory or the name of a hub data set.
        table: In place of `location`: a pandas DataFrame, a `datasets.Dataset` or a list of dicts.
        columns: The column for each role, as in `{"prompt": "title+body", "answer": "answers.0.text"}`.
        header: Whether the file has a header row. Without one, the columns are named 1, 2, 3.
        encoding: The encoding of a text file.
        sheet: The sheet of an Excel file.
        config: The configuration of a hub data set.
        split: The split of a hub data set or a published corpus.
        limit: Read only this many rows.
    """

    location: str = ""
    table: object = Field(None, repr=False, exclude=True)
    columns: dict[str, str] = Field(default_factory=dict)
    header: bool = True
    encoding: str = "utf-8"
    sheet: str | None = None
    config: str | None = None
    split: str | None = None
    limit: int | None = Field(None, ge=1)

    @property
    def name(self) -> str:
        """The name of the table in messages."""
        return self.location if self.table is None else f"the {type(self.table).__name__}"

    @field_validator("location", mode="before")
    @classmethod
    def _convert_path(cls, location: object) -> object:
        return os.fspath(location) if isinstance(location, os.PathLike) else location

    @field_validator("table")
    @classmethod
    def _materialize_iterator(cls, table: object) -> object:
        return list(table) if isinstance(table, Iterator) else table  # a source is read more than once

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            codecs.lookup(encoding)
        except LookupError:
            raise RegraftError(f"`encoding` can't be {encoding!r}. Use a name such as utf-8 or cp1252.") from None
        return encoding

    @model_validator(mode="after")
    def _check_one_origin(self) -> Self:
        if self.location and self.table is not None:
            raise RegraftError("Give a Source either `location` or `table`, not both.")
        return self


class DataFrameLike(Protocol):
    """A pandas DataFrame, typed without importing pandas."""

    @property
    def columns(self) -> object:
        """The column labels."""


type DataInput = Source | str | Path | DataFrameLike | Iterable[Mapping[str, object]] | Iterable[str]


def as_source(data: DataInput) -> Source:
    """Return `data` as a `Source`. A string or a path is a location; anything else is an in-memory table."""
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return Source(location=os.fspath(data))
    return Source(table=data)


class Row(NamedTuple):
    """One row, as a format's reader yields it."""

    fields: dict[str, Any]
    location: str  # such as "data.csv, line 7"
    is_delimited_text: bool = False  # line ends inside its cells follow the platform that saved the file


# Returns whether a list of column names contains the columns that the caller needs.
type HeaderTest = Callable[[Sequence[str]], bool]

# Returns a new iterator over the rows on each call. Writers need one pass to find the columns, and one to write.
type RowFactory = Callable[[], Iterable[dict[str, Any]]]
