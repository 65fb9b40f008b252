"""Records which rows an artifact was trained on, so that an evaluation can detect them.

The records are salted hashes in the cache directory, never in the artifact: a hash that is shipped with a model lets
every recipient test whether a given text was in its training data. On another machine, or after the cache directory
is deleted, no row is reported as seen.
"""

import hashlib
import json
import logging
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from regraft.distributed.env import is_main_process
from regraft.storage.atomic import write_text
from regraft.storage.hashing import hash_values
from regraft.storage.result_cache import get_cache_directory

logger = logging.getLogger(__name__)

_DIGEST_BYTES = 8  # a false match among 10^6 recorded and 10^6 evaluated rows has probability 5e-8


@dataclass(frozen=True)
class _Record:
    """The row hashes of one artifact, and the fingerprints of the artifacts that it was derived from."""

    labeled: frozenset[str] = frozenset()
    unlabeled: frozenset[str] = frozenset()
    parents: frozenset[str] = frozenset()


class SeenRows:
    """The training rows of some artifacts and of their ancestors. Texts match in any case, spacing or normal form."""

    def __init__(self, *fingerprints: str) -> None:
        """Load the records of `fingerprints`. An artifact with no record has seen no rows."""
        self._records: dict[str, _Record] = {}
        pending = list(fingerprints)
        while pending:
            fingerprint = pending.pop()
            if fingerprint not in self._records:
                self._records[fingerprint] = _load_record(fingerprint)
                pending.extend(self._records[fingerprint].parents)

    def has_labeled(self, text: str) -> bool:
        """Return whether `text` was trained on together with its label or answer."""
        return any(
            record.labeled and _hash_text(text, salt) in record.labeled for salt, record in self._records.items()
        )

    def has_unlabeled(self, text: str) -> bool:
        """Return whether `text` was trained on without its label, as in an adaptation pool."""
        return any(
            record.unlabeled and _hash_text(text, salt) in record.unlabeled for salt, record in self._records.items()
        )


def record_seen_rows(
    fingerprint: str, *, labeled: Iterable[str] = (), unlabeled: Iterable[str] = (), parents: Iterable[str] = ()
) -> None:
    """Add texts to the record of the artifact with the content hash `fingerprint`.

    `parents` are the fingerprints of the artifacts that it was trained or merged from, whose rows it inherits. Only the
    main process writes. A write failure is logged and not raised, because the artifact itself is complete.
    """
    if not is_main_process():
        return
    previous = _load_record(fingerprint)
    content = {
        "labeled": sorted(previous.labeled.union(_hash_text(text, fingerprint) for text in labeled)),
        "unlabeled": sorted(previous.unlabeled.union(_hash_text(text, fingerprint) for text in unlabeled)),
        "parents": sorted(previous.parents.union(parents)),
    }
    path = _get_record_path(fingerprint)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_text(path, json.dumps({"content": content, "checksum": hash_values(content)}))
    except (OSError, ValueError) as error:
        logger.warning("Cannot write %s (%s), so evaluation will not detect these training rows.", path, error)


def _load_record(fingerprint: str) -> _Record:
    path = _get_record_path(fingerprint)
    try:
        stored = json.loads(path.read_bytes())
        content = stored["content"]
        if stored["checksum"] != hash_values(content):
            raise ValueError("checksum mismatch")
        return _Record(frozenset(content["labeled"]), frozenset(content["unlabeled"]), frozenset(content["parents"]))
    except FileNotFoundError, NotADirectoryError:
        return _Record()
    except (OSError, ValueError, KeyError, TypeError) as error:
        logger.warning("Cannot read %s (%s), so the training rows that it lists are not detected.", path, error)
        return _Record()


def _get_record_path(fingerprint: str) -> Path:
    return get_cache_directory() / "seen-rows-v1" / f"{hash_values(fingerprint)}.json"


def _hash_text(text: str, salt: str) -> str:
    """Records on disk depend on this normalization, so a change to it needs a new directory version."""
    normalized = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return hashlib.blake2b(
        f"{salt}\n{normalized}".encode(errors="surrogatepass"), digest_size=_DIGEST_BYTES
    ).hexdigest()
