"""Progress on stderr: a bar in a terminal, and periodic log lines elsewhere. Silent unless INFO is logged."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger(__name__)

stderr_console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

_LOG_INTERVAL_SECONDS = 30


class ProgressBar:
    """The progress of one task. Create it with `track_progress`."""

    def __init__(self, progress: Progress, label: str, total: int, completed: int) -> None:
        self._progress = progress
        self._task_id = progress.add_task(label, total=total, completed=completed, note="")
        self._last_log_time = time.monotonic()

    def advance(self, count: int = 1, note: str = "") -> None:
        """Mark `count` more units as completed, and show `note` beside the bar."""
        self._progress.update(self._task_id, advance=count, note=note)
        if self._progress.disable and time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            task = self._progress.tasks[0]
            log.info("%s: %d of %d %s", task.description, task.completed, task.total, note)
            self._last_log_time = time.monotonic()


@contextmanager
def track_progress(label: str, total: int, completed: int = 0) -> Iterator[ProgressBar]:
    """Show the progress of a task of `total` units, of which `completed` are already finished."""
    is_visible = stderr_console.is_terminal and log.isEnabledFor(logging.INFO)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=stderr_console,
        disable=not is_visible,
        refresh_per_second=2,
        speed_estimate_period=600,
    ) as progress:
        yield ProgressBar(progress, label, total, completed)
