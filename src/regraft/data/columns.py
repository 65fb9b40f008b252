"""Roles: finds the columns that hold a prompt, an answer, a text or a label, and extracts their values."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, Self

from regraft.errors import RegraftError

type ColumnPath = list[str]  # a column name, followed by the keys and indexes inside its value
type Message = dict[str, Any]

_NAME_SEPARATORS = re.compile(r"[\s_-]+")
_CONVERSATION_COLUMNS = ("messages", "conversation", "conversations")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_MESSAGE_KEYS = {"role", "content", "name", "weight", "reasoning_content", "tool_calls", "tool_call_id"}
_PAIR_COLUMNS = (
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence_a", "sentence_b"),
)


class TextPair(str):
    """A sentence pair. Its string value is both sentences, separated by a blank line."""

    first: str
    second: str

    def __new__(cls, first: str, second: str) -> Self:
        pair = super().__new__(cls, f"{first}\n\n{second}")
        pair.first = first
        pair.second = second
        return pair

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.first, self.second


class ColumnIndex:
    """Looks up columns by name, ignoring letter case and the choice of space, hyphen or underscore."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names: dict[str, list[str]] = {}
        for name in names:
            self._names.setdefault(_normalize_name(name), []).append(name)

    def find_path(self, expression: str) -> ColumnPath:
        """Resolve a column name or a path such as `answers.0.text`. Return an empty list if there is no match."""
        for column, *keys in ([expression], expression.split(".")):
            matches = self._names.get(_normalize_name(column), [])
            if column in matches:
                return [column, *keys]
            if len(matches) > 1:
                raise RegraftError(f"{matches[0]!r} and {matches[1]!r} are the same column name. Rename one.")
            if matches:
                return [matches[0], *keys]
        return []

    def find_joined_paths(self, expression: str) -> list[ColumnPath]:
        """Resolve an expression such as `title+body`. Return an empty list unless every part matches."""
        path = self.find_path(expression)
        if path:
            return [path]
        paths = [self.find_path(part) for part in expression.split("+")]
        return paths if all(paths) else []


class ColumnSelection(NamedTuple):
    """The columns that a role reads."""

    paths: Sequence[ColumnPath]  # their values are joined
    pair_paths: Sequence[ColumnPath] = ()  # the second sentence of a pair


@dataclass(frozen=True)
class Role:
    """A value that a command needs from each row. The base class extracts text.

    Attributes:
        name: The role's key in `Source.columns`.
        default_names: Groups of column names, in order of priority. Two matches within one group are ambiguous.
        required: Whether a missing column or an empty value is an error.
        context_columns: Columns that are appended to the default column, such as Alpaca's "input".
    """

    name: str
    default_names: tuple[tuple[str, ...], ...]
    required: bool = True
    context_columns: tuple[str, ...] = ()

    @property
    def option(self) -> str:
        """The parameter that selects this role's column, formatted for an error message."""
        return f'`columns["{self.name}"]`'

    def select_columns(self, index: ColumnIndex, choices: Mapping[str, str]) -> ColumnSelection:
        """Return the columns that `choices` names for this role, or else its default ones. There may be none."""
        if choices.get(self.name):
            return ColumnSelection(index.find_joined_paths(choices[self.name]))
        for names in self.default_names:
            candidates = [index.find_path(name) or index.find_path(f"{name}s") for name in names]
            paths = [path for path in candidates if path]
            if len(paths) > 1:
                raise RegraftError(
                    f"{paths[0][0]!r} and {paths[1][0]!r} could each be the {self.name}. Use {self.option}."
                )
            if not paths:
                continue
            if _normalize_name(paths[0][0]) not in _CONVERSATION_COLUMNS:
                context_paths = map(index.find_path, self.context_columns)
                paths += [path for path in context_paths if path and path != paths[0]]
            return ColumnSelection(paths)
        return ColumnSelection([])

    def extract_value(self, fields: Mapping[str, object], selection: ColumnSelection) -> object:
        """Return this role's value in the row `fields`, or None if it is empty."""
        return _join_texts(fields, selection.paths)


class ConversationRole(Role):
    """A role whose value is text or a list of chat messages."""

    def extract_value(self, fields: Mapping[str, object], selection: ColumnSelection) -> object:
        if len(selection.paths) == 1:
            [path] = selection.paths
            value = _get_nested_value(fields, path)
            if isinstance(value, str) and value.startswith("[") and _normalize_name(path[-1]) in _CONVERSATION_COLUMNS:
                value = _parse_json(value, path)
            if isinstance(value, list) and all(isinstance(message, dict) for message in value):
                return [_normalize_message(message) for message in value] or None
        return super().extract_value(fields, selection)


class HistoryRole(Role):
    """Earlier turns, given as messages or as `[user, assistant]` pairs. The value is a list of messages."""

    def extract_value(self, fields: Mapping[str, object], selection: ColumnSelection) -> object:
        messages: list[Message] = []
        for path in selection.paths:
            for turn in _get_list(fields, path):
                if isinstance(turn, dict):
                    messages.append(_normalize_message(turn))
                elif isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn):
                    messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
                else:
                    raise RegraftError(f"{'.'.join(path)!r} must hold messages or [user, assistant] pairs.")
        return messages or None


class ToolsRole(Role):
    """Tool definitions. The value is a list of dicts."""

    def extract_value(self, fields: Mapping[str, object], selection: ColumnSelection) -> object:
        tools: list[object] = []
        for path in selection.paths:
            tools += _get_list(fields, path)
            if not all(isinstance(tool, dict) for tool in tools):
                raise RegraftError(f"{'.'.join(path)!r} must hold a list of tool definitions, each a JSON object.")
        return tools or None


class ClassifierInputRole(Role):
    """A role whose value is text, or a `TextPair` if the row has the two columns of a sentence pair."""

    def select_columns(self, index: ColumnIndex, choices: Mapping[str, str]) -> ColumnSelection:
        choice = choices.get(self.name)
        pair_choice = choices.get("text_pair")
        if pair_choice:
            pair_paths = index.find_joined_paths(pair_choice)
            paths = self._select_first_sentence(index, choices, pair_choice)
            if paths and not pair_paths:
                raise RegraftError(f'no column {pair_choice!r}. Check `columns["text_pair"]`.')
            if paths and paths == pair_paths:
                raise RegraftError(f"{pair_choice!r} can't be both sentences. Name the first with {self.option}.")
            return ColumnSelection(paths, pair_paths)
        for first, second in _PAIR_COLUMNS:
            if choice:
                is_selected = _normalize_name(choice) == f"{first}+{second}"
            else:
                is_selected = first == "text" or not index.find_path("text")
            if is_selected and index.find_path(first) and index.find_path(second):
                return ColumnSelection([index.find_path(first)], [index.find_path(second)])
        return super().select_columns(index, choices)

    def extract_value(self, fields: Mapping[str, object], selection: ColumnSelection) -> object:
        first = _join_texts(fields, selection.paths)
        second = _join_texts(fields, selection.pair_paths)
        return TextPair(first, second) if first and second else first

    def _select_first_sentence(
        self, index: ColumnIndex, choices: Mapping[str, str], pair_choice: str
    ) -> Sequence[ColumnPath]:
        for first, second in _PAIR_COLUMNS:
            if not choices.get(self.name) and second == _normalize_name(pair_choice) and index.find_path(first):
                return [index.find_path(first)]
        return super().select_columns(index, choices).paths


PROMPT = ConversationRole(
    "prompt",
    (("messages", "conversation"), ("prompt", "question", "instruction", "problem", "query"), ("input",), ("text",)),
    context_columns=("input", "context", "instances.0.input"),
)
ANSWER = ConversationRole(
    "answer",
    (("answer", "completion", "response", "output"), ("solution", "target", "instances.0.output"), ("label",)),
)
SYSTEM = Role("system", (("system", "system_prompt", "system_message"),), required=False)
HISTORY = HistoryRole("history", (("history",),), required=False)
TOOLS = ToolsRole("tools", (("tools",),), required=False)
TEXT = ClassifierInputRole(
    "text", (("text",), ("review", "review_text", "sentence", "tweet", "comment", "content", "body", "message"))
)
LABEL = Role("label", (("label",), ("class", "category", "sentiment", "target", "polarity")))


def _normalize_name(name: str) -> str:
    return _NAME_SEPARATORS.sub("_", name.strip().casefold())


def _normalize_message(fields: Mapping[str, object]) -> Message:
    """Convert ShareGPT's keys and roles, and any letter case, to the OpenAI spelling. Other fields are kept."""
    message: Message = {"role": None, "content": None}
    for key, value in fields.items():
        if value is None:  # Arrow fills in null for the fields that only other messages have
            continue
        normalized_key = _normalize_name(key)
        normalized_key = _SHAREGPT_KEYS.get(normalized_key, normalized_key)
        if normalized_key not in _MESSAGE_KEYS:
            message[key] = value
        elif key == normalized_key or message.get(normalized_key) is None:
            message[normalized_key] = value
    if message["role"] is None:
        raise RegraftError(f"a message has no 'role'; its fields are {', '.join(map(repr, fields))}.")
    role = _normalize_name(str(message["role"]))
    message["role"] = _SHAREGPT_ROLES.get(role, role)
    return message


def _get_nested_value(value: object, path: ColumnPath) -> object:
    for key in path:
        if isinstance(value, list) and key.isdecimal():
            value = value[int(key)] if int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def _parse_json(text: str, path: ColumnPath) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise RegraftError(f"{'.'.join(path)!r} is not JSON ({error}).") from error


def _get_list(fields: Mapping[str, object], path: ColumnPath) -> list[object]:
    """Return the list at `path`, which a CSV or Excel cell holds as JSON text."""
    value = _get_nested_value(fields, path)
    if isinstance(value, str):
        value = _parse_json(value, path) if value.strip() else None
    if value is None:
        return []
    if not isinstance(value, list):
        raise RegraftError(f"{'.'.join(path)!r} holds a {type(value).__name__}, not a list.")
    return value


def _join_texts(fields: Mapping[str, object], paths: Sequence[ColumnPath]) -> str | None:
    texts = [_convert_to_text(_get_nested_value(fields, path), path) for path in paths]
    return "\n\n".join(text for text in texts if text.strip()) or None


def _convert_to_text(value: object, path: ColumnPath) -> str:
    if isinstance(value, list | dict | bytes):
        name = ".".join(path)
        raise RegraftError(f"{name!r} holds a {type(value).__name__}, not text. Name a part of it, as in {name}.0.")
    if isinstance(value, float):
        if not math.isfinite(value):
            return ""
        return format(Decimal(repr(value)).normalize(), "f")  # 18.0 becomes 18, and 1e-05 becomes 0.00001
    return "" if value is None else str(value)
