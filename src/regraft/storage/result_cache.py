"""A persistent key-value cache of JSON results, for jobs that resume after an interruption."""

import json
import logging
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import xxhash

from regraft.distributed.env import get_node_rank
from regraft.errors import RegraftError, get_first_line

log = logging.getLogger(__name__)

COMMIT_INTERVAL_SECONDS = 1.0
_LOCK_TIMEOUT_SECONDS = 60


class ResultCache:
    """Maps content keys to JSON values in SQLite. Create one with `open_result_cache`.

    A commit takes tens of milliseconds, so entries are buffered and committed together, at most once every
    `COMMIT_INTERVAL_SECONDS`. Each entry carries a checksum, and a corrupt entry is reported and treated as missing.
    """

    def __init__(self, connection: sqlite3.Connection, path: Path | None) -> None:
        self._connection = connection
        self._path = path
        self._pending: dict[str, bytes] = {}
        self._last_commit_time = time.monotonic()
        self._has_reported_corruption = False

    def get(self, key: str) -> Any:
        """Return the decoded JSON value for `key`, or None if there is no valid entry."""
        if key in self._pending:
            return json.loads(self._pending[key])
        query = "SELECT CAST(value AS BLOB), CAST(checksum AS BLOB) FROM results_v2 WHERE key = ?"
        with _wrap_database_errors(self._path):
            entry = self._connection.execute(query, [key]).fetchone()
        if entry is None:
            return None
        payload, checksum = entry
        if payload is not None and checksum == _compute_checksum(key, payload):
            return json.loads(payload)
        if not self._has_reported_corruption:
            log.warning("The cache %s is damaged; entries with a wrong checksum are recomputed.", self._path)
            self._has_reported_corruption = True
        return None

    def put(self, key: str, value: object) -> None:
        """Store a JSON-serializable `value`, which must not be None."""
        self._pending[key] = json.dumps(value).encode()
        if time.monotonic() - self._last_commit_time >= COMMIT_INTERVAL_SECONDS:
            self.commit()

    def is_empty(self) -> bool:
        """Return whether the cache has no entries."""
        with _wrap_database_errors(self._path):
            return not self._pending and not self._connection.execute("SELECT 1 FROM results_v2 LIMIT 1").fetchone()

    def commit(self) -> None:
        """Write the buffered entries in one transaction."""
        entries = [(key, payload, _compute_checksum(key, payload)) for key, payload in self._pending.items()]
        if entries:
            with _wrap_database_errors(self._path), self._connection:
                self._connection.executemany("INSERT OR REPLACE INTO results_v2 VALUES (?, ?, ?)", entries)
        self._pending.clear()
        self._last_commit_time = time.monotonic()


@contextmanager
def open_result_cache(path: Path | None) -> Iterator[ResultCache]:
    """Open the cache at `path`, or a temporary one for None. Buffered entries are committed on any exit."""
    if path and get_node_rank():  # SQLite's locks are unreliable on network file systems
        path = path.with_name(f"{path.name}.{get_node_rank()}")
    with _wrap_database_errors(path):
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
        connection = sqlite3.connect(path or "", timeout=_LOCK_TIMEOUT_SECONDS)
    with closing(connection):
        with _wrap_database_errors(path):
            connection.execute(
                "CREATE TABLE IF NOT EXISTS results_v2 (key TEXT PRIMARY KEY, value BLOB, checksum BLOB)"
            )
        cache = ResultCache(connection, path)
        try:
            yield cache
        finally:
            cache.commit()


def get_cache_directory() -> Path:
    """Return the directory for cached work that belongs to no output: $REGRAFT_CACHE, or ~/.cache/regraft."""
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("REGRAFT_CACHE") or user_cache_directory / "regraft")


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return xxhash.xxh3_64_digest(key.encode() + payload)


@contextmanager
def _wrap_database_errors(path: Path | None) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
        description = f"the cache {path}" if path else "the temporary cache"
        error_name = getattr(error, "sqlite_errorname", "")
        if isinstance(error, OSError) or error_name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            fix = "Check the free space and permissions of its directory, and run again."
        elif error_name.startswith("SQLITE_BUSY"):
            fix = "Another run is using it."
        else:
            fix = "It is damaged; delete it, and run again."
        raise RegraftError(f"Can't use {description}: {get_first_line(error)}. {fix}") from error
