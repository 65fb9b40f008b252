"""Publishes the output of a training run, in step across ranks."""

from collections.abc import Callable
from pathlib import Path

from regraft.distributed.collectives import wait_for_all_ranks
from regraft.storage.outputs import OutputDirectory


def publish_on_all_ranks(output: OutputDirectory, save: Callable[[Path], object]) -> None:
    """Publish `output` once every rank has finished its work, and return on every rank once it exists."""
    wait_for_all_ranks()
    output.publish(save)
    wait_for_all_ranks()
