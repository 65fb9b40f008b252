"""Captures functions as CUDA graphs, which launch their hundreds of kernels at once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

GraphFunction = Callable[[], list[Tensor]]


class CUDAGraphRecorder:
    """Captures graphs that share one memory pool, so they must be replayed one at a time.

    On a CPU, where Triton's interpreter runs the kernels, functions run eagerly and sequentially.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams: list[torch.cuda.Stream] = []
        self._memory_pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def capture(self, function: GraphFunction) -> GraphFunction:
        """Return a function that replays `function`, and returns the same tensors with new contents each time.

        `function` must read its inputs from fixed tensors, and be idempotent. Raises AssertionError if the first
        output of a replay differs from that of an eager call.
        """
        if self._device.type != "cuda":
            return function
        stream = self._get_stream(0)
        stream.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            expected = function()[0]  # also compiles the kernels, which cannot happen during the capture
            # `torch.cuda.graph` would also collect garbage and empty the allocator's cache, which takes longer.
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                outputs = function()
            finally:
                graph.capture_end()
            graph.replay()
            torch.testing.assert_close(outputs[0], expected, rtol=1e-3, atol=1e-3, equal_nan=True)

        def replay() -> list[Tensor]:
            graph.replay()
            return outputs

        return replay

    def run_concurrently(self, functions: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
        """Run each function on a stream of its own. In a graph, they become parallel branches."""
        if self._device.type != "cuda":
            return [function() for function in functions]
        current_stream = torch.cuda.current_stream()
        side_streams = [self._get_stream(index) for index in range(1, len(functions))]
        for stream in side_streams:
            stream.wait_stream(current_stream)
        outputs = [functions[0]()]
        for stream, function in zip(side_streams, functions[1:], strict=True):
            with torch.cuda.stream(stream):
                outputs.append(function())
            current_stream.wait_stream(stream)
        return outputs

    def _get_stream(self, index: int) -> torch.cuda.Stream:
        while len(self._streams) <= index:
            self._streams.append(torch.cuda.Stream(self._device))
        return self._streams[index]
