"""Runs an engine on a thread of its own, so that an event loop never waits for a step."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self

from regraft.engine.engine import Engine
from regraft.engine.outputs import RequestOutput
from regraft.engine.request import GenerationRequest, Request
from regraft.engine.stream import OutputCursor
from regraft.errors import RegraftError

logger = logging.getLogger(__name__)

type OutputBatch = list[tuple[int, RequestOutput]]  # one step's outputs, each with the index of its request


class QueueFullError(RegraftError):
    """The requests do not fit in the queue now, but will once others have finished."""


class StatsRecorder(Protocol):
    """Receives the engine's statistics, on the engine thread."""

    def record_queue(self, waiting_count: int, running_count: int) -> None:
        """Record the current numbers of waiting and running requests."""

    def record_tokens(self, token_count: int, elapsed_seconds: float, is_first: bool) -> None:
        """Record one request's new tokens, and the time since its arrival (if `is_first`) or its previous tokens."""

    def record_drafts(self, proposed_count: int, accepted_count: int) -> None:
        """Record the draft tokens of a finished request."""


class _Submission:
    """The event loop's state for one call of `AsyncEngine.submit`."""

    def __init__(self, request_count: int) -> None:
        self.loop = asyncio.get_running_loop()
        self.output_queue: asyncio.Queue[OutputBatch] = asyncio.Queue()
        self.unfinished_count = request_count

    async def iter_outputs(self) -> AsyncIterator[OutputBatch]:
        while self.unfinished_count or not self.output_queue.empty():
            yield await self.output_queue.get()


@dataclass
class _TrackedRequest:
    """The engine thread's state for one request."""

    submission: _Submission
    index: int
    cursor: OutputCursor
    previous_time: float  # of the request's arrival, and then of its latest token
    has_tokens: bool = False


class AsyncEngine:
    """An asyncio interface to `engine`, for one event loop. The engine thread runs inside its `with` block.

    The loop sends commands through a queue, and receives immutable `RequestOutput` deltas. At most `max_queue`
    requests may be unfinished at a time.
    """

    def __init__(self, engine: Engine, max_queue: int, stats: StatsRecorder) -> None:
        self.max_queue = max_queue
        self._engine = engine
        self._stats = stats
        self._command_queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_engine_loop, name="engine", daemon=True)
        self._submissions: set[_Submission] = set()  # used only by the event loop
        self._tracked_requests: dict[Request, _TrackedRequest] = {}  # used only by the engine thread

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._command_queue.put(None)
        self._thread.join()

    def check_capacity(self, request_count: int) -> None:
        """Raise `QueueFullError` if `request_count` more do not fit now, or `RegraftError` if they never can."""
        if request_count > self.max_queue:
            raise RegraftError(
                f"This request has {request_count:,} sequences (`n` for each prompt), and the limit `max_queue` is "
                f"{self.max_queue:,}. Send fewer at a time."
            )
        unfinished_count = sum(submission.unfinished_count for submission in self._submissions)
        if unfinished_count + request_count > self.max_queue:
            raise QueueFullError(f"The queue is full: it holds {self.max_queue:,} sequences. Try again.")

    @contextmanager
    def submit(
        self, requests: Sequence[Request], client: Hashable, arrival_time: float
    ) -> Iterator[AsyncIterator[OutputBatch]]:
        """Run `requests`, and yield an iterator over their outputs. Leaving the block aborts the unfinished ones.

        `arrival_time` is a value of `time.monotonic`. A request leaves the queue when it finishes, whether or not its
        outputs have been read, so a slow reader delays no other.
        """
        self.check_capacity(len(requests))
        for request in requests:
            self._engine.check_request(request)
        submission = _Submission(len(requests))
        self._submissions.add(submission)
        self._command_queue.put(partial(self._add_requests, requests, submission, client, arrival_time))
        try:
            yield submission.iter_outputs()
        finally:
            self._submissions.remove(submission)
            if submission.unfinished_count:
                self._command_queue.put(partial(self._abort_requests, requests))

    def _run_engine_loop(self) -> None:
        scheduler = self._engine.scheduler
        while True:
            self._stats.record_queue(scheduler.waiting_count, len(scheduler.running))
            if self._tracked_requests and self._command_queue.empty():
                self._run_step()
                continue
            command = self._command_queue.get()
            if command is None:
                self._abort_requests(list(self._tracked_requests))
                return
            command()

    def _add_requests(
        self, requests: Sequence[Request], submission: _Submission, client: Hashable, arrival_time: float
    ) -> None:
        for index, request in enumerate(requests):
            self._tracked_requests[request] = _TrackedRequest(submission, index, OutputCursor(request), arrival_time)
            self._engine.add_request(request, client)

    def _abort_requests(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._tracked_requests.pop(request, None)
        self._engine.abort_requests(requests)

    def _run_step(self) -> None:
        try:
            self._engine.step()
        except Exception as error:  # the engine has failed the running requests, and is ready for others
            logger.error("An engine step failed with %s.", type(error).__name__)  # its message may quote a prompt
        batches: dict[_Submission, OutputBatch] = {}
        with self._engine.lock:
            for request, tracked in list(self._tracked_requests.items()):
                output = tracked.cursor.read_output()
                if output is None:
                    continue
                batches.setdefault(tracked.submission, []).append((tracked.index, output))
                if isinstance(request, GenerationRequest):
                    self._record_stats(request, tracked, len(output.token_ids))
                if output.finish_reason:
                    del self._tracked_requests[request]
        if batches:
            loop = next(iter(batches)).loop
            loop.call_soon_threadsafe(_deliver_outputs, batches)

    def _record_stats(self, request: GenerationRequest, tracked: _TrackedRequest, token_count: int) -> None:
        if token_count:
            now = time.monotonic()
            self._stats.record_tokens(token_count, now - tracked.previous_time, is_first=not tracked.has_tokens)
            tracked.previous_time = now
            tracked.has_tokens = True
        if request.is_finished:
            self._stats.record_drafts(request.acceptance.proposed_count, request.acceptance.accepted_count)


def _deliver_outputs(batches: dict[_Submission, OutputBatch]) -> None:
    for submission, batch in batches.items():
        submission.unfinished_count -= sum(output.finish_reason is not None for _, output in batch)
        submission.output_queue.put_nowait(batch)
