"""Helpers that the terminal reports share."""

import re

from rich import box
from rich.table import Table

_UNPRINTABLE_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def sanitize_text(text: str) -> str:
    """Replace control characters and lone surrogates, so that text from a model or a file can't control a terminal."""
    return _UNPRINTABLE_CHARACTER.sub("\ufffd", text.replace("\r", ""))


def create_table(*headings: str) -> Table:
    """Return a table with a left-aligned column for names, followed by right-aligned columns for numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left")
    return table
