"""Computes what a cache lacks, in one process or across the ranks of a torchrun job."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from regraft.distributed.env import get_rank, get_world_size, is_main_process
from regraft.iterables import iter_chunks
from regraft.storage.result_cache import ResultCache
lazy from regraft.distributed.collectives import all_gather_objects, wait_for_all_ranks

_GATHER_BATCH_SIZE = 1024


class Cache[V](Protocol):
    """A key-value store such as `ResultCache` or `TensorCache`."""

    def get(self, key: str) -> V | None:
        """Return the value for `key`, or None if there is none."""

    def put(self, key: str, value: V) -> None:
        """Store `value` under `key`."""


def get_or_compute[V](cache: Cache[V], key: str, compute: Callable[[], V]) -> V:
    """Return the cached value for `key`, or compute and store it.

    Under torchrun every rank must make the same call. If any rank lacks the value, all ranks call `compute`, so
    `compute` may use collectives such as `map_across_ranks`.
    """
    value = cache.get(key)
    is_missing_on_any_rank = get_world_size() > 1 and any(all_gather_objects([value is None]))
    if value is None or is_missing_on_any_rank:
        value = compute()
        cache.put(key, value)
    return value


def fill_cache[T](
    cache: ResultCache,
    keyed_items: Iterable[tuple[str, T]],
    compute: Callable[[Iterator[tuple[str, T]]], Iterable[tuple[str, object]]],
    on_skip: Callable[[T], object] = lambda item: None,
    *,
    is_replicated: bool = False,
) -> None:
    """Compute the missing entries for a stream of `(key, item)` pairs. Afterwards every rank has every entry.

    Under torchrun every rank must pass the same stream, and each rank computes every `world_size`-th item.

    Args:
        cache: The cache to fill.
        keyed_items: The pairs, which are consumed lazily.
        compute: Takes this rank's uncached pairs and yields `(key, value)` in any order. It may omit failed items.
        on_skip: Called for each item that is cached or belongs to another rank, for example to advance a progress bar.
        is_replicated: Whether `compute` is a collective, as with tensor parallelism. Every rank then gets every item.
    """
    if is_replicated:
        _fill_cache_replicated(cache, keyed_items, compute, on_skip)
        return
    rank = get_rank()
    world_size = get_world_size()
    local_keys: list[str] = []

    def iter_missing_items() -> Iterator[tuple[str, T]]:
        for index, (key, item) in enumerate(keyed_items):
            is_local = index % world_size == rank
            if is_local and world_size > 1:
                local_keys.append(key)
            if is_local and cache.get(key) is None:
                yield key, item
            else:
                on_skip(item)

    for key, value in compute(iter_missing_items()):
        cache.put(key, value)
    _share_cache_entries(cache, local_keys)


def _fill_cache_replicated[T](
    cache: ResultCache,
    keyed_items: Iterable[tuple[str, T]],
    compute: Callable[[Iterator[tuple[str, T]]], Iterable[tuple[str, object]]],
    on_skip: Callable[[T], object],
) -> None:
    """Rank 0 alone decides which items are missing and stores the results, since the ranks' caches may differ."""
    keys: list[str] = []

    def iter_missing_items() -> Iterator[tuple[str, T]]:
        for chunk in iter_chunks(keyed_items, _GATHER_BATCH_SIZE):
            chunk_keys = [key for key, _ in chunk] if is_main_process() else []
            keys.extend(chunk_keys)
            missing_keys = set(all_gather_objects([key for key in chunk_keys if cache.get(key) is None]))
            for key, item in chunk:
                if key in missing_keys:
                    yield key, item
                else:
                    on_skip(item)

    for key, value in compute(iter_missing_items()):
        if is_main_process():
            cache.put(key, value)
    _share_cache_entries(cache, keys)


def _share_cache_entries(cache: ResultCache, local_keys: list[str]) -> None:
    """Copy each rank's entries for its `local_keys` to the caches of ranks on other machines."""
    cache.commit()
    if get_world_size() == 1:
        return
    max_key_count = max(all_gather_objects([len(local_keys)]))
    for start in range(0, max_key_count, _GATHER_BATCH_SIZE):
        local_entries = [(key, cache.get(key)) for key in local_keys[start : start + _GATHER_BATCH_SIZE]]
        for key, value in all_gather_objects(local_entries):
            if value is not None and cache.get(key) is None:
                cache.put(key, value)
    cache.commit()


def commit_on_all_ranks(cache: ResultCache) -> None:
    """Commit `cache`, and return once every rank has done so."""
    cache.commit()
    if get_world_size() > 1:
        wait_for_all_ranks()
