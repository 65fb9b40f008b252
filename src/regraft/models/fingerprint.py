"""Reads safetensors files, and hashes their weights independently of how they are sharded."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from regraft.storage.hashing import hash_values


@dataclass(frozen=True)
class TensorHeader:
    """The description of one tensor in a safetensors file."""

    dtype: str  # The format's own name, such as "BF16".
    shape: tuple[int, ...]
    byte_count: int

    @property
    def element_count(self) -> int:
        """The product of `shape`."""
        return math.prod(self.shape)


def read_tensor_headers(paths: Iterable[Path]) -> dict[str, TensorHeader]:
    """Return the header of each tensor in safetensors files, by name."""
    headers = {}
    for path in paths:
        # safe_open validates the header, but does not expose the byte size of a tensor.
        with safe_open(path, "pt") as tensor_file, path.open("rb") as raw_file:
            header_size = int.from_bytes(raw_file.read(8), "little")
            entries = json.loads(raw_file.read(header_size))
            for name in tensor_file.keys():  # noqa: SIM118
                start, end = entries[name]["data_offsets"]
                headers[name] = TensorHeader(entries[name]["dtype"], tuple(entries[name]["shape"]), end - start)
    return headers


def fingerprint_tensors(named_tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Hash the name, dtype, shape and bytes of each tensor. Artifacts store the result, so it must never change."""
    descriptions = {}
    for name, tensor in named_tensors:
        tensor_bytes = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        descriptions[name] = (str(tensor.dtype), list(tensor.shape), xxhash.xxh3_128_hexdigest(tensor_bytes.data))
    return hash_values(descriptions)


def iter_stored_tensors(paths: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of safetensors files. Each gets its own memory map, so only one is resident at a time."""
    for path in paths:
        with safe_open(path, "pt") as tensor_file:
            names = tensor_file.keys()
        for name in names:
            with safe_open(path, "pt") as tensor_file:
                yield name, tensor_file.get_tensor(name)
