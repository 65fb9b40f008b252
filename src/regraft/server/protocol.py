"""The bodies of requests and responses. A field that asks for something unsupported is refused, never ignored."""

import json
from difflib import get_close_matches
from typing import Annotated, Literal, NotRequired, Self, TypedDict, TypeVar

from pydantic import Discriminator, FailFast, Field, StrictInt, Tag, field_validator, model_validator, with_config

from regraft.config import BaseConfig
from regraft.engine.sampling_params import SamplingParams
from regraft.errors import RegraftError

MAX_CHOICES = 128  # prompts times `n`
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_TOP_LOGPROBS = 20
MAX_RETURNED_LOGPROBS = 500_000
MAX_TOOLS = 128
MAX_TEXTS = 1024

# Hints and labels that do not change the response.
IGNORED_FIELDS = frozenset(
    {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
        "verbosity",
    }
)
# Unsupported fields, each with the value that asks for nothing. Null is always accepted.
UNSUPPORTED_FIELDS = {
    "audio": None,
    "best_of": 1,
    "function_call": "none",
    "functions": [],
    "modalities": ["text"],
    "moderation": None,
    "suffix": "",
    "web_search_options": None,
}

# Validation stops at the first invalid item. An error for each item of a huge list would hold the GIL for seconds.
# A `type` statement would give each specialization a named schema in /openapi.json.
_Item = TypeVar("_Item")
FailFastList = Annotated[list[_Item], FailFast()]


class RequestBody(BaseConfig):
    """The JSON object of a POST request."""

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        """Parse and validate `body`. A null value selects the field's default."""
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise RegraftError(f"The body is not JSON: {error}") from error
        if not isinstance(fields, dict):
            raise RegraftError("The body must be a JSON object.")

        known_names = [field.alias or name for name, field in cls.model_fields.items()]
        values = {}
        for name, value in fields.items():
            if value is None or name in IGNORED_FIELDS:
                continue
            if name in known_names:
                values[name] = value
            elif name not in UNSUPPORTED_FIELDS:
                suggestions = get_close_matches(name[:100], known_names, n=1) or known_names
                raise RegraftError(f"Unknown field {name[:100]!r}; use {', '.join(suggestions)}.")
            elif value != UNSUPPORTED_FIELDS[name]:
                raise RegraftError(f"This server doesn't support `{name}`.")
        return cls(**values)


@with_config(extra="ignore")
class StreamOptions(TypedDict, total=False):
    """Other keys are ignored."""

    include_usage: Annotated[bool | None, Field(description="End the stream with a chunk that has `usage`.")]


@with_config(extra="ignore")
class JsonSchemaFormat(TypedDict, total=False):
    """The schema is always enforced, so `strict` and `name` are ignored."""

    schema: dict[str, object]


@with_config(extra="ignore")
class ResponseFormat(TypedDict):
    """`json_object` generates any JSON object, and `json_schema` a value that is valid under the schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NotRequired[JsonSchemaFormat | None]


@with_config(extra="ignore")
class FunctionDefinition(TypedDict):
    """`parameters` is a JSON schema. With `strict`, one that can't be enforced entirely is an error."""

    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, object] | None]
    strict: NotRequired[bool | None]


@with_config(extra="ignore")
class Tool(TypedDict):
    """A function that the model may call. In `tool_choice`, only its name is used."""

    type: Literal["function"]
    function: FunctionDefinition


class AllowedTools(TypedDict):
    """A subset of `tools`."""

    mode: Literal["auto", "required"]
    tools: FailFastList[Tool]


class AllowedToolsChoice(TypedDict):
    """Restricts the calls without changing the prompt."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class GenerationBody(RequestBody, SamplingParams):
    """The fields of `SamplingParams`, with OpenAI's names, defaults and limits where those differ."""

    model: str = Field(description="An id from /v1/models.")
    n: int = Field(1, ge=1, le=MAX_CHOICES, description="Number of choices for each prompt.")
    stream: bool = Field(False, description="Send the response as server-sent events.")
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = Field(None, description="OpenAI's form of `json_schema`.")
    min_new_tokens: int = Field(0, ge=0, alias="min_tokens", description="Tokens before which end tokens are masked.")
    temperature: float = Field(1.0, ge=0, le=2, description="Sampling temperature; 0 is greedy.")
    top_k: int | None = Field(None, ge=-1, description="Sample among this many most likely tokens; -1 is no limit.")
    presence_penalty: float = Field(0.0, ge=-2, le=2, description="Subtracted from the logit of each output token.")
    frequency_penalty: float = Field(0.0, ge=-2, le=2, description="Subtracted from a logit for each occurrence.")

    @field_validator("stop", mode="before")
    @classmethod
    def _check_stop_limits(cls, stop: object) -> object:
        stop_strings = stop if isinstance(stop, list) else [stop]
        if len(stop_strings) > MAX_STOP_STRINGS:
            raise RegraftError(f"`stop` has {len(stop_strings):,} strings, and the limit is {MAX_STOP_STRINGS}.")
        for string in stop_strings:
            if isinstance(string, str) and len(string) > MAX_STOP_CHARACTERS:
                raise RegraftError(
                    f"`stop` has a string of {len(string):,} characters, and the limit is {MAX_STOP_CHARACTERS}."
                )
        return stop

    def to_sampling_params(self, **overrides: object) -> SamplingParams:
        """Return the library's form of the sampling fields."""
        values = {name: getattr(self, name) for name in SamplingParams.model_fields}
        if self.top_k == -1:
            values["top_k"] = None
        schema = self._get_response_schema()
        if schema is not None:
            if self.constraint_name:
                raise RegraftError(f"`response_format` and `{self.constraint_name}` can't be combined.")
            values["json_schema"] = schema
        return SamplingParams(**(values | overrides))

    def _get_response_schema(self) -> dict[str, object] | None:
        if self.response_format is None or self.response_format["type"] == "text":
            return None
        if self.response_format["type"] == "json_object":
            return {"type": "object"}
        schema_format = self.response_format.get("json_schema")
        if not schema_format or "schema" not in schema_format:
            raise RegraftError('`response_format` of type json_schema needs "json_schema": {"schema": {...}}.')
        return schema_format["schema"]


def _get_prompt_form(prompt: object) -> str:
    """Select one member of the `Prompt` union, so that only that member is validated."""
    if not isinstance(prompt, list):
        return "text"
    if prompt and isinstance(prompt[0], str):
        return "texts"
    return "token_id_lists" if prompt and isinstance(prompt[0], list) else "token_ids"


Prompt = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[FailFastList[str], Tag("texts")]
    | Annotated[FailFastList[StrictInt], Tag("token_ids")]
    | Annotated[FailFastList[FailFastList[StrictInt]], Tag("token_id_lists")],
    Discriminator(_get_prompt_form),
]


class CompletionRequest(GenerationBody):
    """Continues each prompt. Every model of the ensemble receives the same text."""

    prompt: Prompt = Field(description="A text or a list of token ids, or a list of either.")
    max_new_tokens: int = Field(16, ge=0, alias="max_tokens", description="Maximum number of tokens to generate.")
    echo: bool = Field(False, description="Return the prompt too, with its log-probabilities if `logprobs` is given.")
    logprobs: int | None = Field(
        None, ge=0, le=MAX_TOP_LOGPROBS, description="Return log-probabilities, with this many alternatives."
    )

    def get_prompts(self) -> list[str | list[int]]:
        """Return each prompt as a text or a list of token ids."""
        is_single = _get_prompt_form(self.prompt) in ("text", "token_ids")
        prompts: list = [self.prompt] if is_single else list(self.prompt)
        if len(prompts) * self.n > MAX_CHOICES:
            raise RegraftError(
                f"{len(prompts):,} prompts times `n` = {self.n} exceeds the limit of {MAX_CHOICES} choices."
            )
        return prompts


class TopLogprobsRequest(RequestBody):
    """Scores the end of a prompt, so that another regraft process can use this model as its remote base."""

    model: str = Field(description="A name from /v1/models.")
    prompt: str | FailFastList[int] = Field(description="A text, or a list of token ids.")
    positions: int = Field(1, ge=1, description="Return the candidates after each of this many final tokens.")
    top_k: int = Field(20, ge=1, description="Number of candidates for each position.")

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.positions * self.top_k > MAX_RETURNED_LOGPROBS:
            raise RegraftError(f"`positions` times `top_k` exceeds the limit of {MAX_RETURNED_LOGPROBS:,}.")
        return self


class ChatCompletionRequest(GenerationBody):
    """Answers a conversation. Each model of the ensemble receives it in its own format."""

    messages: FailFastList[dict[str, object]] = Field(description="The conversation, in OpenAI's format. Text only.")
    max_new_tokens: int = Field(1024, ge=0, alias="max_tokens", description="Maximum number of tokens to generate.")
    max_completion_tokens: int | None = Field(None, ge=0, description="Takes precedence over `max_tokens`.")
    logprobs: bool = Field(False, description="Return each token's log-probability, steered and under the base.")
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS, description="Number of alternatives for each token.")
    tools: FailFastList[Tool] = Field(default_factory=list, description=f"Up to {MAX_TOOLS} functions.")
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedToolsChoice = Field(
        "auto", description="Whether the model may, may not or must call a tool, or the tool that it must call."
    )
    parallel_tool_calls: bool = Field(True, description="Allow several calls in one message.")
    chat_template_kwargs: dict[str, object] = Field(
        default_factory=dict, description="Variables of the chat template, such as `enable_thinking`."
    )
    reasoning_effort: str | None = Field(None, description="Passed to the chat template, which may ignore it.")
    continue_final_message: bool | None = Field(
        None, description="A final assistant message is always continued. If true, there must be one."
    )
    add_generation_prompt: bool | None = Field(None, description="If given, the opposite of `continue_final_message`.")

    @model_validator(mode="after")
    def _check_top_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RegraftError("`top_logprobs` needs `logprobs` to be true.")
        return self

    @model_validator(mode="after")
    def _check_continuation_flags(self) -> Self:
        """Accept vLLM's flags, if they ask for what the last message's role selects."""
        if not self.messages:
            return self
        is_continuation = self.messages[-1].get("role") == "assistant"
        if self.continue_final_message == (not is_continuation) or self.add_generation_prompt == is_continuation:
            raise RegraftError(
                "`continue_final_message` and `add_generation_prompt` contradict the last message's role. "
                "An assistant message is continued, and any other is answered."
            )
        return self

    @field_validator("tools", mode="before")
    @classmethod
    def _check_tool_count(cls, tools: object) -> object:
        if isinstance(tools, list) and len(tools) > MAX_TOOLS:
            raise RegraftError(f"`tools` has {len(tools):,} functions, and the limit is {MAX_TOOLS}.")
        return tools

    @property
    def has_named_tool_choice(self) -> bool:
        """Whether `tool_choice` names the one function to call."""
        return not isinstance(self.tool_choice, str) and self.tool_choice["type"] == "function"

    def resolve_tool_choice(self) -> tuple[list[FunctionDefinition], bool]:
        """Return the functions that the answer may call, and whether it must call one."""
        functions = {tool["function"]["name"]: tool["function"] for tool in self.tools}
        if len(functions) < len(self.tools):
            raise RegraftError("`tools` has two functions with the same name.")
        choice = self.tool_choice
        if isinstance(choice, str):
            allowed_tools = [] if choice == "none" else self.tools
            is_required = choice == "required"
        elif choice["type"] == "function":
            allowed_tools = [choice]
            is_required = True
        else:
            allowed_tools = choice["allowed_tools"]["tools"]
            is_required = choice["allowed_tools"]["mode"] == "required"
        names = dict.fromkeys(tool["function"]["name"] for tool in allowed_tools)
        for name in names:
            if name not in functions:
                raise RegraftError(f"`tool_choice` names the function {name}, which is not in `tools`.")
        if is_required and not names:
            raise RegraftError("`tool_choice` requires a call, but there is no function to call.")
        return [functions[name] for name in names], is_required

    def get_template_kwargs(self) -> dict[str, object]:
        """Return the variables of the chat template."""
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        return {"reasoning_effort": self.reasoning_effort, **self.chat_template_kwargs}

    def to_sampling_params(self, **overrides: object) -> SamplingParams:
        values: dict[str, object] = {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.max_completion_tokens is not None:
            values["max_new_tokens"] = self.max_completion_tokens
        return super().to_sampling_params(**(values | overrides))


class SentencePair(TypedDict):
    """The input of a classifier that compares two sentences."""

    text: str
    text_pair: str


class ClassifyRequest(RequestBody):
    """Classifies each text."""

    input: FailFastList[str | SentencePair] = Field(description=f"A text or a pair, or a list of up to {MAX_TEXTS:,}.")
    overlay: str | None = Field(None, description="A name from /overlays. By default, no overlay is applied.")

    @field_validator("input", mode="before", json_schema_input_type=str | SentencePair | list[str | SentencePair])
    @classmethod
    def _wrap_single_text(cls, texts: object) -> object:
        if isinstance(texts, list) and len(texts) > MAX_TEXTS:
            raise RegraftError(f"`input` has {len(texts):,} texts, and the limit is {MAX_TEXTS:,}.")
        return [texts] if isinstance(texts, str | dict) else texts


# Responses are dictionaries: one may hold millions of log-probabilities, and pydantic models cost more to create.


class ModelCard(TypedDict):
    """A served model, or an overlay if the server has only a classifier."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    type: Literal["expert", "base", "overlay"]
    alpha: NotRequired[Annotated[float, Field(description="The default steering strength, unless a recipe applies.")]]


class ModelList(TypedDict):
    """The served models."""

    object: Literal["list"]
    data: list[ModelCard]


class PositionLogprobs(TypedDict):
    """The most likely tokens at one position, and their log-probabilities."""

    token_ids: list[int]
    logprobs: list[float]


class TopLogprobsResponse(TypedDict):
    """One item of `data` for each requested position, in the order of the prompt."""

    data: list[PositionLogprobs]
    prompt_tokens: int


class Usage(TypedDict):
    """Token counts, summed over prompts and choices. Prompts are counted as the base receives them."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class CompletionLogprobs(TypedDict):
    """Parallel lists with one item for each token. An echoed prompt's first token has no log-probability."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    """One continuation or, in a stream, the next part of one."""

    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None


class TokenLogprob(TypedDict):
    """A token's log-probability. `bytes` is exact even if the token is part of a character."""

    token: str
    logprob: float
    bytes: list[int] | None


class ChatTokenLogprob(TokenLogprob):
    """A generated token, with its alternatives."""

    top_logprobs: list[TokenLogprob]
    base_logprob: Annotated[float, Field(description="The token's log-probability under the base alone.")]


class ChatLogprobs(TypedDict):
    """One item of `content` for each generated token."""

    content: list[ChatTokenLogprob]
    refusal: None


class FunctionCall(TypedDict):
    """`arguments` is a JSON object as text. In a stream, only a call's first delta has `name`."""

    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict):
    """In a stream, the deltas of a call have its `index`, and only the first has `id` and `type`."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCall


class ChatMessage(TypedDict, total=False):
    """The assistant's message or, in a stream, the next part of it."""

    role: Literal["assistant"]
    content: str | None
    reasoning_content: str
    tool_calls: list[ToolCall]
    refusal: None


class ChatChoice(TypedDict):
    """One answer. A stream's chunks have `delta` in place of `message`."""

    index: int
    message: NotRequired[ChatMessage]
    delta: NotRequired[ChatMessage]
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class ResponseHeader(TypedDict):
    """The fields that a response, or every chunk of a stream, starts with."""

    id: str
    object: Literal["text_completion", "chat.completion", "chat.completion.chunk"]
    created: int
    model: str


class CompletionResponse(ResponseHeader):
    """The response of /v1/completions, or one chunk of its stream."""

    choices: list[CompletionChoice]
    usage: NotRequired[Usage]


class ChatCompletionResponse(ResponseHeader):
    """The response of /v1/chat/completions, or one chunk of its stream."""

    choices: list[ChatChoice]
    usage: NotRequired[Usage]


class Classification(TypedDict):
    """The result for the text at `index`."""

    index: int
    label: str
    probabilities: dict[str, float]


class ClassifyResponse(TypedDict):
    """One item of `data` for each text, in order."""

    object: Literal["list"]
    overlay: str | None
    data: list[Classification]


class OverlayList(TypedDict):
    """The classifier's labels, and the names of its overlays."""

    labels: list[str]
    overlays: list[str]
