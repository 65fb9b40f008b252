"""Opens a file through the compression that its extension states."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any
lazy from compression import zstd

from regraft.errors import RegraftError

_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path, mode: zstd.open(path, mode),  # the module is optional in a Python build, so import it on use
}
_MAX_LISTED_MEMBERS = 8


def get_file_format(path: PurePath) -> str:
    """Return the lowercase extension under any compression extension: "csv" for data.CSV.gz."""
    uncompressed_path = path.with_suffix("") if path.suffix.lower() in _OPENERS else path
    return uncompressed_path.suffix.lower().removeprefix(".")


def open_binary(path: Path, mode: str) -> IO[bytes]:
    """Open `path` in mode "rb" or "wb", decompressing or compressing as its extension states."""
    return _OPENERS.get(path.suffix.lower(), open)(path, mode)


@contextmanager
def open_input(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """Yield the decompressed stream and its format. `archive.zip/member.csv` selects a member of a zip archive."""
    archive_path = find_zip_archive(path)
    if archive_path is None:
        with open_binary(path, "rb") as file:
            yield file, get_file_format(path)
        return
    with zipfile.ZipFile(archive_path) as archive:
        file_names = [info.filename for info in archive.infolist() if not info.is_dir()]
        members = [name for name in file_names if not PurePath(name).name.startswith(".")]
        matches = [name for name in members if path in (archive_path, archive_path / name)]
        if len(matches) != 1:
            listed_members = ", ".join(members[:_MAX_LISTED_MEMBERS]) or "nothing"
            raise RegraftError(f"{archive_path} holds {listed_members}. Name one, as in {archive_path}/NAME.")
        with archive.open(matches[0]) as file:
            yield file, get_file_format(PurePath(matches[0]))


def find_zip_archive(path: Path) -> Path | None:
    """Return the zip archive that `path` is, or is a member of."""
    for candidate in (path, *path.parents):
        if candidate.suffix.lower() == ".zip" and candidate.is_file():
            return candidate
    return None


def make_seekable(file: IO[bytes]) -> IO[bytes]:
    """Buffer a compressed stream in memory, since Parquet and Excel readers need random access."""
    return file if isinstance(file, io.BufferedReader) else io.BytesIO(file.read())
