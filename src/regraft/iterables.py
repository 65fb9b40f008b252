"""Helpers for iterables."""

from collections.abc import Iterable, Iterator
from itertools import batched


def iter_chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items; the last may be shorter. Tokenizers would read a tuple of two texts as a pair."""
    return map(list, batched(items, size, strict=False))
