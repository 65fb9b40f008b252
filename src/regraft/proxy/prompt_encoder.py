"""Renders and tokenizes one input for each model of an ensemble."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import datetime

from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint
from regraft.proxy.recipe import Shot, insert_shots
from regraft.storage.hashing import hash_values
from regraft.tokenization.alignment import VocabularyAlignment
from regraft.tokenization.chat_template import (
    PromptFormat,
    RenderOptions,
    encode_continuation,
    encode_text,
    select_prompt_format,
)
from regraft.tokenization.conversation import Conversation, Tools, as_conversation, normalize_messages, normalize_tools
from regraft.tokenization.reasoning import ThinkTags, find_open_think_tags
from regraft.tokenization.tool_calls import ToolFormat, add_tool_support

Template = str | Mapping[str, str] | None
TemplateKwargs = Mapping[str, object]

ROLES = ("base", "expert", "anti_expert")
_MAX_CHARACTERS_PER_TOKEN = 100  # a text with more than this for each token of context is refused untokenized
_FIXED_DATE = datetime(2025, 1, 1)  # printed by chat templates in cache keys and training examples
_MAX_FEW_SHOT_CONTEXT_FRACTION = 0.75


class ContextLengthError(RegraftError):
    """A prompt or a continuation does not fit in the context of a model."""


@dataclass(frozen=True)
class EncodedPrompt:
    """One request's input, as each model of the ensemble receives it."""

    token_ids: list[list[int]]  # in the order of `Ensemble.checkpoints`
    stop_strings: list[str]
    is_reply: bool  # the output is an assistant message, which may contain reasoning
    is_continuation: bool = False  # the prompt has the beginning of that message
    open_think_tags: ThinkTags | None = None  # the reasoning block that the prompt leaves open
    base_stop_strings: list[str] = field(default_factory=list)  # also apply if every alpha is 0
    fixed_date_texts: list[str] | None = None  # the prompts on a fixed date, if a chat template prints the date
    few_shot_token_ids: list[int] | None = None  # the base's prompt with the recipe's examples, if they fit
    shots: Sequence[Shot] = ()  # those examples

    @property
    def cache_key(self) -> str:
        """A hash of the prompt that does not depend on the current date."""
        return hash_values(self.fixed_date_texts or self.token_ids, self.stop_strings, self.is_reply, self.shots)


@dataclass(frozen=True)
class PromptTarget:
    """One model, with what decides its prompt format."""

    checkpoint: Checkpoint
    role: str
    learned_template: str | None
    chat_template_owner: Checkpoint  # the model whose chat template `template="chat"` selects


class PromptEncoder:
    """Encodes prompts and continuations, and checks them against the models' contexts and vocabularies."""

    def __init__(
        self,
        targets: Sequence[PromptTarget],
        vocabulary: VocabularyAlignment,
        template: Template,
        chat_template_kwargs: TemplateKwargs | None = None,
    ) -> None:
        self.chat_template_kwargs = _check_template_kwargs(chat_template_kwargs)
        self._targets = targets
        self._checkpoints = [target.checkpoint for target in targets]
        self._vocabulary = vocabulary
        self._answer_model_index = min(1, len(targets) - 1)  # the first expert, or the base alone
        self.template = template
        self.shots: Sequence[Shot] = ()  # few-shot examples for the base
        context_lengths = [checkpoint.context_length for checkpoint in self._checkpoints]
        self.context_length = min(filter(None, context_lengths), default=None)
        self.formats = self._select_formats(template)

    @property
    def eos_token_id(self) -> int:
        """The token that closes an answer: the first expert's own, if all the models know it."""
        eos_token_ids = self._vocabulary.eos_token_ids
        if not eos_token_ids:
            raise RegraftError(f"{self._checkpoints[0].name} has no end token, so an answer could never stop.")
        is_byte_aligned = self._answer_model_index in self._vocabulary.byte_aligned_indices
        token_id = self._checkpoints[0 if is_byte_aligned else self._answer_model_index].end_of_turn_token_id
        return token_id if token_id is not None and token_id in eos_token_ids else min(eos_token_ids)

    def get_explicit_templates(self, template: Template = None) -> list[str | None]:
        """Return each model's template: the given one, else the one that it learned, else None."""
        template = self.template if template is None else template
        by_role = dict.fromkeys(ROLES, template) if isinstance(template, str) else dict(template or {})
        unknown_roles = by_role.keys() - ROLES
        if unknown_roles:
            raise RegraftError(f"A template is given for {min(unknown_roles)!r}. The roles are {', '.join(ROLES)}.")
        return [by_role.get(target.role) or target.learned_template for target in self._targets]

    def with_formats(self, formats: Sequence[PromptFormat]) -> PromptEncoder:
        """Return a copy whose default formats are `formats`."""
        encoder = copy(self)
        encoder.formats = list(formats)
        return encoder

    def encode(
        self,
        prompt: str | Conversation,
        template: Template = None,
        *,
        chat_template_kwargs: TemplateKwargs | None = None,
        tools: Tools | None = None,
    ) -> EncodedPrompt:
        """Encode a text unchanged for every model, or a conversation in each model's format."""
        if not isinstance(prompt, str):
            return self.encode_chat(prompt, template, chat_template_kwargs=chat_template_kwargs, tools=tools)
        if chat_template_kwargs or tools:
            raise RegraftError("`chat_template_kwargs` and `tools` need a list of messages, and the prompt is a text.")
        return self.encode_text(prompt)

    def encode_text(self, text: str) -> EncodedPrompt:
        """Give every model the same text."""
        if not isinstance(text, str):
            raise RegraftError(f"A prompt is text, not {type(text).__name__}. For a conversation, use chat.")
        if not text.strip():
            raise RegraftError("The prompt is empty.")
        self._check_character_count(len(text))
        token_ids = [encode_text(text, checkpoint.tokenizer) for checkpoint in self._checkpoints]
        return self._check_prompt(EncodedPrompt(token_ids, [], is_reply=False))

    def encode_token_ids(self, token_ids: list[int]) -> EncodedPrompt:
        """Give every model exactly these tokens, or their text if it has another tokenizer."""
        unknown_ids = set(token_ids) - self._vocabulary.shared_token_ids
        if unknown_ids:
            raise RegraftError(f"The prompt has the token id {min(unknown_ids)}, which not all of the models know.")
        token_ids_by_model = [token_ids] * len(self._checkpoints)
        for index in self._vocabulary.byte_aligned_indices:
            tokenizer = self._checkpoints[index].tokenizer
            text = str(self._checkpoints[0].tokenizer.decode(token_ids, skip_special_tokens=True))
            token_ids_by_model[index] = encode_text(text or tokenizer.bos_token or tokenizer.eos_token or "", tokenizer)
        return self._check_prompt(EncodedPrompt(token_ids_by_model, [], is_reply=False))

    def encode_chat(
        self,
        conversation: str | Conversation,
        template: Template = None,
        *,
        chat_template_kwargs: TemplateKwargs | None = None,
        tools: Tools | None = None,
    ) -> EncodedPrompt:
        """Render a conversation in each model's format. A final assistant message is continued."""
        messages = _prepare_prompt_messages(conversation)
        options = self._create_render_options(chat_template_kwargs, tools)
        formats = self._add_tool_fallback(self._get_formats(template), messages, options)
        return self._encode_messages(messages, formats, options)

    def encode_assistant_turn(
        self,
        conversation: Conversation,
        *,
        chat_template_kwargs: TemplateKwargs | None = None,
        tools: Tools | None = None,
    ) -> tuple[EncodedPrompt, list[int]]:
        """Return the prompt and the target token ids for the assistant message that ends `conversation`.

        The target is the whole message as the first expert's format renders it, with reasoning, tool calls and the
        end-of-turn token. Templates print a fixed date, so that training data is the same on every day.
        """
        *history, message = normalize_messages(conversation)
        if message["role"] != "assistant" or not history or history[-1]["role"] == "assistant":
            raise RegraftError("A training target is an assistant message that follows a user or tool message.")
        options = replace(self._create_render_options(chat_template_kwargs, tools), date=_FIXED_DATE)
        prompt_format = self.formats[self._answer_model_index]
        # Only the other models get the fallback: a target is always in the trained model's own syntax.
        fallback_formats = self._add_tool_fallback(self.formats, history, options)
        formats = [
            default if default == prompt_format else fallback
            for default, fallback in zip(self.formats, fallback_formats, strict=True)
        ]
        prompt = self._encode_messages(as_conversation(history), formats, options)
        answer = prompt_format.render_answer(history, message, options)
        self._check_character_count(len(answer))
        prompt_text = prompt_format.render_prompt(history, options)
        token_ids = encode_continuation(prompt_text, answer, self._checkpoints[0].tokenizer)
        # A tool call may end with its own end token, such as <|call|> or <|eom_id|>, and then whitespace.
        end_indices = [index for index, token_id in enumerate(token_ids) if token_id in self._vocabulary.eos_token_ids]
        if end_indices and not self._checkpoints[0].tokenizer.decode(token_ids[end_indices[-1] + 1 :]).strip():
            del token_ids[end_indices[-1] + 1 :]
        else:
            token_ids.append(self.eos_token_id)
        self.check_continuation(prompt, token_ids)
        return prompt, token_ids

    def encode_continuation(
        self,
        prompt: str | Conversation,
        text: str,
        template: Template = None,
        *,
        chat_template_kwargs: TemplateKwargs | None = None,
        tools: Tools | None = None,
    ) -> list[int]:
        """Return the tokens of `text` as it follows `prompt`."""
        if not isinstance(text, str):
            raise RegraftError(f"A continuation is text, not {type(text).__name__}.")
        self._check_character_count(len(text))
        if not isinstance(prompt, str):
            messages = _prepare_prompt_messages(prompt)
            options = self._create_render_options(chat_template_kwargs, tools)
            formats = self._add_tool_fallback(self._get_formats(template), messages, options)
            prompt_format = formats[self._answer_model_index]
            prompt = prompt_format.render_prompt(messages, options)
            if text and messages[-1]["role"] != "assistant":
                text = prompt_format.format_answer(text)
        return encode_continuation(prompt, text, self._checkpoints[0].tokenizer)

    def check_continuation(self, prompt: EncodedPrompt, token_ids: list[int]) -> None:
        """Raise if the continuation exceeds a context, or has a token that some model lacks."""
        remaining_tokens = self.get_remaining_context(prompt)
        if len(token_ids) > remaining_tokens:
            raise ContextLengthError(
                f"The answer has {len(token_ids):,} tokens, and the context has {remaining_tokens:,} left."
            )
        shared_ids = self._vocabulary.shared_token_ids
        unknown_ids = (
            set(token_ids[:-1]) - shared_ids or set(token_ids[-1:]) - shared_ids - self._vocabulary.eos_token_ids
        )
        if unknown_ids:
            token = self._checkpoints[0].tokenizer.convert_ids_to_tokens(min(unknown_ids))
            raise RegraftError(f"The answer has the token {token!r}, which not all of the models know.")

    def get_remaining_context(self, prompt: EncodedPrompt) -> float:
        """Return how many tokens can follow the prompt; infinity if no model has a limit."""
        remaining_counts = [
            checkpoint.context_length - len(token_ids)
            for checkpoint, token_ids in zip(self._checkpoints, prompt.token_ids, strict=True)
            if checkpoint.context_length
        ]
        return min(remaining_counts, default=math.inf)

    def _add_tool_fallback(
        self, formats: list[PromptFormat], messages: Conversation, options: RenderOptions
    ) -> list[PromptFormat]:
        """Return `formats`, or formats that write tools as ordinary text if one of them cannot render the tools."""
        uses_tools = options.tools or any(
            message.get("tool_calls") or message["role"] == "tool" for message in messages
        )
        if not uses_tools or isinstance(formats[0], ToolFormat):
            return formats
        try:
            for prompt_format in formats:
                prompt_format.render_prompt(messages, options)
        except RegraftError:
            formats, _ = add_tool_support(formats, formats[self._answer_model_index], self._vocabulary)
        return formats

    def _encode_messages(
        self, messages: Conversation, formats: list[PromptFormat], options: RenderOptions
    ) -> EncodedPrompt:
        texts = [prompt_format.render_prompt(messages, options) for prompt_format in formats]
        self._check_character_count(max(map(len, texts)))
        token_ids = [
            encode_text(text, checkpoint.tokenizer, add_special_tokens=not prompt_format.is_chat_template)
            for text, checkpoint, prompt_format in zip(texts, self._checkpoints, formats, strict=True)
        ]
        fixed_date_texts = None
        if any(prompt_format.uses_date for prompt_format in formats):
            fixed_date_options = replace(options, date=_FIXED_DATE)
            fixed_date_texts = [prompt_format.render_prompt(messages, fixed_date_options) for prompt_format in formats]
        is_continuation = messages[-1]["role"] == "assistant"
        prefill = messages[-1]["content"] if is_continuation else ""
        prompt = EncodedPrompt(
            token_ids,
            self._select_stop_strings(formats),
            is_reply=True,
            is_continuation=is_continuation,
            open_think_tags=(
                find_open_think_tags(texts[self._answer_model_index], prefill) or find_open_think_tags(texts[0])
            ),
            base_stop_strings=formats[0].stop_strings,
            fixed_date_texts=fixed_date_texts,
        )
        self._check_prompt(prompt)
        return self._add_shots(prompt, messages, formats[0], options) if self.shots else prompt

    def _add_shots(
        self, prompt: EncodedPrompt, messages: Conversation, base_format: PromptFormat, options: RenderOptions
    ) -> EncodedPrompt:
        """Return `prompt` with the base's few-shot prompt, unless that leaves too little context for the reply."""
        base = self._checkpoints[0]
        text = base_format.render_prompt(insert_shots(messages, self.shots), options)
        token_ids = encode_text(text, base.tokenizer, add_special_tokens=not base_format.is_chat_template)
        if base.context_length and len(token_ids) > base.context_length * _MAX_FEW_SHOT_CONTEXT_FRACTION:
            return prompt
        return replace(prompt, few_shot_token_ids=token_ids, shots=self.shots)

    def _select_stop_strings(self, formats: list[PromptFormat]) -> list[str]:
        """An expert with a chat template ends its turn with a token, so the other roles' stop strings don't apply."""
        expert_formats = [formats[index] for index, target in enumerate(self._targets) if target.role == "expert"]
        if any(prompt_format.is_chat_template for prompt_format in expert_formats):
            formats = expert_formats
        return sorted({stop_string for prompt_format in formats for stop_string in prompt_format.stop_strings})

    def _create_render_options(self, chat_template_kwargs: TemplateKwargs | None, tools: Tools | None) -> RenderOptions:
        template_kwargs = self.chat_template_kwargs | _check_template_kwargs(chat_template_kwargs)
        return RenderOptions(template_kwargs, normalize_tools(tools))

    def _get_formats(self, template: Template) -> list[PromptFormat]:
        return self.formats if template is None else self._select_formats(template)

    def _select_formats(self, template: Template) -> list[PromptFormat]:
        return [
            select_prompt_format(name or "auto", target.checkpoint.tokenizer, target.chat_template_owner.tokenizer)
            for target, name in zip(self._targets, self.get_explicit_templates(template), strict=True)
        ]

    def _check_character_count(self, character_count: int) -> None:
        if self.context_length and character_count > self.context_length * _MAX_CHARACTERS_PER_TOKEN:
            raise ContextLengthError(
                f"The text has {character_count:,} characters, far past the context of {self.context_length:,} tokens."
            )

    def _check_prompt(self, prompt: EncodedPrompt) -> EncodedPrompt:
        """The messages name a model by its role, because a server passes them to clients."""
        for target, token_ids in zip(self._targets, prompt.token_ids, strict=True):
            checkpoint = target.checkpoint
            role = target.role.replace("_", "-")
            if not token_ids:
                raise RegraftError("The prompt is empty once tokenized.")
            if checkpoint.context_length and len(token_ids) >= checkpoint.context_length:
                raise ContextLengthError(
                    f"The prompt is {len(token_ids):,} tokens long, and the {role} has a context of "
                    f"{checkpoint.context_length:,}, answer included. Shorten the prompt."
                )
            if max(token_ids) >= checkpoint.vocab_size:
                token = checkpoint.tokenizer.convert_ids_to_tokens(max(token_ids))
                raise RegraftError(f"The prompt has the token {token!r}, which the {role} has no embedding for.")
        return prompt


def _check_template_kwargs(template_kwargs: TemplateKwargs | None) -> dict[str, object]:
    if template_kwargs is None:
        return {}
    if not isinstance(template_kwargs, Mapping) or not all(isinstance(name, str) for name in template_kwargs):
        raise RegraftError('`chat_template_kwargs` must map names to values, as in {"enable_thinking": false}.')
    return dict(template_kwargs)


def _prepare_prompt_messages(conversation: str | Conversation) -> Conversation:
    """Normalize a conversation to generate from. An empty final assistant message has nothing to continue."""
    messages = as_conversation(conversation)
    last_message = messages[-1]
    if last_message["role"] != "assistant":
        return messages
    if last_message.get("tool_calls"):
        raise RegraftError('A final assistant message with "tool_calls" cannot be continued. Add the tool results.')
    if last_message["content"].strip():
        return messages
    if last_message.get("reasoning_content"):
        raise RegraftError('A final assistant message with only "reasoning_content" cannot be continued.')
    return _prepare_prompt_messages(messages[:-1])
