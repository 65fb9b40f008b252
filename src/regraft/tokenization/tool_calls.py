"""Tool calls as text: finds a chat template's call syntax, renders tools where it has none, and parses calls."""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from regraft.errors import RegraftError
from regraft.tokenization.alignment import VocabularyAlignment
from regraft.tokenization.chat_template import ChatFormat, PromptFormat, RenderOptions
from regraft.tokenization.conversation import Conversation, Message
from regraft.tokenization.reasoning import THINK_TAGS, find_partial_match, has_channels

_MARKER_PATTERN = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>
To call a tool, write its name and its arguments as a JSON object:
{example}"""
_TOOL_RESULT = "<tool_response>\n{content}\n</tool_response>"
_RESULT_INSTRUCTION = "Answer the question with this result."  # without it, a small model repeats the result

_PROBE_NAME = "regraft_probe"
_PROBE_ID = "a1b2c3d4e"  # Mistral's templates require nine letters or digits
_PROBE_ARGUMENTS = {"probe_key": "probe_value"}
_PROBE_CALL_PATTERN = re.compile(rf'{_PROBE_NAME}(.+?)\{{\s*"probe_key":\s*"probe_value"\s*\}}', re.DOTALL)
_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE_NAME, "description": "A tool.", "parameters": _PROBE_PARAMETERS},
}


@dataclass(frozen=True)
class ToolCallSyntax:
    """Calls are written as `prefix NAME infix ARGUMENTS (separator NAME infix ARGUMENTS)* suffix`.

    ARGUMENTS is a JSON object. `separator` is None if a message can have only one call.
    """

    prefix: str
    infix: str
    separator: str | None
    suffix: str

    @property
    def marker(self) -> str | None:
        """The tag that `prefix` starts with. Without one, calls are recognized only at the start of a message."""
        match = _MARKER_PATTERN.match(self.prefix)
        return match[0] if match else None

    def format_calls(self, calls: Sequence[tuple[str, str]]) -> str:
        """Return the text of `calls`, each a name and its arguments in JSON."""
        separator = f"{self.suffix}\n{self.prefix}" if self.separator is None else self.separator
        return self.prefix + separator.join(name + self.infix + arguments for name, arguments in calls) + self.suffix

    def create_call_id(self) -> str:
        """Return a random id that the chat template accepts in later turns."""
        if _PROBE_ID in self.prefix + self.infix + self.suffix:
            return secrets.token_hex(len(_PROBE_ID))[: len(_PROBE_ID)]
        return f"call_{secrets.token_hex(12)}"


DEFAULT_SYNTAX = ToolCallSyntax(
    prefix='<tool_call>\n{"name": "',
    infix='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    suffix="}\n</tool_call>",
)


def detect_call_syntax(prompt_format: PromptFormat, vocabulary: VocabularyAlignment) -> ToolCallSyntax | None:
    """Return the syntax in which a chat template writes calls, found by rendering one call and then two.

    Return None if it has none, if its arguments are not JSON, or if it uses tokens that not all the models know.
    """
    if not isinstance(prompt_format, ChatFormat) or has_channels(prompt_format.tokenizer):
        return None
    end_tokens = prompt_format.tokenizer.convert_ids_to_tokens(sorted(vocabulary.eos_token_ids))
    text = _render_probe(prompt_format, 1, end_tokens)
    token_ids = prompt_format.tokenizer.encode(text, add_special_tokens=False)
    parts = _PROBE_CALL_PATTERN.split(text)
    if len(parts) != 3 or text.count(_PROBE_NAME) > 1 or not vocabulary.shared_token_ids.issuperset(token_ids):
        return None
    prefix, infix, suffix = parts
    if not prefix:
        return None
    parallel_parts = _PROBE_CALL_PATTERN.split(_render_probe(prompt_format, 2, end_tokens))
    is_parallel = len(parallel_parts) == 5 and parallel_parts[:2] + parallel_parts[3:] == [prefix, infix, infix, suffix]
    return ToolCallSyntax(prefix, infix, parallel_parts[2] if is_parallel else None, suffix)


def _render_probe(prompt_format: PromptFormat, call_count: int, end_tokens: Collection[str | None]) -> str:
    """Return the answer that makes `call_count` calls, without reasoning or an end token; empty if it is refused."""
    call = {"id": _PROBE_ID, "type": "function", "function": {"name": _PROBE_NAME, "arguments": _PROBE_ARGUMENTS}}
    message = {"role": "assistant", "content": "", "tool_calls": [call] * call_count}
    history = [{"role": "user", "content": "Hello"}]
    try:
        text = prompt_format.render_answer(history, message, RenderOptions(tools=[_PROBE_TOOL]))
    except RegraftError:
        return ""
    for tags in THINK_TAGS:
        text = text.rpartition(tags.end)[2]
    for end_token in filter(None, end_tokens):
        text = text.partition(end_token)[0]
    return text.strip()


def add_tool_support(
    formats: Sequence[PromptFormat], answer_format: PromptFormat, vocabulary: VocabularyAlignment
) -> tuple[list[PromptFormat], ToolCallSyntax]:
    """Return formats that all render tools, and their call syntax: that of `answer_format`, or else the default.

    The models of an ensemble continue one text, so they must all be shown the same syntax.
    """
    syntax = detect_call_syntax(answer_format, vocabulary) or DEFAULT_SYNTAX
    tool_formats: list[PromptFormat] = [
        ToolFormat(prompt_format, syntax, is_native=detect_call_syntax(prompt_format, vocabulary) == syntax)
        for prompt_format in formats
    ]
    return tool_formats, syntax


@dataclass(frozen=True)
class ToolFormat:
    """A `PromptFormat` that writes tools, calls and results into ordinary messages, unless `inner` renders them."""

    inner: PromptFormat
    syntax: ToolCallSyntax
    is_native: bool  # `inner` renders tools, with `syntax`

    @property
    def is_chat_template(self) -> bool:
        return self.inner.is_chat_template

    @property
    def stop_strings(self) -> list[str]:
        return self.inner.stop_strings

    @property
    def uses_date(self) -> bool:
        return self.inner.uses_date

    def format_answer(self, text: str) -> str:
        return self.inner.format_answer(text)

    def render_prompt(self, messages: Conversation, options: RenderOptions) -> str:
        return self.inner.render_prompt(*self._convert_conversation(messages, options))

    def render_answer(self, history: Conversation, message: Message, options: RenderOptions) -> str:
        converted_history, options = self._convert_conversation(history, options)
        return self.inner.render_answer(
            converted_history, message if self.is_native else self._inline_calls(message), options
        )

    def _convert_conversation(
        self, messages: Conversation, options: RenderOptions
    ) -> tuple[Conversation, RenderOptions]:
        """Return the first form that `inner` accepts: unchanged, or with the tools in a system or a user message."""
        if self.is_native and self._can_render(messages, options):
            return messages, options
        tools = options.tools
        options = replace(options, tools=None)
        messages = self._inline_calls_and_results(messages)
        if not tools:
            return messages, options
        instructions = _INSTRUCTIONS.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=self.syntax.format_calls([("TOOL_NAME", '{"ARGUMENT": "VALUE"}')]),
        )
        first, *others = messages
        if first["role"] in ("system", "developer"):
            return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *others], options
        with_system_message = [{"role": "system", "content": instructions}, *messages]
        if self._can_render(with_system_message, options):
            return with_system_message, options
        return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *others], options

    def _can_render(self, messages: Conversation, options: RenderOptions) -> bool:
        try:
            self.inner.render_prompt(messages, options)
        except RegraftError:
            return False
        return True

    def _inline_calls_and_results(self, messages: Conversation) -> list[Message]:
        """Tool results and a user message after them become one user message, since some templates need turns."""
        converted: list[Message] = []
        follows_result = False
        for message in messages:
            is_result = message["role"] == "tool"
            content = _TOOL_RESULT.format(content=message["content"]) if is_result else message["content"]
            if follows_result and message["role"] in ("tool", "user"):
                converted[-1] = {"role": "user", "content": f"{converted[-1]['content']}\n{content}"}
            elif is_result:
                converted.append({"role": "user", "content": content})
            else:
                converted.append(self._inline_calls(message))
            follows_result = is_result
        if follows_result:
            converted[-1] = {"role": "user", "content": f"{converted[-1]['content']}\n{_RESULT_INSTRUCTION}"}
        return converted

    def _inline_calls(self, message: Message) -> Message:
        fields: dict[str, Any] = dict(message)
        functions = [call["function"] for call in fields.pop("tool_calls", [])]
        if functions:
            calls = [
                (function["name"], json.dumps(function["arguments"], ensure_ascii=False)) for function in functions
            ]
            fields["content"] = f"{fields['content']}\n{self.syntax.format_calls(calls)}".lstrip()
        return fields


class ToolCallDelta(NamedTuple):
    """The next part of the arguments of the call at `call_index`. Only a call's first delta has its `name`."""

    call_index: int
    name: str | None
    arguments: str


class _State(Enum):
    CONTENT = auto()
    HEADER = auto()  # the prefix or a separator, a name and the infix
    ARGUMENTS = auto()
    SUFFIX = auto()


class ToolCallParser:
    """Splits a streamed answer into content and calls of the tools in `names`.

    With `only_at_start`, or if `syntax` has no marker, text that follows other content is never a call.
    """

    def __init__(self, syntax: ToolCallSyntax, names: Collection[str], only_at_start: bool = False) -> None:
        self.syntax = syntax
        self.call_count = 0
        self._names = names
        self._only_at_start = only_at_start or syntax.marker is None
        self._state = _State.CONTENT
        self._buffer = ""
        self._has_content = False
        self._depth = 0  # of the JSON in the arguments
        self._is_in_string = False
        self._is_escaped = False

    @property
    def has_complete_calls(self) -> bool:
        """Whether there is a call, and the arguments of the last one have ended."""
        return self.call_count > 0 and self._state is not _State.ARGUMENTS

    def parse(self, text: str, is_final: bool) -> tuple[str, list[ToolCallDelta]]:
        """Return the content and the call deltas that `text` adds. Text that may begin a call is buffered."""
        self._buffer += text
        content = ""
        deltas = []
        while self._state is not _State.SUFFIX:
            previous_state = self._state
            name = None
            if self._state is _State.CONTENT:
                content += self._parse_content(is_final)
            if self._state is _State.HEADER:
                name = self._parse_header()
            if self._state is _State.ARGUMENTS:
                arguments = self._parse_arguments()
                if name or arguments:
                    deltas.append(ToolCallDelta(self.call_count - 1, name, arguments))
            if self._state is previous_state and name is None:
                break
        return content, deltas

    def _parse_content(self, is_final: bool) -> str:
        """Enter HEADER at a complete first header. Whitespace before a call is not content."""
        text = self._buffer
        call_start, is_complete = self._find_first_header(text)
        if is_complete:
            self._state = _State.HEADER
            self._buffer = text[call_start:]
            return text[:call_start].rstrip()
        content = text if is_final else text[:call_start].rstrip()
        self._buffer = text[len(content) :]
        self._has_content = self._has_content or bool(content)
        return content

    def _find_first_header(self, text: str) -> tuple[int, bool]:
        """Return where the first header starts or may start, and whether all of it is in `text`."""
        if self._only_at_start and self._has_content:
            return len(text), False
        headers = [self.syntax.prefix + name + self.syntax.infix for name in self._names]
        starts = [text.index(header) for header in headers if header in text]
        start = min(starts) if starts else find_partial_match(text, headers)
        if self._only_at_start and text[:start].strip():
            return len(text), False
        return start, bool(starts)

    def _parse_header(self) -> str | None:
        """Return the name of the call whose header is complete, if there is one."""
        opening = self.syntax.separator if self.call_count else self.syntax.prefix
        headers = {} if opening is None else {opening + name + self.syntax.infix: name for name in self._names}
        for header, name in headers.items():
            if self._buffer.startswith(header):
                self._buffer = self._buffer.removeprefix(header)
                self._state = _State.ARGUMENTS
                self.call_count += 1
                return name
        if not any(header.startswith(self._buffer) for header in headers):
            self._state = _State.SUFFIX
        return None

    def _parse_arguments(self) -> str:
        """Return the buffered text up to the end of the JSON object."""
        length = 0
        for character in self._buffer:
            length += 1
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self._state = _State.HEADER
                    break
        arguments = self._buffer[:length]
        self._buffer = self._buffer[length:]
        return arguments
