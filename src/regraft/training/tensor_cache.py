"""Safetensors files that carry a checksum, and a cache made of them."""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from regraft.errors import RegraftError, wrap_read_errors
from regraft.storage.atomic import atomic_write

log = logging.getLogger(__name__)

_CHECKSUM_KEY = "checksum"


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Write `tensors` and `metadata` atomically, with a checksum of both."""
    contiguous_tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    header = dict(metadata or {})
    header[_CHECKSUM_KEY] = _compute_checksum(contiguous_tensors, header)
    with atomic_write(path) as temporary_path:
        save_file(contiguous_tensors, temporary_path, header)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the CPU tensors and the metadata that `save_tensors` wrote. Raise `RegraftError` if they are corrupt."""
    with wrap_read_errors(str(path)), safe_open(path, "pt") as file:
        metadata = dict(file.metadata() or {})
        names = file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}  # cloned out of the memory map
    stored_checksum = metadata.pop(_CHECKSUM_KEY, None)
    if stored_checksum != _compute_checksum(tensors, metadata):
        raise RegraftError(f"Can't read {path}: its checksum doesn't match its content")
    return tensors, metadata


class TensorCache:
    """Maps content keys to tensors, one safetensors file for each key. A corrupt file is reported and is a miss.

    Args:
        directory: Where the files are stored.
        max_bytes: `put` stores nothing once the files have this total size.
        min_free_bytes: `put` stores nothing while the disk has less free space than this.
    """

    def __init__(self, directory: Path, max_bytes: float = float("inf"), min_free_bytes: float = 0) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._min_free_bytes = min_free_bytes
        self._stored_bytes = sum(file.stat().st_size for file in directory.glob("*.safetensors"))
        self._has_reported_limit = False

    def get(self, key: str) -> Tensor | None:
        """Return the CPU tensor for `key`, or None if there is no valid entry."""
        path = self._get_path(key)
        if not path.exists():
            return None
        try:
            tensors, _ = load_tensors(path)
        except RegraftError as error:
            log.warning("%s. Recomputing this damaged cache entry.", error)
            return None
        return tensors.get(key)

    def put(self, key: str, value: Tensor) -> None:
        """Store `value` under `key`, unless a size limit is reached."""
        self._directory.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(self._directory).free
        if self._stored_bytes < self._max_bytes and free_bytes >= self._min_free_bytes:
            save_tensors(self._get_path(key), {key: value})
            self._stored_bytes += value.nbytes
        elif not self._has_reported_limit:
            log.info(
                "The cache %s holds %.1f GB and its disk has %.1f GB free; further entries are recomputed on each use.",
                self._directory,
                self._stored_bytes / 1e9,
                free_bytes / 1e9,
            )
            self._has_reported_limit = True

    def _get_path(self, key: str) -> Path:
        return self._directory / f"{key}.safetensors"


def _compute_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    hasher = xxhash.xxh3_128(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        hasher.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if tensor.numel():
            hasher.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
