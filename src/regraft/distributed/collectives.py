"""Collective operations of a torchrun job. In a single process, none of them communicates."""

import atexit
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from regraft.distributed.env import get_rank, get_world_size

# One rank can finish its shard hours before another. torchrun detects a failed rank, so the timeout need not.
PROCESS_GROUP_TIMEOUT = timedelta(hours=24)


def initialize_process_group() -> None:
    """Create the default process group, unless the caller already has.

    Each operation uses the backend of its tensors' device. Python objects and CPU tensors use gloo, so a job on CPUs
    never starts NCCL, even on a machine with GPUs.
    """
    if dist.is_initialized():
        return
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def all_gather_objects[T](items: list[T]) -> list[T]:
    """Return the concatenation of every rank's picklable `items`, in rank order."""
    if get_world_size() == 1:
        return items
    initialize_process_group()
    items_by_rank: list[list[T]] = [[] for _ in range(get_world_size())]
    dist.all_gather_object(items_by_rank, items)
    return [item for rank_items in items_by_rank for item in rank_items]


def get_local_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return every `world_size`-th item, starting at this process's rank."""
    return items[get_rank() :: get_world_size()]


def map_across_ranks[T, R](function: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
    """Return `function(items)` on every rank. Each rank computes the results of its shard, which may be empty."""
    results_by_rank = all_gather_objects([function(get_local_shard(items))])
    world_size = len(results_by_rank)
    return [results_by_rank[index % world_size][index // world_size] for index in range(len(items))]


def wait_for_all_ranks() -> None:
    """Return once every rank has called this. Unlike `dist.barrier`, it does not use a GPU."""
    all_gather_objects([None])
