"""The engine behind every interface: continuous batching with speculative decoding."""

import threading
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import closing
from itertools import islice

import torch

from regraft.attention.kv_cache import BLOCK_SIZE, count_blocks
from regraft.engine.executor import Executor
from regraft.engine.graph_decoder import GraphDecoder, uses_triton
from regraft.engine.request import GenerationRequest, Request, ScoringRequest
from regraft.engine.sampling.sampler import Sampler
from regraft.engine.sampling.triton_sampler import create_triton_sampler
from regraft.engine.scheduler import Scheduler
from regraft.engine.spec_decode.proposer import DraftProposer
from regraft.runners.base import ModelRunner, SequenceState


class Engine:
    """Any thread may call it. Whichever thread runs a step advances the requests of all."""

    def __init__(
        self,
        runners: list[ModelRunner],
        cache_bytes: int,
        max_batch: int,
        context_length: int | None,
        is_replicated: bool = False,
    ) -> None:
        """If `is_replicated` is true, a forward pass is a collective, so every rank must run the same requests."""
        self.is_replicated = is_replicated
        num_blocks = cache_bytes // max(1, sum(runner.bytes_per_token for runner in runners)) // BLOCK_SIZE
        if context_length:
            num_blocks = min(num_blocks, (max_batch + 2) * count_blocks(context_length))
        self.max_batch = max_batch
        self.scheduler = Scheduler(runners, num_blocks, max_batch)
        self.lock = threading.RLock()  # held while requests change; hold it to read an unfinished request
        triton_sampler = create_triton_sampler(runners[0].device) if uses_triton(runners[0]) else None
        self._executor = Executor(self.scheduler, triton_sampler or Sampler())
        self._proposer = DraftProposer(self.scheduler, self._executor)
        self.graph_decoder = GraphDecoder.create(self.scheduler, self._executor) if triton_sampler else None

    def check_request(self, request: Request) -> None:
        """Raise if the request could never fit in the cache."""
        self.scheduler.admission.check_fits(request)

    def add_request(self, request: Request, client: Hashable = None) -> None:
        """Queue a request. The batch and the cache are shared evenly among different values of `client`."""
        with self.lock:
            self.scheduler.add_request(request, client)

    def abort_requests(self, requests: Iterable[Request]) -> None:
        """Stop the unfinished ones, and free their cache at once."""
        with self.lock:
            self.scheduler.abort_requests(requests)

    def step(self) -> None:
        """Advance the running requests. If it raises, they have failed and the engine is ready for others."""
        with self.lock, torch.inference_mode():
            try:
                self.scheduler.schedule()
                self._execute_step()
                self.scheduler.free_finished_requests()
            except BaseException:  # Ctrl-C too: the prefix cache may hold blocks that were never written
                self.scheduler.reset("The engine failed, or was interrupted, during a step.")
                if self.graph_decoder:
                    self.graph_decoder.reset()
                raise

    def _execute_step(self) -> None:
        running = self.scheduler.running
        draft_sequences: set[SequenceState] = set()
        if not (self.graph_decoder and self.graph_decoder.is_enabled):
            draft_sequences = self._proposer.propose()
        elif self.graph_decoder.try_decode():
            return
        sequences = self.scheduler.get_running_sequences()
        self._executor.execute_models(sequence for sequence in sequences if sequence not in draft_sequences)
        self._executor.sample_tokens([request for request in running if isinstance(request, GenerationRequest)])
        self._executor.score_tokens([request for request in running if isinstance(request, ScoringRequest)])

    def iter_steps[R: Request](self, requests: Iterable[R]) -> Generator[list[R]]:
        """Run `requests` as one client, and after each step yield those that it finished.

        At most `max_batch` are drawn from `requests` at a time. Closing the generator aborts the unfinished ones.
        """
        client = object()
        remaining = iter(requests)
        active: list[R] = []
        try:
            while True:
                for request in islice(remaining, self.max_batch - len(active)):
                    self.add_request(request, client)
                    active.append(request)
                if not active:
                    return
                with self.lock:
                    self.step()
                    finished = [request for request in active if request.is_finished]
                    active = [request for request in active if not request.is_finished]
                yield finished
        finally:
            self.abort_requests(active)

    def iter_finished[R: Request](self, requests: Iterable[R]) -> Generator[R]:
        """Run `requests`, and yield each as it finishes or fails."""
        with closing(self.iter_steps(requests)) as steps:
            for finished in steps:
                yield from finished

    def run_requests[R: Request](self, requests: list[R], on_finish: Callable[[], object] | None = None) -> list[R]:
        """Run `requests` to their end and return them. The first failure aborts the others, and is raised."""
        with closing(self.iter_finished(requests)) as finished:
            for request in finished:
                request.raise_if_failed()
                if on_finish:
                    on_finish()
        return requests
