"""Structured output: a logits processor that masks the tokens which a grammar does not allow, using llguidance."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Protocol, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from regraft.devices.transfer import copy_to_device
from regraft.engine.sampling.processors import LogitsBatch, LogitsProcessor
from regraft.engine.sampling_params import SamplingParams
from regraft.errors import RegraftError, get_first_line
from regraft.models.checkpoint import Tokenizer
from regraft.tokenization.alignment import VocabularyAlignment
from regraft.tokenization.reasoning import THINK_TAGS, ThinkTags, has_channels

_MAX_GRAMMAR_CHARACTERS = 1_000_000
_MAX_UNCHECKED_CHARACTERS = 4000  # a grammar of this size cannot nest deeply enough to overflow a stack
_COMPILE_TIMEOUT_SECONDS = 10
# The stack is half of a thread's usual 8 MiB, for a margin.
_TRIAL_PROGRAM = """
import sys, threading
from llguidance import LLMatcher, LLTokenizer

def compile_grammar(grammar):
    LLMatcher.validate_grammar(grammar)  # unlike the next line, it accepts any special token
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()

threading.stack_size(4 << 20)
threading.Thread(target=compile_grammar, args=[sys.stdin.buffer.read().decode()]).start()
"""

# With free whitespace, a model can pad its JSON up to the token limit.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CACHED_GRAMMARS = 32  # for each tokenizer
_CACHED_MASKS = 32  # for each request; more than a draft's length
_PROMPT_TAIL_TOKENS = 8  # enough to hold a closing think tag and the whitespace after it
_BIT_VALUES = np.array([1 << bit for bit in range(8)], np.uint8)


class PromptInfo(Protocol):
    """The attributes of an encoded prompt that determine what may precede the constrained text."""

    @property
    def token_ids(self) -> list[list[int]]: ...
    @property
    def is_reply(self) -> bool: ...
    @property
    def is_continuation(self) -> bool: ...
    @property
    def open_think_tags(self) -> ThinkTags | None: ...


class GrammarProcessor(LogitsProcessor):
    """Masks the tokens that `matcher` does not allow. End tokens are allowed only where the grammar is complete.

    `rollback` only moves a position. The matcher is rewound when a different token is accepted there, so verifying
    a draft reuses the masks that were computed for drafting it.
    """

    def __init__(self, matcher: LLMatcher, eos_token_ids: Collection[int]) -> None:
        self._matcher = matcher
        self._eos_token_ids = eos_token_ids
        self._token_ids: list[int] = []  # those from `_position` on have been rolled back
        self._position = 0
        self._consumed_count = 0  # the matcher consumes `_token_ids` up to an end token or a token that it rejects
        self._masks: dict[int, bytes] = {}  # by position

    @classmethod
    def apply(cls, batch: LogitsBatch, processors: Mapping[int, Self]) -> None:
        row_count, vocab_size = batch.logits.shape
        byte_count = (vocab_size + 7) // 8
        bitmasks = np.full((row_count, byte_count, 1), 0xFF, np.uint8)
        for row, processor in processors.items():
            bitmask = processor._get_bitmask()
            bitmasks[row, :, 0] = np.frombuffer(bitmask, np.uint8, byte_count) if bitmask else 0
        device = batch.logits.device
        bits = copy_to_device(bitmasks, device) & copy_to_device(_BIT_VALUES, device)  # [rows, bytes, 8]
        batch.logits.masked_fill_(bits.flatten(1)[:, :vocab_size].logical_not(), -torch.inf)

    def accept_token(self, token_id: int) -> None:
        if self._token_ids[self._position : self._position + 1] != [token_id]:
            self._discard_rolled_back_tokens()
            if self._consumed_count == self._position and token_id not in self._eos_token_ids:
                self._consumed_count += self._matcher.try_consume_tokens([token_id])
            self._token_ids.append(token_id)
        self._position += 1
        self._masks.pop(self._position - _CACHED_MASKS, None)

    def rollback(self, token_count: int) -> None:
        self._position -= token_count

    def _get_bitmask(self) -> bytes:
        """Return one bit for each token, set if it is allowed. The result is empty if none is."""
        if self._position not in self._masks:
            self._discard_rolled_back_tokens()
            bitmask = self._matcher.compute_bitmask() if self._consumed_count == self._position else b""
            # A matcher that has exceeded a resource limit allows the end tokens, which would pass for a valid end.
            self._masks[self._position] = b"" if self._matcher.is_error() else bitmask
        return self._masks[self._position]

    def _discard_rolled_back_tokens(self) -> None:
        for position in range(self._position + 1, len(self._token_ids) + 1):
            self._masks.pop(position, None)
        del self._token_ids[self._position :]
        if self._consumed_count > self._position:
            self._matcher.rollback(self._consumed_count - self._position)
            self._consumed_count = self._position


class GrammarCompiler:
    """Compiles grammars for one tokenizer and one set of end tokens. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int], vocab_size: int) -> None:
        if not eos_token_ids:
            raise RegraftError("Structured output needs an end token, and the model has none.")
        try:
            self._tokenizer: LLTokenizer = from_tokenizer(
                tokenizer, n_vocab=max(vocab_size, len(tokenizer)), eos_token=sorted(eos_token_ids)
            )
        except ValueError as error:
            raise RegraftError(f"Structured output does not support this tokenizer: {get_first_line(error)}") from error
        # llguidance matches these by id, never as text. They include added tokens such as <think>.
        self.special_token_ids: dict[str, int] = {
            token: token_id
            for token, token_id in tokenizer.get_added_vocab().items()
            if self._tokenizer.is_special_token(token_id)
        }
        self._get_cached_matcher = lru_cache(_CACHED_GRAMMARS)(self._compile_grammar)

    def create_matcher(self, grammar: str) -> LLMatcher:
        """Return a matcher in its initial state. Raise `RegraftError` if `grammar` is invalid or too complex."""
        return self._get_cached_matcher(grammar).deep_copy()

    def find_error(self, grammar: str) -> str | None:
        """Return why `grammar` is invalid, or None. This is cheaper than `create_matcher`."""
        error = _find_size_error(grammar)
        if error:
            return error
        has_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, self._tokenizer)
        return _summarize_error(messages[0]) if has_error else None

    def _compile_grammar(self, grammar: str) -> LLMatcher:
        error = _find_size_error(grammar)
        if error:
            raise RegraftError(error)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # finds a grammar that matches nothing, and fills caches that the copies inherit
        if matcher.is_error():
            raise RegraftError(_summarize_error(matcher.get_error()))
        return matcher


_compilers: WeakKeyDictionary[Tokenizer, dict[tuple[frozenset[int], int], GrammarCompiler]] = WeakKeyDictionary()
_compilers_lock = threading.Lock()


def get_grammar_compiler(tokenizer: Tokenizer, vocabulary: VocabularyAlignment) -> GrammarCompiler:
    """Return the compiler for the base's `tokenizer`. The first call indexes the vocabulary, which takes a second."""
    key = (frozenset(vocabulary.eos_token_ids), vocabulary.vocab_size)
    with _compilers_lock:
        compilers = _compilers.setdefault(tokenizer, {})
        if key not in compilers:
            compilers[key] = GrammarCompiler(tokenizer, *key)
        return compilers[key]


class LarkBuilder:
    """Writes a grammar in llguidance's dialect of Lark. Each `format_` method returns an expression for a rule."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._special_token_ids = compiler.special_token_ids
        self._definitions: list[str] = []

    def format_literal(self, text: str) -> str:
        """Match `text`, in which the name of a special token stands for that token."""
        tokens = sorted((token for token in self._special_token_ids if token in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        expressions = [
            f"<[{self._special_token_ids[part]}]>" if part in tokens else _quote(part) for part in parts if part
        ]
        return " ".join(expressions) or '""'

    def format_text_without(self, marker: str, only_at_start: bool = False) -> str:
        """Match any text that does not contain `marker` or, with `only_at_start`, does not start with it."""
        prefix = r"/\s*/" if only_at_start else "/(?s:.*)/"
        return self._add_terminal(f"/(?s:.*)/ & ~({prefix} {_quote(marker)} /(?s:.*)/)")

    def format_text_through(self, marker: str) -> str:
        """Match any text up to and including the first occurrence of `marker`."""
        text = self.format_text_without(marker)
        if marker in self._special_token_ids:
            return f"{text} {self.format_literal(marker)}"
        return self._add_terminal(f"{text} {_quote(marker)}")  # one terminal, because the lexer does not backtrack

    def format_json(self, schema: Mapping[str, object]) -> str:
        """Match a JSON value that is valid under `schema`."""
        return f"%json {json.dumps(_add_json_options(schema))}"

    def add_rule(self, expression: str) -> str:
        """Define a rule, and return its name."""
        name = f"rule_{len(self._definitions)}"
        self._definitions.append(f"{name}: {expression}")
        return name

    def build_grammar(self, start: str) -> str:
        """Return the grammar whose start rule is the expression `start`."""
        # Forcing allows only the tokenizer's encoding of fixed text, which fails if the text spells a special token.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._definitions])

    def _add_terminal(self, expression: str) -> str:
        name = f"TEXT_{len(self._definitions)}"
        self._definitions.append(f"{name}: {expression}")
        return name


def create_grammar_processor(
    params: SamplingParams, prompt: PromptInfo, tokenizer: Tokenizer, vocabulary: VocabularyAlignment
) -> GrammarProcessor:
    """Compile the constraint of `params`. In a reply, it applies to the answer and not to the reasoning before it."""
    compiler = get_grammar_compiler(tokenizer, vocabulary)
    builder = LarkBuilder(compiler)
    start_grammar = builder.build_grammar(f"{_format_preamble(builder, compiler, prompt, tokenizer)} @answer")
    try:
        grammars = [{"lark_grammar": start_grammar}, {"name": "answer", **_get_answer_grammar(params)}]
        matcher = compiler.create_matcher(json.dumps({"grammars": grammars}))
    except (ValueError, TypeError, RecursionError) as error:
        raise RegraftError(f"`{params.constraint_name}` can't be compiled. {get_first_line(error)}") from error
    return GrammarProcessor(matcher, vocabulary.eos_token_ids)


def _get_answer_grammar(params: SamplingParams) -> dict[str, object]:
    if params.json_schema is not None:
        return {"json_schema": _add_json_options(params.json_schema)}
    if params.regex is not None:
        [grammar] = json.loads(LLMatcher.grammar_from_regex(params.regex))["grammars"]
        return {"lark_grammar": grammar["lark_grammar"]}
    if params.choices is not None:
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(_quote, params.choices))}"}
    return {"lark_grammar": params.grammar}


def _format_preamble(builder: LarkBuilder, compiler: GrammarCompiler, prompt: PromptInfo, tokenizer: Tokenizer) -> str:
    """Match what the detokenizer removes from the start of a reply: spaces, reasoning and channel markers."""
    whitespace = r"/[ \n]{1,4}/?"
    if prompt.open_think_tags:
        return f"{builder.format_text_through(prompt.open_think_tags.end)} {whitespace}"
    if not prompt.is_reply or prompt.is_continuation:
        return ""
    alternatives = ['" "']  # as after "Assistant:"
    prompt_tails = [tokenizer.decode(token_ids[-_PROMPT_TAIL_TOKENS:]).rstrip() for token_ids in prompt.token_ids]
    for tags in THINK_TAGS:
        is_thinking_disabled = any(tail.endswith(tags.end) for tail in prompt_tails)
        if tags.end in compiler.special_token_ids and not is_thinking_disabled:
            reasoning = builder.format_text_through(tags.end)
            alternatives.append(f"{builder.format_literal(tags.start)} {reasoning} {whitespace}")
    if has_channels(tokenizer):
        analysis_header = builder.format_literal("<|channel|>analysis<|message|>")
        analysis = f"{analysis_header} {builder.format_text_through('<|end|>')}"
        final_header = builder.format_literal("<|channel|>final<|message|>")
        alternatives.append(f"({analysis} {builder.format_literal('<|start|>assistant')})? {final_header}")
    return f"({' | '.join(alternatives)})?"


@lru_cache(_CACHED_GRAMMARS)
def _find_size_error(grammar: str) -> str | None:
    """Compile a large grammar in a subprocess first, and return why it failed there, if it did.

    llguidance follows references recursively and can't be interrupted, so a long chain would crash this process.
    """
    if len(grammar) <= _MAX_UNCHECKED_CHARACTERS:
        return None
    if len(grammar) > _MAX_GRAMMAR_CHARACTERS:
        return f"It has {len(grammar):,} characters, and the limit is {_MAX_GRAMMAR_CHARACTERS:,}."
    command = [sys.executable, "-P", "-c", _TRIAL_PROGRAM]
    try:
        trial = subprocess.run(
            command, input=grammar.encode(errors="replace"), capture_output=True, timeout=_COMPILE_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"It takes more than {_COMPILE_TIMEOUT_SECONDS} seconds to compile."
    return "Its references are nested too deeply." if trial.returncode else None


def _add_json_options(schema: Mapping[str, object]) -> dict[str, object]:
    """Return `schema` with the default options of llguidance's JSON compiler, under any that it sets itself."""
    options = schema.get("x-guidance")
    return {**schema, "x-guidance": _JSON_OPTIONS | (options if isinstance(options, dict) else {})}


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _summarize_error(message: str) -> str:
    """Return llguidance's message on one line, without its listing of the grammar."""
    if message.startswith("NoExtension"):
        return "It matches no text."
    lines = [line.strip() for line in message.partition("<backtrace>")[0].splitlines()]
    return " ".join(line[:300] for line in lines if line and not re.match(r"\d+ \||\^|<non-verbose", line))
