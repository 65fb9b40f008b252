"""Writes errors and log messages to stderr, with the library's keyword parameters rendered as flags."""

import logging
import re
import shlex
import sys
from collections.abc import Iterable
from typing import Any

lazy from regraft.report.terminal import sanitize_text

# `name`, `name=value` or `columns["role"]`
_KEYWORD = re.compile(r"""`(?P<name>\w+)(?:\[["'](?P<role>\w+)["']\])?(?:=(?P<value>[^`]+))?`""")

# For the running command: each parameter's flag, and the negative flag of each switch that has one.
_flags: dict[str, str] = {}
_negative_flags: dict[str, str] = {}


def register_command_flags(parameters: Iterable[Any]) -> None:
    """Record the Click parameters of the running command, for `render_keywords`."""
    _flags.clear()
    _negative_flags.clear()
    for parameter in parameters:
        if parameter.param_type_name == "argument":
            _flags.setdefault(parameter.name, parameter.name.upper())
            continue
        _flags.setdefault(parameter.name, parameter.opts[0])
        for flag in parameter.opts:
            _flags[flag.lstrip("-").replace("-", "_")] = parameter.opts[0]
        if parameter.secondary_opts:
            _negative_flags[parameter.opts[0]] = parameter.secondary_opts[0]


def render_keywords(message: str) -> str:
    """Replace each keyword parameter in backticks with the running command's flag. Others are left unchanged.

    `label_map` becomes --label-map, `overwrite=True` --overwrite, `header=False` --no-header, `dtype="float32"`
    --dtype float32, `experts` --expert, and `columns["text"]` --text-column.
    """
    return _KEYWORD.sub(_render_keyword, message)


def _render_keyword(match: re.Match[str]) -> str:
    name = f"{match['role']}_column" if match["role"] else match["name"]
    flag = _flags.get(name) or _flags.get(name.removesuffix("s"))
    value = match["value"]
    if flag is None:
        return match[0]
    if value in (None, "True"):
        return flag
    if value == "False":
        return _negative_flags.get(flag, f"no {flag}")
    return f"{flag} {shlex.quote(value.strip('"\''))}"


def print_message(message: str) -> None:
    """Print `message` to stderr, without control characters."""
    print(sanitize_text(render_keywords(message)), file=sys.stderr)  # a progress bar replaces `sys.stderr`


class StderrHandler(logging.Handler):
    """Prints log records with `print_message`."""

    def __init__(self) -> None:
        super().__init__()
        self._reader_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        """Print the record. A command reads its file several times, so the reader's messages are printed once."""
        message = record.getMessage()
        if record.name.startswith("regraft.data."):
            if message in self._reader_messages:
                return
            self._reader_messages.add(message)
        print_message(message)
