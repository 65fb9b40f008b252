"""Validates chat messages, and converts them to the form that chat templates read."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from regraft.errors import RegraftError, add_error_location

Message = Mapping[str, Any]
Conversation = Sequence[Message]
Tools = Sequence[Mapping[str, object]]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MEDIA_FIELDS = ("audio", "image", "images", "video", "videos")


def as_conversation(prompt: str | Conversation) -> Conversation:
    """Return the normalized messages of a prompt. A string is one user message.

    The last message is a user or tool message to answer, or an assistant message to continue.
    """
    messages = normalize_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
    last_message = messages[-1]
    if last_message["role"] in ("system", "developer") or all(message["role"] == "assistant" for message in messages):
        raise RegraftError("The conversation must end with a user message, a tool result, or a reply to continue.")
    if last_message["role"] == "user" and not last_message["content"].strip():
        raise RegraftError("The prompt is empty.")
    return messages


def is_message(item: object) -> bool:
    """Return whether `item` is meant as a chat message, as opposed to a prompt or a row of a table."""
    if isinstance(item, Mapping):
        return "role" in item and ("content" in item or item["role"] in _ROLES)
    return hasattr(item, "model_dump") and hasattr(item, "role")


def normalize_messages(messages: Conversation) -> list[dict[str, Any]]:
    """Return copies of `messages` with every field kept, in one spelling. The function is idempotent.

    `content` is always a string, reasoning is in `reasoning_content`, each of `tool_calls` has a `function` whose
    `arguments` are a dict, and fields that are None are removed. A field that cannot be used raises an error naming it.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RegraftError('A conversation is a list of messages such as {"role": "user", "content": "Hello"}.')
    normalized_messages = []
    for number, message in enumerate(messages, 1):
        with add_error_location(f"Message {number}"):
            normalized_messages.append(_normalize_message(message))
    return normalized_messages


def normalize_tools(tools: Tools | None) -> list[dict[str, Any]] | None:
    """Return tool definitions as `{"type": "function", "function": {...}}`, or None if there are none."""
    if not tools:
        return None
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise RegraftError(f"`tools` must be a list of function definitions, not {type(tools).__name__}.")
    return [{"type": "function", "function": _get_function(tool, "`tools`")} for tool in tools]


def _normalize_message(message: object) -> dict[str, Any]:
    if hasattr(message, "model_dump"):  # a message returned by the OpenAI client
        message = message.model_dump()
    if not isinstance(message, Mapping):
        raise RegraftError(f'expected a dict with "role" and "content", got {type(message).__name__}.')
    fields = {name: value for name, value in message.items() if value is not None}
    role = "tool" if fields.get("role") == "function" else fields.get("role")
    if role not in _ROLES:
        raise RegraftError(f'"role" is {role!r}. Use one of {", ".join(_ROLES)}.')
    fields["role"] = role
    for name in _MEDIA_FIELDS:
        if fields.get(name):
            raise RegraftError(f'"{name}" is not supported: the models read only text.')
    if fields.get("weight", 1) not in (0, 1):
        raise RegraftError(f'"weight" is {fields["weight"]!r}. Use 0 to exclude the message from the loss, or 1.')

    assistant_fields = {"reasoning_content": _pop_reasoning(fields), "tool_calls": _pop_tool_calls(fields)}
    for name, value in assistant_fields.items():
        if value and role != "assistant":
            raise RegraftError(f'"{name}" is valid only in an assistant message, and the role is {role}.')
        if value:
            fields[name] = value
    content = fields.get("content", fields.get("refusal"))
    if content is None and not any(assistant_fields.values()):
        raise RegraftError('"content" is missing.')
    fields["content"] = "" if content is None else _join_text_parts(content)
    return fields


def _join_text_parts(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, Sequence):
        raise RegraftError(f'"content" must be text or a list of text parts, not {type(content).__name__}.')
    texts = []
    for part in content:
        text = part
        if isinstance(part, Mapping):
            part_type = part.get("type") or "text"
            if part_type not in _TEXT_PART_TYPES:
                raise RegraftError(f'"content" has a part of type {part_type!r}. Only text parts are supported.')
            text = part.get("text")
        if not isinstance(text, str):
            raise RegraftError(f'"content" has a part without "text": {reprlib.repr(part)}.')
        texts.append(text)
    return "".join(texts)


def _pop_reasoning(fields: dict[str, Any]) -> str:
    reasoning = ""
    for name in _REASONING_FIELDS:
        value = fields.pop(name, "")
        if not isinstance(value, str):
            raise RegraftError(f'"{name}" must be text, not {type(value).__name__}.')
        if not reasoning and value.strip():
            reasoning = value
    return reasoning


def _pop_tool_calls(fields: dict[str, Any]) -> list[dict[str, Any]]:
    legacy_call = fields.pop("function_call", None)
    calls = _parse_json(fields.pop("tool_calls", None) or [], '"tool_calls"')
    if legacy_call and not calls:
        calls = [_parse_json(legacy_call, '"function_call"')]
    if not isinstance(calls, list | tuple):
        raise RegraftError(f'"tool_calls" must be a list, not {type(calls).__name__}.')
    normalized_calls = []
    for call in calls:
        function = _get_function(call, '"tool_calls"')
        arguments = _parse_json(function.get("arguments") or {}, '"tool_calls" arguments')
        if not isinstance(arguments, Mapping):
            raise RegraftError(f'"tool_calls" arguments must be a JSON object, not {reprlib.repr(arguments)}.')
        normalized_call = {"id": call["id"]} if call.get("id") else {}
        normalized_call |= {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
        normalized_calls.append(normalized_call)
    return normalized_calls


def _get_function(entry: object, field_name: str) -> dict[str, Any]:
    """Return the function of a tool definition or call, which may be nested under "function"."""
    function = entry.get("function") or entry if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RegraftError(f'{field_name} has an entry without a function "name": {reprlib.repr(entry)}.')
    return {name: value for name, value in function.items() if name != "type" and value is not None}


def _parse_json(value: object, field_name: str) -> object:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RegraftError(f"{field_name}: invalid JSON ({error}).") from error
