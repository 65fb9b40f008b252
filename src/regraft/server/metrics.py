"""The Prometheus metrics of /metrics."""

import time
from collections import deque

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_THROUGHPUT_WINDOW_SECONDS = 10.0
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)  # seconds


class Metrics:
    """One server's registry. It is the `StatsRecorder` of the server's `AsyncEngine`."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self.classified_texts = Counter("regraft_classified_texts", "Texts classified.", registry=registry)
        self._generated_tokens = Counter("regraft_generated_tokens", "Tokens generated.", registry=registry)
        self._queue_depth = Gauge("regraft_queue_depth", "Sequences waiting for the batch.", registry=registry)
        self._running_sequences = Gauge("regraft_running_sequences", "Sequences in the batch.", registry=registry)
        self._time_to_first_token = Histogram(
            "regraft_time_to_first_token_seconds",
            "Time from a request's arrival to the first token of each of its sequences.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self._inter_token_latency = Histogram(
            "regraft_inter_token_latency_seconds",
            "Time between a sequence's tokens. A step that yields several is divided evenly among them.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )

        self._recent_token_counts: deque[tuple[float, int]] = deque()  # with their times
        throughput = Gauge("regraft_tokens_per_second", "Mean over the last ten seconds.", registry=registry)
        throughput.set_function(self._compute_throughput)

        self._proposed_count = 0
        self._accepted_count = 0
        acceptance = Gauge("regraft_draft_acceptance", "Fraction of draft tokens accepted.", registry=registry)
        acceptance.set_function(lambda: self._accepted_count / max(1, self._proposed_count))

    def record_queue(self, waiting_count: int, running_count: int) -> None:
        """Set the gauges of waiting and running sequences."""
        self._queue_depth.set(waiting_count)
        self._running_sequences.set(running_count)

    def record_tokens(self, token_count: int, elapsed_seconds: float, is_first: bool) -> None:
        """Update the token counter, the throughput window and one of the latency histograms."""
        self._generated_tokens.inc(token_count)
        if is_first:
            self._time_to_first_token.observe(elapsed_seconds)
        else:
            for _ in range(token_count):
                self._inter_token_latency.observe(elapsed_seconds / token_count)
        now = time.monotonic()
        self._recent_token_counts.append((now, token_count))
        while self._recent_token_counts[0][0] < now - _THROUGHPUT_WINDOW_SECONDS:
            self._recent_token_counts.popleft()

    def record_drafts(self, proposed_count: int, accepted_count: int) -> None:
        """Update the draft acceptance rate."""
        self._proposed_count += proposed_count
        self._accepted_count += accepted_count

    def _compute_throughput(self) -> float:
        start_time = time.monotonic() - _THROUGHPUT_WINDOW_SECONDS
        recent_counts = self._recent_token_counts.copy()  # the engine thread appends to the original
        return sum(count for timestamp, count in recent_counts if timestamp >= start_time) / _THROUGHPUT_WINDOW_SECONDS
