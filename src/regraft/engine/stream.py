"""Incremental output of running requests."""

from collections.abc import Generator, Iterator
from contextlib import closing

from regraft.engine.engine import Engine
from regraft.engine.outputs import Completion, RequestOutput
from regraft.engine.request import GenerationRequest, Request


class OutputCursor:
    """Turns a request's progress into immutable `RequestOutput` deltas. Call it between steps, not during one."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._text_length = 0
        self._reasoning_length = 0
        self._token_count = 0
        self._logprob_count = 0

    def read_output(self) -> RequestOutput | None:
        """Return what is new since the previous call, or None if the request is unfinished and has no new token."""
        request = self.request
        if not request.is_finished and len(request.output_token_ids) == self._token_count:
            return None
        text = ""
        reasoning = ""
        if isinstance(request, GenerationRequest):
            detokenizer = request.detokenizer
            text = detokenizer.text[self._text_length : None if request.is_finished else detokenizer.stable_length]
            reasoning = detokenizer.reasoning_text[self._reasoning_length :]
        output = RequestOutput(
            text=text,
            reasoning_content=reasoning,
            token_ids=tuple(request.output_token_ids[self._token_count :]),
            logprobs=tuple(request.logprobs[self._logprob_count :]),
            finish_reason=request.finish_reason,
            error=str(request.error) if request.error else None,
        )
        self._text_length += len(text)
        self._reasoning_length += len(reasoning)
        self._token_count += len(output.token_ids)
        self._logprob_count += len(output.logprobs)
        return output


class CompletionStream(Iterator[str]):
    """Yields text deltas that concatenate to `completion.text`. Closing or dropping it aborts the request."""

    def __init__(self, engine: Engine, request: GenerationRequest) -> None:
        self._engine = engine
        self._request = request
        self._outputs = _iter_outputs(engine, request)

    def __next__(self) -> str:
        return next(output.text for output in self._outputs if output.text)

    def iter_outputs(self) -> Iterator[RequestOutput]:
        """Yield the remaining deltas whole, with their reasoning, token ids and finish reason."""
        return self._outputs

    def close(self) -> None:
        """Abort the request, and free its cache."""
        self._outputs.close()
        self._engine.abort_requests([self._request])  # closing a generator that never started runs none of its code

    @property
    def completion(self) -> Completion:
        """The whole result. Reading it generates whatever has not been iterated yet."""
        for _ in self:
            pass
        return self._request.get_completion()


def _iter_outputs(engine: Engine, request: GenerationRequest) -> Generator[RequestOutput]:
    cursor = OutputCursor(request)
    with closing(engine.iter_steps([request])) as steps:
        for _ in steps:
            with engine.lock:
                output = cursor.read_output()
            request.raise_if_failed()
            if output:
                yield output
