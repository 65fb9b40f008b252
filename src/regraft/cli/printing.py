"""Prints results to stdout."""

import sys

lazy from rich.console import Console

lazy from regraft.data.formats.json_rows import escape_surrogates, to_json
lazy from regraft.report.terminal import sanitize_text

_REDIRECTED_WIDTH = 120


def print_json(value: object) -> None:
    """Print `value` as one line of JSON."""
    print(to_json(value))


def print_text(text: str) -> None:
    """Print generated text with no line end. Control characters are replaced only if stdout is a terminal."""
    print(sanitize_text(text) if sys.stdout.isatty() else escape_surrogates(text), end="", flush=True)


def print_report(*renderables: object) -> None:
    """Print strings and Rich tables. Rich markup in strings is not interpreted."""
    width = None if sys.stdout.isatty() else _REDIRECTED_WIDTH
    console = Console(highlight=False, markup=False, emoji=False, width=width)
    for renderable in renderables:
        console.print(sanitize_text(renderable) if isinstance(renderable, str) else renderable)
