"""Content hashes for cache keys and fingerprints."""

import hashlib
import json
from pathlib import Path

import xxhash

_READ_SIZE = 1 << 20


def hash_values(*values: object) -> str:
    """Return a 128-bit hex digest of JSON-serializable `values`. The order of dict keys does not matter."""
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=16).hexdigest()


def hash_file(path: Path) -> str:
    """Return the XXH3-128 hex digest of a file. XXH3 is fast enough that reading the file dominates the time."""
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(_READ_SIZE):
            hasher.update(chunk)
    return hasher.hexdigest()
