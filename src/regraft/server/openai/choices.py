"""Formats the outputs of one engine request as a choice. A response that is not streamed has one merged output."""

from dataclasses import dataclass
from typing import Protocol

from regraft.engine.outputs import RequestOutput
from regraft.server.openai.logprobs import LogprobFormatter, concatenate_logprobs
from regraft.server.protocol import (
    ChatChoice,
    ChatMessage,
    CompletionChoice,
    CompletionLogprobs,
    FunctionCall,
    ToolCall,
)
from regraft.tokenization.tool_calls import ToolCallDelta, ToolCallParser, ToolCallSyntax


class ChoiceFormatter(Protocol):
    """Holds the state of one choice between the chunks of a stream."""

    def format_output(self, index: int, output: RequestOutput) -> ChatChoice | CompletionChoice:
        """Return the choice, or the part of it that `output` adds."""


class ChatChoiceFormatter:
    """`logprob_formatter` is None without `logprobs`, and `tool_parser` is None if no tool may be called."""

    def __init__(
        self, is_stream: bool, logprob_formatter: LogprobFormatter | None, tool_parser: ToolCallParser | None
    ) -> None:
        self._tool_parser = tool_parser
        self._is_stream = is_stream
        self._logprob_formatter = logprob_formatter
        self._is_first_output = True

    def format_output(self, index: int, output: RequestOutput) -> ChatChoice:
        message = ChatMessage(role="assistant", refusal=None) if self._is_first_output else ChatMessage()
        self._is_first_output = False
        message["content"] = output.text
        if output.reasoning_content:
            message["reasoning_content"] = output.reasoning_content

        choice = ChatChoice(index=index, logprobs=None, finish_reason=output.finish_reason)
        parser = self._tool_parser
        if parser:
            content, deltas = parser.parse(output.text, is_final=output.finish_reason is not None)
            message["content"] = content or (None if parser.call_count else "")
            if deltas:
                message["tool_calls"] = [self._format_tool_call(delta, parser.syntax) for delta in deltas]
            if output.finish_reason == "stop" and parser.has_complete_calls:
                choice["finish_reason"] = "tool_calls"
        if self._is_stream:
            choice["delta"] = message
        else:
            choice["message"] = message
        if self._logprob_formatter:
            choice["logprobs"] = self._logprob_formatter.format_chat(output.logprobs[: len(output.token_ids)])
        return choice

    def _format_tool_call(self, delta: ToolCallDelta, syntax: ToolCallSyntax) -> ToolCall:
        call = ToolCall(function=FunctionCall(arguments=delta.arguments))
        if self._is_stream:
            call["index"] = delta.call_index
        if delta.name is not None:
            call["id"] = syntax.create_call_id()
            call["type"] = "function"
            call["function"]["name"] = delta.name
        return call


@dataclass(frozen=True)
class CompletionPrompt:
    """One prompt of a completion request, which all its choices share."""

    text: str
    token_ids: list[int]
    logprobs: CompletionLogprobs | None = None  # if both `echo` and `logprobs` were given


class CompletionChoiceFormatter:
    """With `echo`, the first output starts with the prompt, and a final end token has a log-probability too."""

    def __init__(self, prompt: CompletionPrompt, echo: bool, logprob_formatter: LogprobFormatter | None) -> None:
        self._prompt = prompt
        self._echo = echo
        self._logprob_formatter = logprob_formatter
        self._detokenizer = logprob_formatter.create_detokenizer(prompt.token_ids) if logprob_formatter else None
        self._is_first_output = True

    def format_output(self, index: int, output: RequestOutput) -> CompletionChoice:
        text = output.text
        logprobs = None
        if self._logprob_formatter and self._detokenizer:
            entries = output.logprobs if self._echo else output.logprobs[: len(output.token_ids)]
            logprobs = self._logprob_formatter.format_completion(entries, self._detokenizer, len(self._prompt.text))
        if self._echo and self._is_first_output:
            text = self._prompt.text + text
            if logprobs and self._prompt.logprobs:
                logprobs = concatenate_logprobs(self._prompt.logprobs, logprobs)
        self._is_first_output = False
        return CompletionChoice(index=index, text=text, logprobs=logprobs, finish_reason=output.finish_reason)
