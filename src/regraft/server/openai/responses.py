"""Sends the outputs of running requests as one JSON document, or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from fastapi import Response
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse, format_sse_event
from pydantic_core import to_json

from regraft.engine.async_engine import OutputBatch
from regraft.engine.outputs import RequestOutput
from regraft.server.errors import APIError
from regraft.server.openai.choices import ChoiceFormatter
from regraft.server.protocol import ResponseHeader, Usage

_WRITE_BYTES = 1 << 16  # a stream's events are buffered up to this size, or to the end of a step's outputs
# Serializing holds the GIL, which the engine thread needs after every operation, so it pauses between choices.
_SERIALIZATION_PAUSE_RATIO = 2


@dataclass(frozen=True)
class ResponseWriter:
    """The response to one HTTP request, with one formatter for each engine request."""

    header: ResponseHeader
    formatters: Sequence[ChoiceFormatter]
    prompt_token_count: int

    async def create_json_response(self, batches: AsyncIterator[OutputBatch], has_logprobs: bool) -> Response:
        """Wait for all requests to finish, and return the whole response."""
        outputs = await collect_outputs(batches, len(self.formatters))
        usage = self._create_usage(sum(len(output.token_ids) for output in outputs))
        if has_logprobs:
            return StreamingResponse(self._iter_json_parts(outputs, usage), media_type="application/json")
        choices = [self.formatters[index].format_output(index, output) for index, output in enumerate(outputs)]
        return Response(to_json({**self.header, "choices": choices, "usage": usage}), media_type="application/json")

    def create_event_stream(self, batches: AsyncIterator[OutputBatch], include_usage: bool) -> Response:
        """Return a response with one event for each output."""
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return EventSourceResponse(self._iter_events(batches, include_usage), headers=headers)

    async def _iter_json_parts(self, outputs: list[RequestOutput], usage: Usage) -> AsyncIterator[bytes]:
        """Serialize one choice at a time on a worker thread, since log-probabilities can take hundreds of megabytes."""

        def serialize_choice(index: int) -> bytes:
            return to_json(self.formatters[index].format_output(index, outputs[index]))

        yield to_json({**self.header, "usage": usage}).removesuffix(b"}") + b',"choices":['
        for index in range(len(outputs)):
            separator = b"," if index else b""
            start_time = time.perf_counter()
            content = await asyncio.to_thread(serialize_choice, index)
            duration = time.perf_counter() - start_time
            yield separator + content
            if index + 1 < len(outputs):
                await asyncio.sleep(_SERIALIZATION_PAUSE_RATIO * duration)
        yield b"]}"

    async def _iter_events(self, batches: AsyncIterator[OutputBatch], include_usage: bool) -> AsyncIterator[bytes]:
        completion_token_count = 0
        buffer = b""
        try:
            async for batch in batches:
                for position, (index, output) in enumerate(batch, 1):
                    _raise_if_failed(output)
                    completion_token_count += len(output.token_ids)
                    buffer += self._format_event(choices=[self.formatters[index].format_output(index, output)])
                    if position == len(batch) or len(buffer) >= _WRITE_BYTES:
                        yield buffer
                        buffer = b""
                        await asyncio.sleep(0)  # neither a queue with items nor a fast client suspends this task
            if include_usage:
                buffer += self._format_event(choices=[], usage=self._create_usage(completion_token_count))
        except APIError as error:
            buffer += format_sse_event(data_str=error.to_json())
        yield buffer + format_sse_event(data_str="[DONE]")

    def _format_event(self, **fields: object) -> bytes:
        return format_sse_event(data_str=to_json({**self.header, **fields}).decode())

    def _create_usage(self, completion_token_count: int) -> Usage:
        return Usage(
            prompt_tokens=self.prompt_token_count,
            completion_tokens=completion_token_count,
            total_tokens=self.prompt_token_count + completion_token_count,
        )


async def collect_outputs(batches: AsyncIterator[OutputBatch], request_count: int) -> list[RequestOutput]:
    """Return one merged output for each request. Raise `APIError` as soon as one of them fails."""
    deltas: list[list[RequestOutput]] = [[] for _ in range(request_count)]
    merged_outputs: dict[int, RequestOutput] = {}
    async for batch in batches:
        for index, output in batch:
            _raise_if_failed(output)
            deltas[index].append(output)
            if output.finish_reason:
                merged_outputs[index] = _merge_outputs(deltas[index])
                deltas[index].clear()
    return [merged_outputs[index] for index in range(request_count)]


def _merge_outputs(outputs: list[RequestOutput]) -> RequestOutput:
    return RequestOutput(
        text="".join(output.text for output in outputs),
        reasoning_content="".join(output.reasoning_content for output in outputs),
        token_ids=tuple(token_id for output in outputs for token_id in output.token_ids),
        logprobs=tuple(entry for output in outputs for entry in output.logprobs),
        finish_reason=outputs[-1].finish_reason,
    )


def _raise_if_failed(output: RequestOutput) -> None:
    if output.error:
        raise APIError(output.error, 500)
