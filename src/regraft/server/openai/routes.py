"""/v1/completions, /v1/chat/completions and /v1/top_logprobs.

Work that grows with a request's size (parsing, tokenizing, compiling a grammar) runs on worker threads.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

from fastapi import APIRouter, Response
from pydantic_core import to_json

from regraft.engine.async_engine import AsyncEngine, OutputBatch
from regraft.engine.request import GenerationRequest, Request
from regraft.engine.sampling.grammar import get_grammar_compiler
from regraft.engine.sampling_params import SamplingParams
from regraft.errors import RegraftError
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.prompt_encoder import EncodedPrompt
from regraft.proxy.runtime import ProxyRuntime
from regraft.server.api_docs import describe_route
from regraft.server.errors import APIError
from regraft.server.middleware import Context, RequestContext
from regraft.server.openai.choices import ChatChoiceFormatter, CompletionChoiceFormatter, CompletionPrompt
from regraft.server.openai.logprobs import LogprobFormatter, format_position_logprobs
from regraft.server.openai.responses import ResponseWriter, collect_outputs
from regraft.server.openai.tools import ChatInput, prepare_chat_input
from regraft.server.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
    CompletionRequest,
    CompletionResponse,
    GenerationBody,
    ResponseHeader,
    TopLogprobsRequest,
    TopLogprobsResponse,
)

logger = logging.getLogger(__name__)


class GenerationService:
    """The generation routes, for runtimes that share the base and the engine of `engine`."""

    def __init__(self, runtimes: Mapping[str, ProxyRuntime], engine: AsyncEngine) -> None:
        self._runtimes = runtimes
        self._engine = engine
        self._logprob_formatter = LogprobFormatter(next(iter(runtimes.values())).ensemble.base.tokenizer)
        for runtime in runtimes.values():
            _load_grammar_compiler(runtime.ensemble)
        self.router = APIRouter(prefix="/v1")
        chat_description = describe_route(ChatCompletionRequest, ChatCompletionResponse, can_stream=True)
        self.router.post("/chat/completions", **chat_description)(self.create_chat_completion)
        completion_description = describe_route(CompletionRequest, CompletionResponse, can_stream=True)
        self.router.post("/completions", **completion_description)(self.create_completion)
        top_logprobs_description = describe_route(TopLogprobsRequest, TopLogprobsResponse)
        self.router.post("/top_logprobs", **top_logprobs_description)(self.compute_top_logprobs)

    async def create_chat_completion(self, context: Context) -> Response:
        """Answer a conversation."""
        body = await asyncio.to_thread(ChatCompletionRequest.from_json, context.body)
        runtime = self._get_runtime(body.model)
        self._engine.check_capacity(body.n)

        def create_requests() -> tuple[ChatInput, list[GenerationRequest]]:
            chat = prepare_chat_input(body, runtime.ensemble)
            return chat, _create_requests(runtime, [chat.prompt], chat.params, body.n)

        chat, requests = await asyncio.to_thread(create_requests)
        header = ResponseHeader(
            id=f"chatcmpl-{uuid.uuid4().hex}",
            object="chat.completion.chunk" if body.stream else "chat.completion",
            created=int(time.time()),
            model=body.model,
        )
        logprob_formatter = self._logprob_formatter if body.logprobs else None
        formatters = [ChatChoiceFormatter(body.stream, logprob_formatter, chat.create_parser()) for _ in requests]
        writer = ResponseWriter(header, formatters, len(chat.prompt.token_ids[0]))
        return await self._create_response(context, body, requests, writer)

    async def create_completion(self, context: Context) -> Response:
        """Continue one or more prompts."""
        body = await asyncio.to_thread(CompletionRequest.from_json, context.body)
        runtime = self._get_runtime(body.model)
        inputs = body.get_prompts()
        self._engine.check_capacity(len(inputs) * body.n)

        def create_requests() -> tuple[list[CompletionPrompt], list[GenerationRequest]]:
            encoded_prompts = []
            prompts = []
            for prompt in inputs:
                if isinstance(prompt, str):
                    encoded = runtime.ensemble.encoder.encode_text(prompt)
                    text = prompt
                else:
                    encoded = runtime.ensemble.encoder.encode_token_ids(prompt)
                    text = runtime.ensemble.base.tokenizer.decode(prompt)
                encoded_prompts.append(encoded)
                prompts.append(CompletionPrompt(text, encoded.token_ids[0]))
            return prompts, _create_requests(runtime, encoded_prompts, body.to_sampling_params(), body.n)

        prompts, requests = await asyncio.to_thread(create_requests)
        if body.echo and body.logprobs is not None:
            prompts = await self._score_prompts(context, body, prompts)  # generation then hits the prefix cache
        header = ResponseHeader(
            id=f"cmpl-{uuid.uuid4().hex}", object="text_completion", created=int(time.time()), model=body.model
        )
        logprob_formatter = None if body.logprobs is None else self._logprob_formatter
        formatters = [
            CompletionChoiceFormatter(prompt, body.echo, logprob_formatter) for prompt in prompts for _ in range(body.n)
        ]
        writer = ResponseWriter(header, formatters, sum(len(prompt.token_ids) for prompt in prompts))
        return await self._create_response(context, body, requests, writer)

    async def compute_top_logprobs(self, context: Context) -> Response:
        """Return the most likely tokens after each of a prompt's last positions."""
        body = await asyncio.to_thread(TopLogprobsRequest.from_json, context.body)
        runtime = self._get_runtime(body.model)
        self._engine.check_capacity(1)
        encoder = runtime.ensemble.encoder

        def create_request() -> tuple[int, Request]:
            prompt = body.prompt
            token_ids = encoder.encode_text(prompt).token_ids[0] if isinstance(prompt, str) else prompt
            if body.positions > len(token_ids):
                raise RegraftError(f"`positions` is {body.positions:,}, and `prompt` has {len(token_ids):,} tokens.")
            prefix_length = len(token_ids) - body.positions + 1
            prefix = encoder.encode_token_ids(token_ids[:prefix_length])
            targets = [*token_ids[prefix_length:], token_ids[-1]]  # the last target is a placeholder
            return len(token_ids), runtime.create_scoring_request(prefix, targets, top_logprob_count=body.top_k)

        token_count, request = await asyncio.to_thread(create_request)
        [output] = await collect_outputs(self._submit(context, [request]), 1)

        def create_response() -> Response:
            positions = [format_position_logprobs(entry) for entry in output.logprobs]
            content = to_json(TopLogprobsResponse(data=positions, prompt_tokens=token_count))
            return Response(content, media_type="application/json")

        return await asyncio.to_thread(create_response)

    def _get_runtime(self, name: str) -> ProxyRuntime:
        if name not in self._runtimes:
            message = f"`model` is {name!r}, which isn't loaded. Use {', '.join(self._runtimes)}."
            raise APIError(message, 404, "model_not_found")
        return self._runtimes[name]

    async def _score_prompts(
        self, context: RequestContext, body: CompletionRequest, prompts: list[CompletionPrompt]
    ) -> list[CompletionPrompt]:
        """Return `prompts` with the steered log-probability of each token."""
        runtime = self._runtimes[body.model]

        def create_request(prompt: CompletionPrompt) -> Request:
            first_token = runtime.ensemble.encoder.encode_token_ids(prompt.token_ids[:1])
            return runtime.create_scoring_request(
                first_token, prompt.token_ids[1:], body.alpha, top_logprob_count=body.logprobs
            )

        requests = await asyncio.to_thread(list, map(create_request, prompts))
        outputs = await collect_outputs(self._submit(context, requests), len(requests))
        scored_prompts = []
        for prompt, output in zip(prompts, outputs, strict=True):
            logprobs = await asyncio.to_thread(
                self._logprob_formatter.format_prompt, prompt.token_ids[0], output.logprobs
            )
            scored_prompts.append(replace(prompt, logprobs=logprobs))
        return scored_prompts

    async def _create_response(
        self, context: RequestContext, body: GenerationBody, requests: list[GenerationRequest], writer: ResponseWriter
    ) -> Response:
        has_logprobs = requests[0].params.logprobs is not None
        batches = self._submit(context, requests)
        if body.stream:
            return writer.create_event_stream(batches, bool(body.stream_options.get("include_usage")))
        return await writer.create_json_response(batches, has_logprobs)

    def _submit(self, context: RequestContext, requests: Sequence[Request]) -> AsyncIterator[OutputBatch]:
        """Run `requests` until they finish or the client disconnects."""
        return context.exit_stack.enter_context(self._engine.submit(requests, context, context.arrival_time))


def _load_grammar_compiler(ensemble: Ensemble) -> None:
    """Index the vocabulary before serving, because llguidance holds the GIL while it does so."""
    try:
        get_grammar_compiler(ensemble.base.tokenizer, ensemble.vocabulary)
    except RegraftError as error:
        logger.warning("%s Requests with a constraint or tools will be refused.", error)


def _create_requests(
    runtime: ProxyRuntime, prompts: list[EncodedPrompt], params: SamplingParams, sample_count: int
) -> list[GenerationRequest]:
    return [
        runtime.create_generation_request(prompt, params, sample_index)
        for prompt in prompts
        for sample_index in range(sample_count)
    ]
