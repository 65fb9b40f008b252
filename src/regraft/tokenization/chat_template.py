"""Renders a conversation in the prompt format that one model was trained on."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any, ClassVar, Protocol

from regraft.errors import RegraftError, get_first_line
from regraft.tokenization.conversation import Conversation, Message
from regraft.tokenization.reasoning import THINK_TAGS, find_open_think_tags, split_reasoning
lazy from regraft.models.checkpoint import Tokenizer

TRANSCRIPT_TEMPLATE = "User: {prompt}\nAssistant:"
PROTOCOL_TEMPLATES = {"worked": "Question: {prompt}\nAnswer:", "final": "Problem: {prompt}\nAnswer:"}

_PLACEHOLDER = re.compile(r"\{(?:prompt|question)\}")
_PROBE_TEXT = "RegraftProbeText"
_RESERVED_TEMPLATE_KWARGS = frozenset({"messages", "conversations", "strftime_now"})
_DATE_DIRECTIVE = re.compile(r"%-?[a-zA-Z]")
# transformers passes only JSON values to a template, so a macro shadows its `strftime_now` function.
_FIXED_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set state = namespace(text=format) %}"
    "{% for directive, value in regraft_date_fields.items() %}"
    "{% set state.text = state.text.replace(directive, value) %}"
    "{% endfor %}{{ state.text }}{% endmacro %}"
)


@dataclass(frozen=True)
class RenderOptions:
    """The inputs of a prompt format besides the messages."""

    template_kwargs: Mapping[str, object] = field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None  # from `normalize_tools`
    date: datetime | None = None  # what the template's `strftime_now` prints; None is the current time


class PromptFormat(Protocol):
    """Renders normalized messages as the prompt of one model."""

    @property
    def is_chat_template(self) -> bool:
        """Whether the text has its own BOS token, and turns end with a token."""

    @property
    def stop_strings(self) -> list[str]:
        """The texts that end a reply."""

    @property
    def uses_date(self) -> bool:
        """Whether the rendered text can depend on the current date."""

    def format_answer(self, text: str) -> str:
        """Return `text` as it follows the rendered prompt."""

    def render_prompt(self, messages: Conversation, options: RenderOptions) -> str:
        """Return the prompt that answers the last message, or that continues it if it is an assistant message."""

    def render_answer(self, history: Conversation, message: Message, options: RenderOptions) -> str:
        """Return the text that the model generates for the assistant `message`, without the end-of-turn token."""


@dataclass(frozen=True)
class PlainFormat:
    r"""A format string such as "Question: {prompt}\nAnswer:". Earlier turns precede it, separated by a blank line."""

    template: str
    is_chat_template: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not _PLACEHOLDER.search(self.template):
            raise RegraftError(f"The template {self.template!r} has no {{prompt}}. Add it, or use auto, chat or plain.")

    @property
    def stop_strings(self) -> list[str]:
        """The text with which the model would begin another user turn."""
        user_prefix = _PLACEHOLDER.split(self.template)[0].strip()
        return [f"\n{user_prefix}"] if user_prefix else []

    @property
    def uses_date(self) -> bool:
        """Whether the rendered text can depend on the current date."""
        return False

    def format_answer(self, text: str) -> str:
        """Return `text` as it follows the rendered prompt."""
        return text if self.template[-1].isspace() or text[:1].isspace() else f" {text}"

    def render_prompt(self, messages: Conversation, options: RenderOptions) -> str:
        """Render normalized messages, so that the model answers the last or continues a final assistant message."""
        _reject_tools(messages, options, f"the prompt format {self.template!r}")
        parts = []
        for message in messages:
            content = message["content"]
            if message["role"] == "user":
                parts.append(self._format_question(content))
            elif message["role"] == "assistant":
                parts += [self.format_answer(content), "\n\n"]
            else:
                parts += [content, "\n\n"]
        if messages[-1]["role"] == "assistant":
            parts.pop()
        return "".join(parts)

    def render_answer(self, history: Conversation, message: Message, options: RenderOptions) -> str:
        """Return the text that the model generates for the assistant `message`, without the end-of-turn token."""
        for name in ("reasoning_content", "tool_calls"):
            if message.get(name):
                raise _create_dropped_field_error(name, f"the prompt format {self.template!r}")
        return self.format_answer(message["content"])

    def _format_question(self, question: str) -> str:
        literals = _PLACEHOLDER.split(self.template)
        is_formatted = len(literals) == 2 and question.startswith(literals[0]) and question.endswith(literals[1])
        return question if is_formatted else question.join(literals)


@dataclass(frozen=True, eq=False)
class ChatFormat:
    """The Jinja chat template of `tokenizer`."""

    tokenizer: Tokenizer
    is_chat_template: ClassVar[bool] = True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChatFormat) and self._source == other._source

    def __hash__(self) -> int:
        return hash(self._source)

    @property
    def stop_strings(self) -> list[str]:
        """Empty: a chat template ends a turn with a token."""
        return []

    @property
    def uses_date(self) -> bool:
        """Whether the rendered text can depend on the current date."""
        return "strftime_now" in self._source

    def format_answer(self, text: str) -> str:
        """Return `text` as it follows the rendered prompt."""
        return text

    def render_prompt(self, messages: Conversation, options: RenderOptions) -> str:
        """Render normalized messages, so that the model answers the last or continues a final assistant message."""
        *history, last_message = messages
        if last_message["role"] == "assistant":
            return self._render_continuation(history, last_message, options)
        text = self._apply_template(messages, options, add_generation_prompt=True)
        if options.tools and self._has_same_prompt(text, messages, replace(options, tools=None)):
            raise _create_dropped_field_error("tools", "the chat template")
        if any(message.get("tool_calls") for message in messages):
            without_calls = [{**message, "tool_calls": None} for message in messages]
            if self._has_same_prompt(text, without_calls, options):
                raise _create_dropped_field_error("tool_calls", "the chat template")
        if any(message["role"] == "tool" for message in messages):
            other_results = [
                {**message, "content": _PROBE_TEXT} if message["role"] == "tool" else message for message in messages
            ]
            if self._has_same_prompt(text, other_results, options):
                raise _create_dropped_field_error("tool", "the chat template")
        return text

    def render_answer(self, history: Conversation, message: Message, options: RenderOptions) -> str:
        """Return the text that the model generates for the assistant `message`, without the end-of-turn token.

        With the generation prompt before it, the text has at most one reasoning block, and that block is closed.
        """
        prompt = self.render_prompt(history, options)
        probe = self._apply_template([*history, {"role": "assistant", "content": _PROBE_TEXT}], options)
        header, found_probe, footer = probe.rpartition(_PROBE_TEXT)
        if not found_probe:
            raise _create_dropped_field_error("content", "the chat template")
        open_tags = find_open_think_tags(prompt)
        tags = open_tags or next((tags for tags in THINK_TAGS if tags.end in self._source), None)
        inline_reasoning, content = split_reasoning(message["content"], tags) if tags else ("", message["content"])
        reasoning = message.get("reasoning_content", "").strip()
        if tags and (tags.start in content or tags.end in content or (reasoning and inline_reasoning)):
            raise RegraftError(f"The answer must have at most one {tags.start} block, closed by {tags.end}.")
        reasoning = reasoning or inline_reasoning
        if tags and reasoning and prompt.rstrip().endswith(tags.end):
            raise RegraftError(
                f'The answer has "reasoning_content" or a {tags.start} block, but the generation prompt closes that '
                "block. Remove the reasoning, or enable thinking in `chat_template_kwargs`."
            )

        rendered = self._apply_template([*history, message], options)
        answer = rendered[len(prompt) :].removesuffix(footer)
        is_usable = rendered.startswith(prompt) and reasoning in answer
        if tags:
            start_count = answer.count(tags.start) + bool(open_tags)
            max_count = 0 if prompt.rstrip().endswith(tags.end) else 1
            is_usable = is_usable and start_count == answer.count(tags.end) <= max_count
        if not is_usable:
            # The template renders a finished turn differently from its generation prompt, or strips the reasoning.
            stripped_message = {**message, "content": content, "reasoning_content": None}
            rendered = self._apply_template([*history, stripped_message], options)
            answer = rendered[_count_common_prefix(rendered, header) :].removesuffix(footer)
            if open_tags:
                answer = f"{reasoning}\n{open_tags.end}\n\n{answer}"
            elif tags and inline_reasoning:
                answer = f"{tags.start}\n{reasoning}\n{tags.end}\n\n{answer}"
            elif reasoning:
                raise _create_dropped_field_error("reasoning_content", "the chat template")
        if message.get("tool_calls"):
            _check_tool_calls_rendered(answer, content, reasoning, message)
        return answer

    def _render_continuation(self, history: Conversation, message: Message, options: RenderOptions) -> str:
        prompt = self.render_prompt(history, options)
        text = self._apply_template([*history, message], options, continue_final_message=True)
        # Mistral's templates render the system message only if the last message is the user's.
        first_content = history[0]["content"].strip()
        if first_content in prompt and first_content not in text:
            return prompt + str(message["content"])
        return text

    def _has_same_prompt(self, prompt: str, messages: Conversation, options: RenderOptions) -> bool:
        """Return whether changed inputs still give `prompt`, which means that the template ignores the change."""
        try:
            return self._apply_template(messages, options, add_generation_prompt=True) == prompt
        except RegraftError:
            return False

    @cached_property
    def _source(self) -> str:
        templates = self.tokenizer.chat_template
        return "".join(templates.values()) if isinstance(templates, Mapping) else str(templates)

    @cached_property
    def _reserved_kwargs(self) -> frozenset[str]:
        """Names that `apply_chat_template` would take as its own arguments, not as template variables."""
        parameter_names = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys()
        return _RESERVED_TEMPLATE_KWARGS | (parameter_names - {"documents"})

    def _apply_template(
        self,
        messages: Conversation,
        options: RenderOptions,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
    ) -> str:
        variables: dict[str, Any] = dict(options.template_kwargs)
        reserved_names = self._reserved_kwargs & variables.keys()
        if reserved_names:
            raise RegraftError(f"`chat_template_kwargs` cannot set {min(reserved_names)!r}.")
        if not re.search(r"""["']developer["']""", self._source):
            messages = [
                {**message, "role": "system"} if message["role"] == "developer" else message for message in messages
            ]
        try:
            template = self.tokenizer.get_chat_template(None, options.tools)
            if options.date and self.uses_date:
                directives = _DATE_DIRECTIVE.findall(template)
                variables["regraft_date_fields"] = {name: options.date.strftime(name) for name in directives}
                template = _FIXED_DATE_MACRO + template
            render = partial(
                self.tokenizer.apply_chat_template,
                tools=options.tools,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
            try:
                text = render([dict(message) for message in messages])
            except TypeError:  # DeepSeek's templates concatenate tool call arguments as a string
                text = render([_serialize_arguments(message) for message in messages])
        except Exception as error:  # a template can raise any exception type
            raise RegraftError(f"The chat template rejects this conversation: {get_first_line(error)}") from error
        return str(text)


def select_prompt_format(template: str, tokenizer: Tokenizer, chat_tokenizer: Tokenizer) -> PromptFormat:
    """Resolve a `template` option for the model with `tokenizer`.

    "auto" is that model's chat template, or the plain transcript if it has none. "chat" is the chat template of
    `chat_tokenizer`, "plain" is the transcript, and any other value is a format string.
    """
    if template == "auto":
        return ChatFormat(tokenizer) if tokenizer.chat_template else PlainFormat(TRANSCRIPT_TEMPLATE)
    if template == "chat":
        if not chat_tokenizer.chat_template:
            raise RegraftError("The template 'chat' needs a model with a chat template. Use plain, or give a format.")
        return ChatFormat(chat_tokenizer)
    return PlainFormat(TRANSCRIPT_TEMPLATE if template == "plain" else template)


def encode_text(text: str, tokenizer: Tokenizer, add_special_tokens: bool = True) -> list[int]:
    """Tokenize `text`. Special tokens add one BOS token, even if `text` starts with it, and no EOS token."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RegraftError(f"The text is not valid Unicode at character {error.start}.") from error
    if tokenizer.bos_token and text.startswith(tokenizer.bos_token):
        add_special_tokens = False
    token_ids: list[int] = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    ends_with_eos = len(token_ids) > 1 and token_ids[-1] == tokenizer.eos_token_id
    if add_special_tokens and ends_with_eos and not text.endswith(tokenizer.eos_token):
        token_ids.pop()
    return token_ids


def encode_continuation(prompt: str, continuation: str, tokenizer: Tokenizer) -> list[int]:
    """Return the tokens of `continuation` after `prompt`, or on its own if a token would span the boundary."""
    prompt_ids = encode_text(prompt, tokenizer, add_special_tokens=False)
    joint_ids = encode_text(prompt + continuation, tokenizer, add_special_tokens=False)
    if joint_ids[: len(prompt_ids)] == prompt_ids:
        return joint_ids[len(prompt_ids) :]
    return encode_text(continuation, tokenizer, add_special_tokens=False)


def _count_common_prefix(first: str, second: str) -> int:
    max_length = min(len(first), len(second))
    return next((index for index in range(max_length) if first[index] != second[index]), max_length)


def _check_tool_calls_rendered(answer: str, content: str, reasoning: str, message: Message) -> None:
    """Raise unless `answer` has the content and every tool call of `message`."""
    for name, call_count in Counter(call["function"]["name"] for call in message["tool_calls"]).items():
        if content.strip() not in answer and name in answer:
            raise RegraftError('The chat template drops "content" beside "tool_calls". Remove one of them.')
        if answer.count(name) < call_count + content.count(name) + reasoning.count(name):
            raise _create_dropped_field_error("tool_calls", "the chat template")


def _serialize_arguments(message: Message) -> dict[str, Any]:
    calls = []
    for call in message.get("tool_calls") or []:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls or None}


def _reject_tools(messages: Conversation, options: RenderOptions, format_name: str) -> None:
    if options.tools:
        raise _create_dropped_field_error("tools", format_name)
    if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
        raise _create_dropped_field_error("tool_calls", format_name)


def _create_dropped_field_error(field_name: str, format_name: str) -> RegraftError:
    return RegraftError(
        f'"{field_name}" cannot be used, because {format_name} does not render it. '
        "Remove it, or use a model whose chat template supports it."
    )
