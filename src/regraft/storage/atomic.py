"""Atomic writes: a reader sees the previous content or the complete new content."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from regraft.errors import RegraftError, get_first_line


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """Return the hidden sibling `.NAME.SUFFIX` of `path`."""
    path = path.resolve()
    return path.with_name(f".{path.name}.{suffix}")


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an I/O error, such as a full disk, to a `RegraftError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise RegraftError(f"Can't write {path}: {error.strerror or get_first_line(error)}.") from error
    except Exception as error:
        # The Rust writers of safetensors and tokenizers raise their own types, with this text.
        if "(os error " not in str(error) or isinstance(error, RegraftError):
            raise
        raise RegraftError(f"Can't write {path}: {get_first_line(error)}.") from error


def sync_files(path: Path) -> None:
    """Flush the file at `path`, or every file under it, to disk."""
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    for file in files:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
        if path.is_dir():  # safetensors creates files with mode 0600, regardless of the umask
            file.chmod(path.stat().st_mode & 0o666)


@contextmanager
def atomic_write(path: Path, staging_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path at which to create a file, and rename it to `path` if the block succeeds.

    The temporary path is under `staging_directory`, by default the parent of `path`. For an output that the user
    named, use `OutputFile` or `OutputDirectory`, which check what they replace.
    """
    with wrap_write_errors(path):
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".regraft-", dir=staging_directory or path.parent) as directory:
            temporary_path = Path(directory, path.name)
            yield temporary_path
            sync_files(temporary_path)
            if path.exists():
                shutil.copymode(path, temporary_path)
            try:
                temporary_path.replace(path)
            except OSError as error:
                if error.errno not in (errno.EBUSY, errno.EXDEV):
                    raise
                shutil.copyfile(temporary_path, path)  # a bind-mounted file can't be the target of a rename


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8. Lone surrogates are written as backslash escapes."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")
