"""Reads examples for training, calibration and evaluation in the OpenAI, ShareGPT and Alpaca formats."""

import json
import logging
import random
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from regraft.data.columns import ANSWER, HISTORY, PROMPT, SYSTEM, TOOLS, ColumnSelection, ConversationRole, Role
from regraft.data.reader import Record, read_records
from regraft.data.source import DataInput, as_source
from regraft.errors import RegraftError, add_error_location
from regraft.models.checkpoint import Checkpoint
from regraft.proxy.evaluation.answers import AnswerProtocol, find_marked_answer, remove_calculator_annotations
from regraft.proxy.evaluation.numerals import parse_number
from regraft.proxy.metadata import HELD_OUT_FILE
from regraft.proxy.recipe import Shot, load_private_rows, save_private_rows
from regraft.storage.hashing import hash_values
from regraft.storage.seen_rows import SeenRows
from regraft.tokenization.conversation import (
    Conversation,
    Message,
    Tools,
    as_conversation,
    normalize_messages,
    normalize_tools,
)
from regraft.tokenization.reasoning import THINK_TAGS, split_reasoning

logger = logging.getLogger(__name__)

_SHORT_ANSWER = re.compile(r"\S+(?: \S+){0,4}")
_MEDIA_COLUMNS = ("images", "videos", "audios")
_MESSAGE_LEVEL_FIELDS = ("reasoning", "reasoning_content", "tool_calls")
_DEFAULT_SHOT_COUNT = 5
_MAX_DEFAULT_SHOT_TOKENS = 1024
_TOKENS_PER_SHOT_TEMPLATE = 16  # an allowance for the role markers around one example


@dataclass(frozen=True)
class Example:
    """A prompt and the assistant message that should follow it.

    Attributes:
        messages: The normalized prompt messages.
        reply: The normalized assistant message.
        location: The row's position, for error messages.
        tools: The tool definitions that the prompt offers.
        chat_template_kwargs: The row's own template variables.
        alternative_replies: Further correct replies to the same prompt.
    """

    messages: Conversation
    reply: Message
    location: str
    tools: Tools | None = None
    chat_template_kwargs: Mapping[str, object] | None = None
    alternative_replies: tuple[Message, ...] = ()

    @property
    def question(self) -> str:
        """The content of the last prompt message."""
        return str(self.messages[-1]["content"])

    @property
    def answer(self) -> str:
        """The content of the reply, without a reasoning block."""
        content = str(self.reply["content"])
        tags = next((tags for tags in THINK_TAGS if tags.end in content), None)
        return split_reasoning(content, tags)[1] if tags else content

    @property
    def dialogue_text(self) -> str:
        """The prompt's contents without system messages, by which `SeenRows` identifies the example."""
        return "\n".join(message["content"] for message in self.messages if message["role"] != "system")

    @cached_property
    def prompt_key(self) -> str:
        """A hash that is equal for examples with the same prompt."""
        return hash_values([_get_rendered_fields(message) for message in self.messages], self.tools)

    @property
    def has_reasoning(self) -> bool:
        """Whether the reply has `reasoning_content` or a reasoning block."""
        return bool(self.reply.get("reasoning_content")) or self.answer != self.reply["content"]

    @property
    def has_only_final_answer(self) -> bool:
        """Whether the reply is a number or a few words, with no reasoning and no tool call."""
        return not self.has_reasoning and not self.reply.get("tool_calls") and _is_final_answer(self.answer)

    def get_target_reply(self, protocol: AnswerProtocol) -> Message:
        """Return the reply as a model should generate it under `protocol`."""
        if protocol == "worked" or self.reply.get("tool_calls"):
            return {**self.reply, "content": remove_calculator_annotations(self.reply["content"]).strip()}
        final_answer = find_marked_answer(self.answer)
        if not final_answer and not _is_final_answer(self.answer):
            raise RegraftError(f"{self.location}: no final answer is marked. End the solution with '#### ANSWER'.")
        return {"role": "assistant", "content": final_answer or self.answer.strip()}

    def get_target_text(self, protocol: AnswerProtocol) -> str:
        """Return the content of the target reply, without a reasoning block."""
        return replace(self, reply=self.get_target_reply(protocol)).answer

    def iter_references(self) -> Iterator[Example]:
        """Yield one example for each correct reply."""
        for reply in (self.reply, *self.alternative_replies):
            yield replace(self, reply=reply, alternative_replies=())

    def iter_turns(self) -> Iterator[Example]:
        """Yield one example for each assistant message that is a training target.

        A message with `weight` 0 is context only, and so is a greeting before the first user message.
        """
        has_user_message = False
        for index, message in enumerate(self.messages):
            has_user_message = has_user_message or message["role"] == "user"
            if has_user_message and _is_target(message):
                yield replace(self, messages=self.messages[:index], reply=message, alternative_replies=())
        yield from self.iter_references()

    def to_shot(self, protocol: AnswerProtocol) -> Shot:
        """Return the question and the target text."""
        return self.question, self.get_target_text(protocol)

    def to_dict(self) -> dict[str, object]:
        """Return the JSON form that `save_local_examples` stores."""
        return {
            "messages": [_get_rendered_fields(message) for message in self.messages],
            "replies": [_get_rendered_fields(reply) for reply in (self.reply, *self.alternative_replies)],
            "tools": self.tools,
            "chat_template_kwargs": self.chat_template_kwargs,
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any], location: str) -> Example:
        """Invert `to_dict`."""
        reply, *alternatives = fields["replies"]
        return cls(
            fields["messages"], reply, location, fields["tools"], fields["chat_template_kwargs"], tuple(alternatives)
        )


class LocalExamples(NamedTuple):
    """The rows of an expert's training data that calibration and evaluation use by default."""

    held_out: list[Example]
    shots: list[Example]  # training rows, selected as few-shot examples


class _ReferencesRole(ConversationRole):
    """An answer, which may also be a list of alternative texts. The value is a text or a list."""

    def extract_value(self, fields: Mapping[str, object], selection: ColumnSelection) -> object:
        path = selection.paths[0] if len(selection.paths) == 1 else []
        value = fields.get(path[0]) if len(path) == 1 else None
        if isinstance(value, str) and value.startswith('["') and path[0].casefold() in ("answers", "references"):
            with suppress(ValueError):
                value = json.loads(value)  # a list in a CSV cell
        if not isinstance(value, list) or any(isinstance(item, dict | list) for item in value):
            return super().extract_value(fields, selection)
        texts = [Role.extract_value(self, {path[0]: item}, selection) for item in value]
        return [text for text in texts if text] or None


_REFERENCES = _ReferencesRole(ANSWER.name, (*ANSWER.default_names, ("reference",)), required=False)
_TOOLS = replace(TOOLS, default_names=(*TOOLS.default_names, ("functions",)))


def read_examples(data: DataInput, default_split: str) -> list[Example]:
    """Return one example for each row. A conversation that ends with an assistant message needs no answer column."""
    examples = []
    source = as_source(data)
    skipped_count = 0
    unused_columns: set[str] = set()
    for record in read_records(source, [PROMPT, _REFERENCES, SYSTEM, HISTORY, _TOOLS], default_split):
        with add_error_location(record.location):
            example = _create_example(record)
        if example:
            examples.append(example)
        else:
            skipped_count += 1
        unused_columns.update(name for name in _MESSAGE_LEVEL_FIELDS if record.fields.get(name))
    if not examples:
        raise RegraftError(f'Every assistant message in {source.name} has "weight" 0, so there is no answer to use.')
    if skipped_count:
        logger.warning('Skipping %d rows in which every assistant message has "weight" 0.', skipped_count)
    unused_columns.difference_update("+".join(source.columns.values()).split("+"))
    for name in sorted(unused_columns):
        logger.warning('The column "%s" is not used. It is read only as a field of an assistant message.', name)
    return examples


def build_conversation(prompt: str | Conversation, system: str | None, history: Conversation | None) -> Conversation:
    """Return the normalized messages of a row. A leading system message takes precedence over `system`."""
    messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    system_count = int(messages[0].get("role") in ("system", "developer"))
    messages[system_count:system_count] = history or []
    if system and messages[0].get("role") not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system})
    return normalize_messages([_convert_sharegpt_tool_message(message) for message in messages])


def is_answered(messages: Conversation) -> bool:
    """Return whether the last message is the assistant's."""
    return messages[-1].get("role") == "assistant"


def merge_equal_prompts(examples: Sequence[Example]) -> list[Example]:
    """Return one example for each distinct prompt, with the replies of all its rows."""
    groups: dict[str, list[Example]] = {}
    for example in examples:
        groups.setdefault(example.prompt_key, []).append(example)
    merged_examples = []
    for group in groups.values():
        replies = [reference.reply for example in group for reference in example.iter_references()]
        merged_examples.append(replace(group[0], alternative_replies=tuple(replies[1:])))
    return merged_examples


def count_seen_examples(examples: Sequence[Example], checkpoints: Sequence[Checkpoint]) -> int:
    """Return how many of the prompts one of `checkpoints` was trained on, as far as this machine has recorded."""
    seen_rows = SeenRows(*(checkpoint.weights_fingerprint for checkpoint in checkpoints))
    return sum(seen_rows.has_labeled(example.dialogue_text) for example in examples)


def order_shot_candidates(examples: Sequence[Example], excluded_questions: Collection[str] = ()) -> list[Example]:
    """Return the examples that can be few-shot examples in a seeded random order, one for each question.

    Single-turn examples come first, because a shot has only the last question and its answer.
    """
    candidates = {
        example.question: example
        for example in examples
        if example.messages[-1]["role"] == "user"
        and not example.reply.get("tool_calls")
        and example.answer.strip()
        and example.question not in excluded_questions
    }
    shuffled = random.Random(0).sample(list(candidates.values()), len(candidates))
    return sorted(shuffled, key=lambda example: example.dialogue_text != example.question)


def select_shots(candidates: Sequence[Example], count: int | None, checkpoint: Checkpoint) -> list[Example]:
    """Return the first `count` candidates.

    By default, return the first five that together fit in 1,024 tokens and in half the context of `checkpoint`.
    """
    if count is not None:
        return list(candidates[:count])
    remaining_tokens = _MAX_DEFAULT_SHOT_TOKENS
    if checkpoint.context_length:
        remaining_tokens = min(remaining_tokens, checkpoint.context_length // 2)
    shots: list[Example] = []
    for example in candidates[: 10 * _DEFAULT_SHOT_COUNT]:
        token_ids = checkpoint.tokenizer.encode(f"{example.question}\n{example.answer}", verbose=False)
        token_count = len(token_ids) + _TOKENS_PER_SHOT_TEMPLATE
        if token_count <= remaining_tokens and len(shots) < _DEFAULT_SHOT_COUNT:
            shots.append(example)
            remaining_tokens -= token_count
    return shots


def save_local_examples(expert: Checkpoint, examples: LocalExamples) -> None:
    """Store `examples` in the cache directory under the hash of the expert's weights, which survives a move."""
    rows = {
        "held_out": [example.to_dict() for example in examples.held_out],
        "shots": [example.to_dict() for example in examples.shots],
    }
    save_private_rows(_get_local_examples_key(expert), rows)


def load_local_examples(experts: Sequence[Checkpoint]) -> LocalExamples:
    """Return the rows that training stored on this machine, or those in a format 1 expert's held_out.jsonl."""
    examples = LocalExamples([], [])
    for expert in experts:
        if (expert.directory / HELD_OUT_FILE).exists():
            examples.held_out.extend(read_examples(expert.directory / HELD_OUT_FILE, "validation"))
            continue
        rows = load_private_rows(_get_local_examples_key(expert)) or {"held_out": [], "shots": []}
        for number, fields in enumerate(rows["held_out"], 1):
            examples.held_out.append(Example.from_dict(fields, f"{expert.name}, held-out row {number}"))
        for number, fields in enumerate(rows["shots"], 1):
            examples.shots.append(Example.from_dict(fields, f"{expert.name}, few-shot example {number}"))
    return examples


def _get_local_examples_key(expert: Checkpoint) -> str:
    return hash_values("local-examples-v1", expert.weights_fingerprint)


def _create_example(record: Record) -> Example | None:
    """Return the example for the row's last target message, or None if every assistant message has `weight` 0."""
    prompt, answer, system, history, tools = record.values
    _check_row_fields(record.fields)
    messages = build_conversation(prompt, system, history)
    alternative_replies: list[Message] = []
    if isinstance(answer, list) and isinstance(answer[0], dict):
        messages = [*messages, *build_conversation(answer, None, None)]
    elif answer and not is_answered(messages):
        texts = [answer] if isinstance(answer, str) else answer
        replies: list[Message] = [{"role": "assistant", "content": text} for text in texts]
        messages = [*messages, replies[0]]
        alternative_replies = replies[1:]
    if not is_answered(messages):
        columns = ", ".join(map(repr, record.fields))
        raise RegraftError(f"no answer in {columns}. Fill it in, or name its column with {ANSWER.option}.")
    target_indices = [index for index, message in enumerate(messages) if _is_target(message)]
    if not target_indices:
        return None
    reply = messages[target_indices[-1]]
    if not reply["content"].strip() and not reply.get("tool_calls"):
        raise RegraftError("no answer: the last assistant message is empty. Fill it in, or remove the row.")
    return Example(
        as_conversation(messages[: target_indices[-1]]),
        reply,
        record.location,
        normalize_tools(tools),
        _read_template_kwargs(record.fields),
        tuple(alternative_replies),
    )


def _check_row_fields(fields: Mapping[str, object]) -> None:
    """Refuse the LLaMA-Factory columns that change what a row means."""
    for name in _MEDIA_COLUMNS:
        if isinstance(fields.get(name), list) and fields[name]:
            raise RegraftError(f'"{name}" is not supported: the models read only text.')
    if str(fields.get("kto_tag")).casefold() == "false":
        raise RegraftError('"kto_tag" marks this answer as undesirable. Remove such rows: every answer is imitated.')


def _read_template_kwargs(fields: Mapping[str, object]) -> Mapping[str, object] | None:
    value = fields.get("chat_template_kwargs") or None
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    if value is None:
        return None
    if not isinstance(value, dict):
        raise RegraftError('"chat_template_kwargs" must be a JSON object.')
    return {name: item for name, item in value.items() if item is not None}


def _convert_sharegpt_tool_message(message: Message) -> Message:
    """Convert LLaMA-Factory's `observation` and `function_call` roles. A call's content is a JSON object or list."""
    if message.get("role") == "observation":
        return {**message, "role": "tool"}
    if message.get("role") != "function_call":
        return message
    text = str(message.get("content"))
    tags = next((tags for tags in THINK_TAGS if tags.end in text), None)
    reasoning, text = split_reasoning(text, tags) if tags else (message.get("reasoning_content"), text)
    try:
        calls = json.loads(text)
    except ValueError as error:
        raise RegraftError(f'a "function_call" message is not JSON ({error}).') from error
    tool_calls = calls if isinstance(calls, list) else [calls]
    return {**message, "role": "assistant", "content": "", "reasoning_content": reasoning, "tool_calls": tool_calls}


def _is_target(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def _is_final_answer(text: str) -> bool:
    text = text.strip()
    return parse_number(text) is not None or bool(_SHORT_ANSWER.fullmatch(text) and not find_marked_answer(text))


def _get_rendered_fields(message: Message) -> dict[str, object]:
    """Return the standard fields. Others, such as a timestamp, need not be JSON values."""
    names = ("role", "content", "name", "weight", "reasoning_content", "tool_calls", "tool_call_id")
    return {name: message[name] for name in names if name in message}
