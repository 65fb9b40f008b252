"""The lines of a text file, for readers that need more than one pass."""

from collections.abc import Iterator
from typing import IO

from regraft.data.source import MAX_LINE_LENGTH
from regraft.errors import RegraftError

_BYTE_ORDER_MARK = "\ufeff"


class TextLines:
    """Iterates over a stream's lines with their line ends, without a byte order mark. Each iteration rewinds it."""

    def __init__(self, stream: IO[str], location: str) -> None:
        self._stream = stream
        self._location = location

    def __iter__(self) -> Iterator[str]:
        self._stream.seek(0)
        line_number = 0
        while line := self._stream.readline(MAX_LINE_LENGTH):
            line_number += 1
            if len(line) == MAX_LINE_LENGTH:
                raise RegraftError(
                    f"{self._location}, line {line_number}: longer than the limit of {MAX_LINE_LENGTH:,} characters."
                )
            _check_not_utf16(line)
            yield line.removeprefix(_BYTE_ORDER_MARK) if line_number == 1 else line

    def read_all(self) -> str:
        """Return the whole text, with no limit on the length of a line."""
        self._stream.seek(0)
        text = self._stream.read()
        _check_not_utf16(text)
        return text.removeprefix(_BYTE_ORDER_MARK)


def _check_not_utf16(line: str) -> None:
    """UTF-16 with no byte order mark can be valid UTF-8. It then has a NUL beside each line end and ASCII letter."""
    if "\0" in line[:2]:
        raise UnicodeError
