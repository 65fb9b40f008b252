"""/classify and /overlays. Concurrent requests share batches, and take turns by their number of tokens."""

import asyncio
import heapq
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
from fastapi import APIRouter, Response
from numpy.typing import NDArray
from pydantic_core import to_json
from scipy.special import softmax

from regraft.domain.classifier.model import Classifier
from regraft.domain.overlay.model import Overlay
from regraft.engine.async_engine import QueueFullError
from regraft.server.api_docs import describe_route
from regraft.server.errors import APIError
from regraft.server.metrics import Metrics
from regraft.server.middleware import Context
from regraft.server.protocol import Classification, ClassifyRequest, ClassifyResponse, OverlayList, SentencePair

# A batch ends with the window that reaches this many tokens. A new request waits for at most one batch.
_CPU_BATCH_TOKENS = 1024
_ACCELERATOR_BATCH_TOKENS = 16384
_LARGE_BODY_BYTES = 1 << 18  # larger requests are tokenized one at a time, so that they can't occupy every core

type Window = list[int]  # one model input; a long text has many


@dataclass(eq=False)
class _Job:
    """The windows of one request."""

    windows: Sequence[Window]
    overlay: Overlay | None
    virtual_time: int  # the scheduler's virtual time when the job arrived, plus its scheduled tokens
    result: asyncio.Future[NDArray[np.float32]] = field(default_factory=asyncio.Future)  # [windows, classes]
    logits: list[NDArray[np.float32]] = field(default_factory=list)
    scheduled_count: int = 0

    def get_finish_time(self) -> int:
        """Return the job's virtual time after its next window."""
        return self.virtual_time + len(self.windows[self.scheduled_count])

    def __lt__(self, other: _Job) -> bool:
        return self.get_finish_time() < other.get_finish_time()


class WindowScheduler:
    """Fair queuing over windows: each request gets an equal number of tokens, whatever the length of its texts."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._batch_tokens = _CPU_BATCH_TOKENS if classifier.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
        self._heap: list[_Job] = []  # the jobs that have unscheduled windows
        self._has_jobs = asyncio.Event()
        self._virtual_time = 0

    async def compute_logits(self, windows: Sequence[Window], overlay: Overlay | None) -> NDArray[np.float32]:
        """Return logits of shape [windows, classes]. Cancelling the call drops the unscheduled windows."""
        job = _Job(windows, overlay, self._virtual_time)
        heapq.heappush(self._heap, job)
        self._has_jobs.set()
        return await job.result

    async def run_batches(self) -> None:
        """Run until cancelled."""
        # Each thread that runs a model keeps its own kernels and workers, so one thread runs all batches.
        with ThreadPoolExecutor(1, "classifier") as executor:
            while True:
                await self._has_jobs.wait()
                batch = self._schedule_batch()
                if batch:
                    await self._execute_batch(batch, executor)
                else:
                    self._has_jobs.clear()

    def _schedule_batch(self) -> dict[_Job, list[Window]]:
        batch: dict[_Job, list[Window]] = {}
        token_count = 0
        while self._heap and token_count < self._batch_tokens:
            job = heapq.heappop(self._heap)
            if job.result.done():  # it has failed, or its client has disconnected
                continue
            window = job.windows[job.scheduled_count]
            batch.setdefault(job, []).append(window)
            token_count += len(window)
            self._virtual_time = max(self._virtual_time, job.virtual_time)
            job.virtual_time += len(window)
            job.scheduled_count += 1
            if job.scheduled_count < len(job.windows):
                heapq.heappush(self._heap, job)
        return batch

    async def _execute_batch(self, batch: dict[_Job, list[Window]], executor: ThreadPoolExecutor) -> None:
        windows = [window for job_windows in batch.values() for window in job_windows]
        overlays = [job.overlay for job, job_windows in batch.items() for _ in job_windows]
        try:
            logits = await asyncio.wrap_future(
                executor.submit(self._classifier.compute_window_logits, windows, overlays)
            )
        except Exception as error:
            for job, job_windows in batch.items():
                if len(batch) > 1:  # retry each job alone, so that only the one at fault fails
                    await self._execute_batch({job: job_windows}, executor)
                elif not job.result.done():
                    job.result.set_exception(APIError(str(APIError.from_exception(error)), 500))
            return
        start = 0
        for job, job_windows in batch.items():
            job.logits.append(logits[start : start + len(job_windows)])
            start += len(job_windows)
            if job.scheduled_count == len(job.windows) and not job.result.done():
                job.result.set_result(np.concatenate(job.logits))


class ClassificationService:
    """The routes of one classifier. `scheduler.run_batches` must be running."""

    def __init__(
        self, classifier: Classifier, overlays: Mapping[str, Overlay], metrics: Metrics, max_queue: int
    ) -> None:
        self.scheduler = WindowScheduler(classifier)
        self._classifier = classifier
        self._overlays = {name: classifier.prepare_overlay(overlay) for name, overlay in overlays.items()}
        self._metrics = metrics
        self._max_queue = max_queue
        self._request_count = 0
        self._large_request_lock = asyncio.Lock()
        self.router = APIRouter()
        self.router.post("/classify", **describe_route(ClassifyRequest, ClassifyResponse))(self.classify_texts)
        self.router.get("/overlays")(self.list_overlays)

    async def list_overlays(self) -> OverlayList:
        """List the classifier's labels and overlays."""
        return OverlayList(labels=self._classifier.labels, overlays=list(self._overlays))

    async def classify_texts(self, context: Context) -> Response:
        """Return a label and class probabilities for each text."""
        if self._request_count >= self._max_queue:
            raise QueueFullError(f"The queue is full: it holds {self._max_queue:,} requests. Try again.")
        self._request_count += 1
        try:
            body = await asyncio.to_thread(ClassifyRequest.from_json, context.body)
            is_large = len(context.body) > _LARGE_BODY_BYTES
            logits = await self._compute_text_logits(body.input, self._get_overlay(body.overlay), is_large)
        finally:
            self._request_count -= 1
        self._metrics.classified_texts.inc(len(body.input))
        content = await asyncio.to_thread(self._serialize_response, body.overlay, logits)
        return Response(content, media_type="application/json")

    def _get_overlay(self, name: str | None) -> Overlay | None:
        if name is None:
            return None
        if name not in self._overlays:
            raise APIError(f"`overlay` is {name!r}, which isn't loaded. Loaded overlays: {list(self._overlays)}.", 404)
        return self._overlays[name]

    async def _compute_text_logits(
        self, texts: list[str | SentencePair], overlay: Overlay | None, is_large: bool
    ) -> list[NDArray[np.float32]]:
        """Return the mean logits over the windows of each text. Equal texts are computed once."""
        if not texts:
            return []
        keys = [text if isinstance(text, str) else (text["text"], text["text_pair"]) for text in texts]
        distinct_keys = list(dict.fromkeys(keys))
        async with self._large_request_lock if is_large else nullcontext():
            encoded_texts = await asyncio.to_thread(self._classifier.encode, distinct_keys)
        # Sorted by length, so that a batch needs little padding.
        sorted_items = sorted(zip(distinct_keys, encoded_texts, strict=True), key=lambda item: len(item[1]))
        windows = [window for _, encoded in sorted_items for window in encoded.windows]
        window_logits = await self.scheduler.compute_logits(windows, overlay)
        logits_by_key = {}
        start = 0
        for key, encoded in sorted_items:
            logits_by_key[key] = window_logits[start : start + len(encoded.windows)].mean(0)
            start += len(encoded.windows)
        return [logits_by_key[key] for key in keys]

    def _serialize_response(self, overlay_name: str | None, text_logits: list[NDArray[np.float32]]) -> bytes:
        labels = self._classifier.labels
        data = []
        for index, logits in enumerate(text_logits):
            probabilities = dict(zip(labels, softmax(logits).tolist(), strict=True))
            data.append(Classification(index=index, label=labels[logits.argmax()], probabilities=probabilities))
        return to_json(ClassifyResponse(object="list", overlay=overlay_name, data=data))
