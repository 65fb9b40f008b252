"""Checks, locks and publishes the files and directories that the user names as outputs."""

import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from regraft.distributed.env import is_main_process
from regraft.errors import RegraftError
from regraft.storage.atomic import atomic_write, get_sidecar_path, sync_files, wrap_write_errors
from regraft.storage.hashing import hash_values
from regraft.storage.manifest import find_managed_files, is_model_file, list_files, write_manifest
from regraft.storage.metadata import METADATA_FILE
from regraft.storage.result_cache import get_cache_directory

# A directory loads as a model or an overlay only once these exist, so they are removed first and added last.
_ENTRY_POINT_FILES = ("config.json", "adapter_config.json", METADATA_FILE)


class Output(ABC):
    """A path that a run will write.

    The constructor checks the path, so that a run fails before its work. A `with` block holds a lock on the path.
    `publish` checks the path again and writes it.

    Args:
        path: The output path.
        overwrite: Whether an earlier output at `path` may be replaced.
        inputs: Everything that the run reads: paths, and objects with a `location` or `directory` attribute such as
            `Source` and `Checkpoint`. None, hub names and in-memory data are ignored.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool, inputs: Iterable[object]) -> None:
        self.path = Path(path).expanduser()
        self._overwrite = overwrite
        self._input_paths: list[Path] = []
        self._exit_stack = ExitStack()
        self.add_inputs(inputs)

    def add_inputs(self, inputs: Iterable[object]) -> None:
        """Protect further inputs, such as a parent model that is known only after loading, and check again."""
        self._input_paths += filter(None, map(_find_local_path, inputs))
        self._check()

    @property
    def work_directory(self) -> Path:
        """The directory for the state that a resumed run needs. `publish` removes it."""
        return self._get_state_path("unfinished")

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(self._hold_lock())
        if self.work_directory.is_file():  # the result cache of version 0.4, whose entries have no checksum
            self.work_directory.unlink(missing_ok=True)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    def publish(self, write: Callable[[Path], object]) -> None:
        """Call `write` with a temporary path, and move the result to the output path.

        Under torchrun only the main process writes, and the other ranks return at once.
        """
        if not is_main_process():
            return
        with self._hold_lock(), wrap_write_errors(self.path):
            self._write(write)
            shutil.rmtree(self.work_directory, ignore_errors=True)

    @abstractmethod
    def _check(self) -> None: ...

    @abstractmethod
    def _write(self, write: Callable[[Path], object]) -> None: ...

    @abstractmethod
    def _get_state_path(self, suffix: str) -> Path: ...

    @contextmanager
    def _hold_lock(self) -> Iterator[None]:
        if not is_main_process():
            yield
            return
        lock_path = self._get_state_path("lock")
        lock = FileLock(lock_path, blocking=False, is_singleton=True)  # reentrant within a thread
        with wrap_write_errors(self.path):
            try:
                lock.acquire()
            except Timeout:
                raise RegraftError(
                    f"Another run is writing {self.path}. Wait for it to end, or choose another output."
                ) from None
        try:
            yield
        finally:
            if lock.lock_counter == 1:
                with suppress(OSError):
                    lock_path.unlink()
            lock.release()

    def _check_writable(self) -> None:
        path = self.path.resolve()
        nearest = next(candidate for candidate in (path, *path.parents) if candidate.exists())
        if nearest != path and not nearest.is_dir():
            raise RegraftError(f"Can't write {self.path}: {nearest} is not a directory.")
        if not os.access(nearest, os.W_OK):
            raise RegraftError(f"Can't write {self.path}: {nearest} is not writable.")

    def _has_writable_parent(self) -> bool:
        parent = self.path.resolve().parent
        return not parent.exists() or os.access(parent, os.W_OK)

    def _create_input_error(self, input_path: Path) -> RegraftError:
        return RegraftError(f"The output {self.path} would replace the input {input_path}. Choose another output.")


class OutputFile(Output):
    """A file that a run will write. The `write` callback of `publish` creates the file at the path it is given."""

    def write_text(self, text: str) -> None:
        """Publish `text` as UTF-8. Lone surrogates are written as backslash escapes."""
        self.publish(lambda path: path.write_text(text, encoding="utf-8", errors="backslashreplace"))

    def _check(self) -> None:
        if self.path.is_dir():
            raise RegraftError(f"{self.path} is a directory. Give a file name.")
        if self.path.exists():
            if not self.path.is_file():
                raise RegraftError(f"{self.path} is not a regular file. Choose another output.")
            for input_path in self._input_paths:
                if self._is_part_of(input_path):
                    raise self._create_input_error(input_path)
            if not self._overwrite:
                raise RegraftError(f"{self.path} exists. Choose another name, or pass `overwrite=True`.")
        self._check_writable()

    def _is_part_of(self, input_path: Path) -> bool:
        path = self.path.resolve()
        if not path.is_relative_to(input_path):
            return input_path.exists() and path.samefile(input_path)
        if any((input_path / name).exists() for name in _ENTRY_POINT_FILES):
            return is_model_file(path.relative_to(input_path).as_posix())
        return True

    def _write(self, write: Callable[[Path], object]) -> None:
        with atomic_write(self.path, self.work_directory.parent) as temporary_path:
            # The name of a symbolic link, and not that of its target, states the format.
            named_path = temporary_path.with_name(self.path.name)
            write(named_path)
            named_path.rename(temporary_path)
            self._check()

    def _get_state_path(self, suffix: str) -> Path:
        if self._has_writable_parent():
            return get_sidecar_path(self.path, suffix)
        return get_cache_directory() / "unfinished" / f"{hash_values(str(self.path.resolve()))}.{suffix}"


class OutputDirectory(Output):
    """A model or overlay directory that a run will write.

    The `write` callback of `publish` receives an existing, empty directory. Publishing replaces the files that
    regraft wrote earlier and keeps all others. The directory may be a mount point.
    """

    _is_checked = False

    @property
    def log_directory(self) -> Path:
        """The directory for an experiment tracker's logs: `NAME-logs`, or `.regraft-logs` inside a mount point."""
        path = self.path.resolve()
        return path / ".regraft-logs" if self._keeps_state_inside() else path.with_name(f"{path.name}-logs")

    def _check(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise RegraftError(f"{self.path} exists and is not a directory. Choose a new directory.")
        managed_files = find_managed_files(self.path)
        managed_paths = {self.path.resolve() / name for name in managed_files}
        for input_path in self._input_paths:
            if input_path in managed_paths or input_path == self.path.resolve():
                raise self._create_input_error(input_path)
        # A file that appears after the first check is kept, and is no reason to discard a finished run.
        if not self._is_checked and not managed_files and list_files(self.path):
            raise RegraftError(f"{self.path} holds files that regraft didn't write. Choose a new directory.")
        if managed_files and not self._overwrite:
            raise RegraftError(f"{self.path} exists. Choose another directory, or pass `overwrite=True`.")
        self._check_writable()
        self._is_checked = True

    def _write(self, write: Callable[[Path], object]) -> None:
        path = self.path.resolve()
        with tempfile.TemporaryDirectory(prefix=".regraft-", dir=self.work_directory.parent) as staging_directory:
            new_directory = Path(staging_directory, "new")
            new_directory.mkdir()
            write(new_directory)
            write_manifest(new_directory, list_files(new_directory))
            sync_files(new_directory)
            self._check()
            if path.exists():
                self._replace_managed_files(new_directory)
            else:
                new_directory.rename(path)

    def _replace_managed_files(self, new_directory: Path) -> None:
        old_files = find_managed_files(self.path)
        new_files = list_files(new_directory)
        conflicts = sorted(name for name in new_files - old_files if os.path.lexists(self.path / name))
        if conflicts:
            raise RegraftError(
                f"{self.path / conflicts[0]} exists, and regraft didn't write it. Move it, and run again."
            )
        # If the process is killed below, the manifest still covers every file that regraft wrote.
        write_manifest(self.path, old_files | new_files)
        for name in sorted(old_files, key=lambda name: name not in _ENTRY_POINT_FILES):
            (self.path / name).unlink()
        for name in sorted(new_files, key=lambda name: name in _ENTRY_POINT_FILES):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(new_directory / name, self.path / name)
        write_manifest(self.path, new_files)

    def _keeps_state_inside(self) -> bool:
        path = self.path.resolve()
        return path.is_dir() and (os.path.ismount(path) or not self._has_writable_parent())

    def _get_state_path(self, suffix: str) -> Path:
        if self._keeps_state_inside():
            return self.path.resolve() / f".regraft-{suffix}"
        return get_sidecar_path(self.path, suffix)


def _find_local_path(item: object) -> Path | None:
    """Return the existing file or directory that an input refers to, or None."""
    for candidate in (item, getattr(item, "location", None), getattr(item, "directory", None)):
        if isinstance(candidate, str | os.PathLike) and os.fspath(candidate):
            path = Path(candidate).expanduser()
            if os.path.exists(path):
                return path.resolve()
            archives = [parent for parent in path.parents if os.path.isfile(parent)]  # as in data.zip/train.csv
            return archives[0].resolve() if archives else None
    return None
