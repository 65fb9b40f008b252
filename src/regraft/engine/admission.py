"""The scheduler's policy: which requests run in a step, and in which order their prompts are computed."""

from collections import Counter, deque
from collections.abc import Hashable

from regraft.attention.kv_cache import BLOCK_SIZE, count_blocks
from regraft.engine.request import Request
from regraft.errors import RegraftError
from regraft.runners.base import ModelRunner

_MAX_GROWTH_PER_STEP = 3 * BLOCK_SIZE  # tokens: a draft, its lookahead and the sampled tokens
_STARVATION_STEPS = 512  # after waiting this long for cache, a request is no longer overtaken
_PREFILL_AGING_TOKENS = 32  # each step since a client's request arrived counts as this many fewer prompt tokens


class AdmissionPolicy:
    """Max-min fairness among clients, over batch slots and cache blocks; first in, first out within a client.

    A request is charged only for the tokens that it can reach in the next step. When the running requests outgrow
    the cache, the newest request of the client that uses the most is preempted.
    """

    def __init__(self, num_blocks: int, max_batch: int, uses_static_batches: bool = False) -> None:
        self.num_blocks = num_blocks  # for each runner
        self.max_batch = max_batch
        self.waiting_count = 0
        self._uses_static_batches = uses_static_batches
        self._queues: dict[Hashable, deque[Request]] = {}  # by client

    def check_fits(self, request: Request) -> None:
        """Raise if the request, alone and at its maximum length, would not fit in the cache."""
        token_count = max(_count_required_blocks(request, request.max_new_tokens).values()) * BLOCK_SIZE
        if token_count > self.num_blocks * BLOCK_SIZE:
            raise RegraftError(
                f"This request may reach {token_count:,} tokens, but the cache holds {self.num_blocks * BLOCK_SIZE:,}. "
                "Lower `max_new_tokens` or raise `cache_gb`."
            )

    def enqueue(self, request: Request, at_front: bool = False) -> None:
        queue = self._queues.setdefault(request.client, deque())
        if at_front:
            queue.appendleft(request)
        else:
            queue.append(request)
        self.waiting_count += 1

    def remove(self, request: Request) -> None:
        """Remove the request from its queue, if it is in one."""
        queue = self._queues.get(request.client)
        if queue and request in queue:
            queue.remove(request)
            self.waiting_count -= 1
            if not queue:
                del self._queues[request.client]

    def select(self, running: list[Request], step: int) -> tuple[list[Request], list[Request]]:
        """Return the running requests to preempt, and the waiting requests to admit, which leave their queues."""
        if not self._queues and self._fits_at_max_length(running):
            return [], []
        usage = _Usage(running)
        while not usage.has_blocks_for(None, self.num_blocks):
            usage.remove_newest(max(usage.requests, key=lambda client: usage.blocks[client]))
        is_cache_exhausted = usage.request_count < len(running)
        if not is_cache_exhausted:
            self._admit_waiting(usage, step)
        selected = dict.fromkeys(request for requests in usage.requests.values() for request in requests)
        preempted = [request for request in reversed(running) if request not in selected]
        was_running = set(running)
        admitted = [request for request in selected if request not in was_running]
        return preempted, admitted

    def sort_for_prefill(self, running: list[Request], step: int) -> list[Request]:
        """Put clients with few uncomputed tokens first, so that a long prompt does not delay a short one."""
        if all(request.client == running[0].client for request in running):
            return running
        pending_tokens: Counter[Hashable] = Counter()
        first_steps: dict[Hashable, int] = {}
        for request in running:
            pending_tokens[request.client] += max(sequence.num_pending_tokens for sequence in request.sequences)
            first_steps.setdefault(request.client, request.queued_step)
        return sorted(
            running,
            key=lambda request: (
                pending_tokens[request.client] - _PREFILL_AGING_TOKENS * (step - first_steps[request.client])
            ),
        )

    def _fits_at_max_length(self, running: list[Request]) -> bool:
        """A cheap sufficient test that no preemption is needed."""
        token_count = sum(sequence.max_length + BLOCK_SIZE for request in running for sequence in request.sequences)
        return token_count <= self.num_blocks * BLOCK_SIZE

    def _admit_waiting(self, usage: _Usage, step: int) -> None:
        """Add waiting requests to `usage`, always for the client with the fewest running."""
        # A static batch is efficient only if many sequences start together.
        is_waiting_for_slots = self._uses_static_batches and 2 * usage.request_count > self.max_batch
        clients = [client for client in self._queues if not (is_waiting_for_slots and usage.count_requests(client))]
        admitted: set[Request] = set()
        while clients:
            client = min(clients, key=usage.count_requests)
            request = self._queues[client][0]
            if usage.request_count >= self.max_batch:
                largest_client = max(usage.requests, key=usage.count_requests)
                is_fair = usage.count_requests(largest_client) <= usage.count_requests(client) + 1
                if is_fair or usage.requests[largest_client][-1] in admitted:
                    return
                usage.remove_newest(largest_client)
            if self._free_blocks_for(request, usage, admitted, step):
                self.remove(request)
                usage.add(request)
                admitted.add(request)
                if client not in self._queues:
                    clients.remove(client)
            elif step - request.queued_step > _STARVATION_STEPS and not usage.count_requests(client):
                return
            else:
                clients.remove(client)

    def _free_blocks_for(self, request: Request, usage: _Usage, admitted: set[Request], step: int) -> bool:
        """Return whether the request fits, after preempting from clients that use over twice its client's blocks."""
        client_blocks = usage.blocks[request.client] + _count_step_blocks(request).total()
        while not usage.has_blocks_for(request, self.num_blocks):
            largest_client = max(usage.requests, key=lambda client: usage.blocks[client])
            newest = usage.requests[largest_client][-1]
            is_starved = step - newest.queued_step > _STARVATION_STEPS and usage.count_requests(largest_client) == 1
            if usage.blocks[largest_client] <= 2 * client_blocks or newest in admitted or is_starved:
                return False
            usage.remove_newest(largest_client)
        return True


class _Usage:
    """The batch slots and cache blocks that a set of requests needs in the next step."""

    def __init__(self, requests: list[Request]) -> None:
        self.request_count = 0
        self.requests: dict[Hashable, list[Request]] = {}  # by client, oldest first
        self.blocks: Counter[Hashable] = Counter()  # by client, summed over runners
        self._blocks_by_runner: Counter[ModelRunner] = Counter()
        for request in requests:
            self.add(request)

    def count_requests(self, client: Hashable) -> int:
        return len(self.requests.get(client, ()))

    def has_blocks_for(self, request: Request | None, num_blocks: int) -> bool:
        blocks = self._blocks_by_runner + _count_step_blocks(request) if request else self._blocks_by_runner
        return max(blocks.values(), default=0) <= num_blocks

    def add(self, request: Request) -> None:
        blocks = _count_step_blocks(request)
        self.request_count += 1
        self.requests.setdefault(request.client, []).append(request)
        self.blocks[request.client] += blocks.total()
        self._blocks_by_runner.update(blocks)

    def remove_newest(self, client: Hashable) -> None:
        blocks = _count_step_blocks(self.requests[client].pop())
        self.request_count -= 1
        self.blocks[client] -= blocks.total()
        self._blocks_by_runner.subtract(blocks)
        if not self.requests[client]:
            del self.requests[client]


def _count_step_blocks(request: Request) -> Counter[ModelRunner]:
    new_token_count = len(request.output_token_ids) + len(request.forced_token_ids) + _MAX_GROWTH_PER_STEP
    return _count_required_blocks(request, min(new_token_count, request.max_new_tokens))


def _count_required_blocks(request: Request, new_token_count: int) -> Counter[ModelRunner]:
    """Return an upper bound for each runner: blocks that the request shares with others are counted too."""
    blocks: Counter[ModelRunner] = Counter()
    for model_input in request.inputs:
        blocks[model_input.runner] += count_blocks(len(model_input.prompt_token_ids) + new_token_count)
    return blocks
