"""Applies `tools` and `tool_choice`: a grammar makes every call name an allowed tool and follow its schema."""

from collections.abc import Mapping
from dataclasses import dataclass

from regraft.engine.sampling.grammar import GrammarCompiler, LarkBuilder, get_grammar_compiler
from regraft.engine.sampling_params import SamplingParams
from regraft.errors import RegraftError
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.prompt_encoder import EncodedPrompt
from regraft.server.protocol import ChatCompletionRequest, FunctionDefinition
from regraft.tokenization.tool_calls import ToolCallParser, ToolCallSyntax, add_tool_support

_ANY_OBJECT_SCHEMA = {"type": "object"}


@dataclass(frozen=True)
class ChatInput:
    """What the choices of one chat request share. `syntax` is None if the answer can have no tool calls."""

    prompt: EncodedPrompt
    params: SamplingParams
    syntax: ToolCallSyntax | None = None
    tool_names: tuple[str, ...] = ()
    has_json_content: bool = False

    def create_parser(self) -> ToolCallParser | None:
        """Return a parser for one choice's text."""
        if self.syntax is None:
            return None
        return ToolCallParser(self.syntax, self.tool_names, only_at_start=self.has_json_content)


def prepare_chat_input(body: ChatCompletionRequest, ensemble: Ensemble) -> ChatInput:
    """Encode the conversation with its tools, and constrain the answer as `tool_choice` asks."""
    params = body.to_sampling_params()
    functions, is_call_required = body.resolve_tool_choice()
    encoder = ensemble.encoder
    template_kwargs = body.get_template_kwargs()
    has_tool_messages = any(
        message.get("tool_calls") or message.get("function_call") or message.get("role") in ("tool", "function")
        for message in body.messages
    )
    if not functions and not has_tool_messages:
        return ChatInput(encoder.encode_chat(body.messages, chat_template_kwargs=template_kwargs), params)

    answer_format = encoder.formats[1 if ensemble.pairs else 0]
    formats, syntax = add_tool_support(encoder.formats, answer_format, ensemble.vocabulary)
    prompt = encoder.with_formats(formats).encode_chat(
        body.messages, chat_template_kwargs=template_kwargs, tools=body.tools if functions else None
    )
    if not functions:
        return ChatInput(prompt, params)

    if params.constraint_name not in (None, "json_schema") or params.min_new_tokens:
        name = "min_new_tokens" if params.min_new_tokens else params.constraint_name
        raise RegraftError(f'`{name}` can\'t be combined with `tools`, unless `tool_choice` is "none".')
    compiler = get_grammar_compiler(ensemble.base.tokenizer, ensemble.vocabulary)
    builder = LarkBuilder(compiler)
    is_parallel = body.parallel_tool_calls and not body.has_named_tool_choice
    stop_strings = [*prompt.stop_strings, *prompt.base_stop_strings]
    calls = _format_calls(builder, compiler, syntax, functions, is_parallel, stop_strings)
    if is_call_required:
        start = f"{builder.format_literal(syntax.prefix)} {calls}"
    else:
        start = _format_content_or_calls(builder, compiler, syntax, calls, params.json_schema)
    tool_params = params.model_copy(update={"json_schema": None, "grammar": builder.build_grammar(start)})
    tool_names = tuple(function["name"] for function in functions)
    return ChatInput(prompt, tool_params, syntax, tool_names, has_json_content=params.json_schema is not None)


def _format_calls(
    builder: LarkBuilder,
    compiler: GrammarCompiler,
    syntax: ToolCallSyntax,
    functions: list[FunctionDefinition],
    is_parallel: bool,
    stop_strings: list[str],
) -> str:
    """Match the calls of one message, after their prefix."""
    alternatives = []
    for function in functions:
        arguments = builder.format_json(_select_arguments_schema(function, compiler))
        alternatives.append(f"{builder.format_literal(function['name'] + syntax.infix)} {arguments}")
    call = builder.add_rule(" | ".join(alternatives))
    more_calls = ""
    if is_parallel and syntax.separator is not None:
        more_calls = f"({builder.format_literal(syntax.separator)} {call})*"
    # A model without a chat template ends its turn by starting the user's. Masking that would force another call.
    tails = ["", "\n", *stop_strings, *(f"\n{stop_string}" for stop_string in stop_strings)]
    endings = " | ".join(builder.format_literal(syntax.suffix + tail) for tail in dict.fromkeys(tails))
    return f"{call} {more_calls} ({endings})"


def _format_content_or_calls(
    builder: LarkBuilder,
    compiler: GrammarCompiler,
    syntax: ToolCallSyntax,
    calls: str,
    content_schema: Mapping[str, object] | None,
) -> str:
    prefix = builder.format_literal(syntax.prefix)
    if content_schema is not None:
        error = _find_schema_error(content_schema, compiler)
        if error:
            raise RegraftError(f"`json_schema` can't be compiled. {error}")
        return f"{builder.format_json(content_schema)} | {prefix} {calls}"
    if syntax.marker is None:
        return f"{builder.format_text_without(syntax.prefix, only_at_start=True)} | {prefix} {calls}"
    remaining_prefix = builder.format_literal(syntax.prefix.removeprefix(syntax.marker))
    content = builder.format_text_without(syntax.marker)
    return f"{content} | {builder.format_text_through(syntax.marker)} {remaining_prefix} {calls}"


def _select_arguments_schema(function: FunctionDefinition, compiler: GrammarCompiler) -> Mapping[str, object]:
    """Return the function's schema. Unless it is strict, parts that llguidance can't enforce are dropped."""
    schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)  # a function rejects arguments that it does not declare
    error = _find_schema_error(schema, compiler)
    if not error:
        return schema
    if function.get("strict"):
        raise RegraftError(f"`tools`: the parameters of {function['name']} can't be compiled. {error}")
    lenient_schema = {**schema, "x-guidance": {"lenient": True, "coerce_one_of": True}}
    return _ANY_OBJECT_SCHEMA if _find_schema_error(lenient_schema, compiler) else lenient_schema


def _find_schema_error(schema: Mapping[str, object], compiler: GrammarCompiler) -> str | None:
    builder = LarkBuilder(compiler)
    return compiler.find_error(builder.build_grammar(builder.format_json(schema)))
