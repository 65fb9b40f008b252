"""The public class of proxy tuning."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypedDict, Unpack, cast, overload

import torch

from regraft.api_client import ApiUsage
from regraft.data.formats.in_memory import has_named_columns
from regraft.data.source import DataInput, Source
from regraft.engine.config import BackendName, EngineConfig
from regraft.engine.outputs import Completion, Score
from regraft.engine.sampling_params import Alpha, SamplingOptions, SamplingParams
from regraft.engine.stream import CompletionStream
from regraft.errors import RegraftError
from regraft.models.checkpoint import Tokenizer
from regraft.models.names import NameOrPath, add_revision
from regraft.proxy.batch_inference import PromptTable
from regraft.proxy.ensemble import Ensemble, Names
from regraft.proxy.prompt_encoder import EncodedPrompt, Template, TemplateKwargs
from regraft.proxy.runtime import ProxyRuntime
from regraft.runners.remote.checkpoint import RemoteCheckpoint, RemoteOptions
from regraft.tokenization.conversation import Conversation, Tools, is_message


class PromptOptions(TypedDict, total=False):
    """How a conversation is rendered: the prompt format, its Jinja variables, and the tools that it lists."""

    template: Template
    chat_template_kwargs: TemplateKwargs | None
    tools: Tools | None


class ChatOptions(PromptOptions, SamplingOptions, total=False):
    """The keyword options of `chat`, `stream` and `explain`."""


class ScoreOptions(PromptOptions, total=False):
    """The keyword options of `score`."""

    alpha: Alpha | None


class ProxyModel:
    """A base model steered by `alpha * (expert - anti_expert)`. With no expert, it is the base alone.

    The keyword options of `generate`, `chat` and `stream` are the fields of `SamplingParams`.
    """

    def __init__(self, runtime: ProxyRuntime) -> None:
        self._runtime = runtime
        self._encoder = runtime.ensemble.encoder

    @classmethod
    def from_pretrained(
        cls,
        base: NameOrPath,
        expert: Names = None,
        anti_expert: Names = None,
        *,
        alpha: Alpha | None = None,
        template: Template = None,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        quantize: Literal["int8"] | None = None,
        cache_gb: float | None = None,
        max_batch: int | None = None,
        tensor_parallel: bool = False,
        backend: BackendName = "auto",
        revision: str | None = None,
        base_model: str | None = None,
        base_tokenizer: NameOrPath | None = None,
        base_top_k: int | None = None,
        chat_template_kwargs: TemplateKwargs | None = None,
    ) -> ProxyModel:
        """Load the models. Each is a hub name, a directory or a PEFT adapter.

        `anti_expert` defaults to the parent that each expert records. `alpha`, one for each expert, defaults to the
        calibrated weights or 1. `template` and `chat_template_kwargs` are the defaults for `chat`, and `revision` is
        the hub revision of the base. `base` may be the URL of a server: `base_model` then selects one of its models,
        `base_tokenizer` names that model's tokenizer, and `base_top_k` is the number of candidates for each token.
        The other options are the fields of `EngineConfig`.
        """
        config = EngineConfig(
            dtype=str(dtype),
            device=str(device),
            quantize=quantize,
            cache_gb=cache_gb,
            max_batch=max_batch,
            tensor_parallel=tensor_parallel,
            backend=backend,
        )
        base_name = add_revision(base, revision)
        remote_options = RemoteOptions(base_model, base_tokenizer, base_top_k)
        ensemble = Ensemble.from_names(
            base_name, expert, anti_expert, alpha, template, chat_template_kwargs, remote_options
        )
        return cls(ProxyRuntime.load(ensemble, config))

    @property
    def lineup(self) -> Ensemble:
        """The ensemble of checkpoints, which `Calibration.save` takes."""
        return self._runtime.ensemble

    @property
    def base_usage(self) -> ApiUsage | None:
        """The calls and tokens that a remote base has received, or None for a local base."""
        base = self._runtime.ensemble.base
        return base.usage if isinstance(base, RemoteCheckpoint) else None

    @property
    def tokenizer(self) -> Tokenizer:
        """The base's tokenizer, which decodes `Completion.token_ids`."""
        return self.lineup.base.tokenizer

    @overload
    def generate(self, prompts: str, **options: Unpack[SamplingOptions]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: DataInput, **options: Unpack[SamplingOptions]) -> list[Completion]: ...
    def generate(self, prompts: DataInput, **options: Unpack[SamplingOptions]) -> Completion | list[Completion]:
        """Continue a text, or each text of a list or each prompt of a table. Every model receives the same text.

        A table is a DataFrame, a `datasets.Dataset`, a list of dicts, a `Path` or a `Source`.
        """
        prompts = _materialize_items(prompts)
        if _is_table(prompts):
            table = PromptTable(prompts, is_chat=False)
            return self._complete(
                [table.encode_record(record, self._encoder) for record in table.read_records()], options
            )
        if isinstance(prompts, list):
            return self._complete([self._encoder.encode_text(prompt) for prompt in prompts], options)
        return self._complete([self._encoder.encode_text(cast("str", prompts))], options)[0]

    @overload
    def chat(self, messages: str | Conversation, **options: Unpack[ChatOptions]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def chat(
        self, messages: Iterable[str | Conversation] | DataInput, **options: Unpack[ChatOptions]
    ) -> list[Completion]: ...
    def chat(
        self,
        messages: Iterable[str | Conversation] | DataInput,
        *,
        template: Template = None,
        chat_template_kwargs: TemplateKwargs | None = None,
        tools: Tools | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Completion | list[Completion]:
        """Answer a conversation, or each conversation of a list or a table. A text is one user message.

        Each model receives the prompt format that it was trained on. A final assistant message is continued, except
        in a table, where it is removed. A list of dicts is a table if its first dict is not a message.
        """
        messages = _materialize_items(messages)
        if _is_table(messages):
            table = PromptTable(cast("DataInput", messages), is_chat=True, tools=tools)
            prompts = [
                table.encode_record(record, self._encoder, template, chat_template_kwargs)
                for record in table.read_records()
            ]
            return self._complete(prompts, options)
        is_single = _is_single_prompt(messages)
        conversations = cast("Iterable[str | Conversation]", [messages] if is_single else messages)
        prompts = [
            self._encoder.encode_chat(conversation, template, chat_template_kwargs=chat_template_kwargs, tools=tools)
            for conversation in conversations
        ]
        completions = self._complete(prompts, options)
        return completions[0] if is_single else completions

    def stream(
        self,
        prompt: str | Conversation,
        *,
        template: Template = None,
        chat_template_kwargs: TemplateKwargs | None = None,
        tools: Tools | None = None,
        **options: Unpack[SamplingOptions],
    ) -> CompletionStream:
        """Yield text as it is generated, like `generate` for a text and like `chat` for a conversation."""
        encoded = self._encoder.encode(prompt, template, chat_template_kwargs=chat_template_kwargs, tools=tools)
        request = self._runtime.create_generation_request(encoded, SamplingParams(**options))
        return CompletionStream(self._runtime.engine, request)

    @overload
    def score(self, prompts: str | Conversation, continuations: str, **options: Unpack[ScoreOptions]) -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(
        self,
        prompts: str | Conversation | Sequence[str | Conversation],
        continuations: Iterable[str],
        **options: Unpack[ScoreOptions],
    ) -> list[Score]: ...
    def score(
        self,
        prompts: str | Conversation | Sequence[str | Conversation],
        continuations: str | Iterable[str],
        *,
        alpha: Alpha | None = None,
        template: Template = None,
        chat_template_kwargs: TemplateKwargs | None = None,
        tools: Tools | None = None,
    ) -> Score | list[Score]:
        """Return a `Score` for each pair. One prompt may go with several continuations, and is then computed once."""
        if _is_table(prompts) or _is_table(continuations):
            raise RegraftError("`score` takes no table. Pass its prompt column and its continuation column as lists.")
        prompts = _materialize_items(prompts)
        is_single = _is_single_prompt(prompts)
        texts = [continuations] if isinstance(continuations, str) else list(continuations)
        contexts = cast("Sequence[str | Conversation]", [prompts] * len(texts) if is_single else prompts)
        if len(contexts) != len(texts):
            raise RegraftError(f"{len(contexts)} prompts have {len(texts)} continuations. Give one for each.")
        prompt_options = PromptOptions(template=template, chat_template_kwargs=chat_template_kwargs, tools=tools)
        requests = []
        for prompt, text in zip(contexts, texts, strict=True):
            encoded = self._encoder.encode(prompt, **prompt_options)
            token_ids = self._encoder.encode_continuation(prompt, text, **prompt_options)
            requests.append(self._runtime.create_scoring_request(encoded, token_ids, alpha))
        scores = [request.get_score() for request in self._runtime.engine.run_requests(requests)]
        return scores[0] if is_single and isinstance(continuations, str) else scores

    def _complete(self, prompts: list[EncodedPrompt], options: SamplingOptions) -> list[Completion]:
        params = SamplingParams(**options)
        requests = [self._runtime.create_generation_request(prompt, params) for prompt in prompts]
        return [request.get_completion() for request in self._runtime.engine.run_requests(requests)]


def get_runtime(model: ProxyModel | Ensemble, config: EngineConfig | None = None) -> ProxyRuntime:
    """Return a model's runtime, or load an ensemble's with `config`."""
    return model._runtime if isinstance(model, ProxyModel) else ProxyRuntime.load(model, config)


def _materialize_items[T](prompts: T) -> T:
    """Convert an iterable of prompts or rows, such as a generator or a column, to a list."""
    if isinstance(prompts, str | Mapping | Source) or has_named_columns(prompts) or not isinstance(prompts, Iterable):
        return prompts
    return cast("T", list(prompts))


def _is_table(prompts: object) -> bool:
    if isinstance(prompts, Source | os.PathLike) or has_named_columns(prompts):
        return True
    first_item = prompts[0] if isinstance(prompts, list) and prompts else prompts
    return isinstance(first_item, Mapping) and not is_message(first_item)


def _is_single_prompt(prompts: object) -> bool:
    return not isinstance(prompts, list) or (bool(prompts) and is_message(prompts[0]))
