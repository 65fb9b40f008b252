"""The exception for errors that a user can fix, and helpers that raise it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

_TERMINAL_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class RegraftError(ValueError):
    """Invalid input. The message names the cause and the fix.

    Keyword parameters appear in backticks: `overwrite`, `overwrite=True`, `columns["prompt"]`. The command line
    renders them as flags, prints the message and exits with status 2.
    """


@contextmanager
def add_error_location(location: str) -> Iterator[None]:
    """Prefix `location`, such as "data.csv, line 7", to the message of a `RegraftError` raised in the block."""
    try:
        yield
    except RegraftError as error:
        raise RegraftError(f"{location}: {error}") from error


def get_first_line(error: BaseException) -> str:
    """Return the first line of another library's error message, without terminal color codes."""
    lines = _TERMINAL_ESCAPE_SEQUENCE.sub("", str(error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextmanager
def wrap_read_errors(description: str) -> Iterator[None]:
    """Convert any exception to a `RegraftError`, since libraries raise unrelated types for a corrupt file."""
    try:
        yield
    except RegraftError:
        raise
    except Exception as error:
        raise RegraftError(f"Can't read {description}: {get_first_line(error)}") from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise a `RegraftError` that names the extra which installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise RegraftError(f'This needs {module}. In a clone of regraft, run: pip install ".[{extra}]"') from error
