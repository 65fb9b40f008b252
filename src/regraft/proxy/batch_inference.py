"""Reads a table of prompts, and completes it as a resumable job that streams its rows."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from regraft.data.columns import HISTORY, PROMPT, SYSTEM, TOOLS
from regraft.data.file_job import open_file_job
from regraft.data.reader import Record, read_records
from regraft.data.source import DataInput, as_source
from regraft.distributed.collectives import all_gather_objects
from regraft.engine.config import EngineConfig
from regraft.engine.engine import Engine
from regraft.engine.outputs import Completion
from regraft.engine.request import GenerationRequest
from regraft.engine.sampling_params import SamplingParams
from regraft.errors import RegraftError, add_error_location
from regraft.progress import track_progress
from regraft.proxy.dataset import build_conversation
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.prompt_encoder import EncodedPrompt, PromptEncoder, Template, TemplateKwargs
from regraft.proxy.runtime import ProxyRuntime
from regraft.storage.hashing import hash_values
from regraft.storage.result_cache import ResultCache
from regraft.storage.resumable import fill_cache
from regraft.tokenization.conversation import Tools

_OUTPUT_COLUMNS = ("completion", "finish_reason", "reasoning_content", "logprobs", "top_logprobs")


@dataclass(frozen=True)
class PromptTable:
    """A table with a prompt or a conversation in each row. A final assistant message is a reference, and is removed.

    Attributes:
        data: A file, a hub data set or an in-memory table.
        is_chat: Whether a text is a user message. If false, the models receive it unchanged.
        system: The system message, in place of a row's "system" column.
        tools: The tool definitions, in place of a row's "tools" column.
        prefill: The text with which every reply begins.
    """

    data: DataInput
    is_chat: bool
    system: str | None = None
    tools: Tools | None = None
    prefill: str | None = None

    def read_records(self) -> Iterator[Record]:
        """Stream the rows. Empty rows of an in-memory table are errors, so that results line up with its rows."""
        source = as_source(self.data)
        return read_records(source, [PROMPT, SYSTEM, HISTORY, TOOLS], "test", skip_empty_rows=source.table is None)

    def encode_record(
        self,
        record: Record,
        encoder: PromptEncoder,
        template: Template = None,
        chat_template_kwargs: TemplateKwargs | None = None,
    ) -> EncodedPrompt:
        """Encode one row. An error names its location."""
        prompt, row_system, history, row_tools = record.values
        with add_error_location(record.location):
            if isinstance(prompt, str) and not self.is_chat:
                return encoder.encode_text(prompt)
            messages = list(build_conversation(prompt, None if self.system else row_system, history))
            if messages[-1]["role"] == "assistant":
                messages.pop()
            if self.system:
                messages.insert(0, {"role": "system", "content": self.system})
            if self.prefill:
                messages.append({"role": "assistant", "content": self.prefill})
            tools = self.tools or row_tools
            return encoder.encode_chat(messages, template, chat_template_kwargs=chat_template_kwargs, tools=tools)


class _DeferredRequest(NamedTuple):
    """A generation request that is created only if the cache has no result for it."""

    key: str
    location: str  # names the input row in an error
    create_request: Callable[[], GenerationRequest]


def complete_table(
    table: PromptTable,
    ensemble: Ensemble,
    params: SamplingParams,
    config: EngineConfig,
    *,
    output: Path | None,
    overwrite: bool,
    show_row: Callable[[dict[str, Any]], object],
) -> None:
    """Write the rows of `table` with their completions to `output`, or pass each to `show_row` if it is None.

    Every row is checked before the weights load. After an interruption, the same call computes only the missing rows.
    """
    with open_file_job(output, overwrite=overwrite, inputs=[table.data, *ensemble.checkpoints]) as job:
        for record in job.scan(table.read_records()):
            table.encode_record(record, ensemble.encoder)
        job.add_columns(_OUTPUT_COLUMNS)
        runtime = ProxyRuntime.load(ensemble, config)
        requests = (request for _, request in _iter_requests(table, runtime, params))
        with track_progress("Generating", job.row_count) as progress:
            _fill_completion_cache(job.cache, runtime.engine, requests, progress.advance)
        job.finish(lambda: _iter_results(_iter_requests(table, runtime, params), job.cache), show_row)


def _iter_requests(
    table: PromptTable, runtime: ProxyRuntime, params: SamplingParams
) -> Iterator[tuple[Record, _DeferredRequest]]:
    """Yield each row's request. When sampling, each repetition of a prompt is an independent sample."""
    sample_counts: Counter[str] = Counter()
    for record in table.read_records():
        prompt = table.encode_record(record, runtime.ensemble.encoder)
        prompt_key = runtime.get_cache_key(prompt, params)
        sample_index = sample_counts[prompt_key]
        if params.temperature:
            sample_counts[prompt_key] += 1
        create_request = partial(runtime.create_generation_request, prompt, params, sample_index)
        yield record, _DeferredRequest(hash_values(prompt_key, sample_index), record.location, create_request)


def _fill_completion_cache(
    cache: ResultCache, engine: Engine, requests: Iterable[_DeferredRequest], on_finish: Callable[[], object]
) -> None:
    """Generate the completions that `cache` lacks, and call `on_finish` once for each of `requests`.

    A failed request stops no other. The first failure is raised after the remaining results are stored.
    """
    running: dict[GenerationRequest, _DeferredRequest] = {}
    failures: list[str] = []

    def create_requests(missing: Iterator[tuple[str, _DeferredRequest]]) -> Iterator[GenerationRequest]:
        for _, deferred in missing:
            try:
                request = deferred.create_request()
            except RegraftError as error:
                failures.append(f"{deferred.location}: {error}")
                on_finish()
                continue
            running[request] = deferred
            yield request

    def generate_completions(missing: Iterator[tuple[str, _DeferredRequest]]) -> Generator[tuple[str, object]]:
        with closing(engine.iter_finished(create_requests(missing))) as finished_requests:
            for request in finished_requests:
                deferred = running.pop(request)
                if request.error:
                    failures.append(f"{deferred.location}: {request.error}")
                else:
                    yield deferred.key, request.get_completion().to_dict()
                on_finish()

    keyed_requests = ((deferred.key, deferred) for deferred in requests)
    with ExitStack() as stack:  # closing the generator aborts its requests if storing a result raises
        fill_cache(
            cache,
            keyed_requests,
            lambda missing: stack.enter_context(closing(generate_completions(missing))),
            on_skip=lambda _: on_finish(),
            is_replicated=engine.is_replicated,
        )
    all_failures = failures if engine.is_replicated else all_gather_objects(failures)
    if all_failures:
        raise RegraftError(f"{all_failures[0]} ({len(all_failures):,} failed; the other results are cached.)")


def _iter_results(
    requests: Iterable[tuple[Record, _DeferredRequest]], cache: ResultCache
) -> Iterator[tuple[Record, dict[str, object] | None]]:
    for record, request in requests:
        stored_fields = cache.get(request.key)
        yield record, None if stored_fields is None else _get_output_fields(Completion.from_dict(stored_fields))


def _get_output_fields(completion: Completion) -> dict[str, object]:
    fields: dict[str, object] = {"completion": completion.text, "finish_reason": completion.finish_reason}
    if completion.reasoning_content is not None:
        fields["reasoning_content"] = completion.reasoning_content
    if completion.logprobs is not None:
        fields["logprobs"] = completion.logprobs
    if completion.top_logprobs is not None:
        fields["top_logprobs"] = [
            [{"token_id": token_id, "logprob": logprob} for token_id, logprob in alternatives.items()]
            for alternatives in completion.top_logprobs
        ]
    return fields
