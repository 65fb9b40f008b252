"""The rank of this process, from torchrun's environment variables. A single process is rank 0 of 1."""

import os


def get_rank() -> int:
    """Return the index of this process among all processes of the job."""
    return int(os.environ.get("RANK", 0)) if get_world_size() > 1 else 0


def get_world_size() -> int:
    """Return the number of processes. WORLD_SIZE counts only with LOCAL_RANK, since cluster schedulers also set it."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def get_local_rank() -> int:
    """Return the index of this process among those on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def get_node_rank() -> int:
    """Return the index of this machine."""
    return int(os.environ.get("GROUP_RANK", 0))


def is_main_process() -> bool:
    """Return whether this is rank 0, the only process that prints results and writes outputs."""
    return get_rank() == 0
