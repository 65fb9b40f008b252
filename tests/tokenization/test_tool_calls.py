"""Tool call syntaxes, the rendering for formats without tools, and the streaming parser."""

from types import SimpleNamespace

import pytest
from fixtures.tiny_models import CHATML
from fixtures.tool_templates import make_tool_tokenizer

from regraft.tokenization.chat_template import TRANSCRIPT_TEMPLATE, ChatFormat, PlainFormat, RenderOptions
from regraft.tokenization.conversation import normalize_messages, normalize_tools
from regraft.tokenization.tool_calls import (
    DEFAULT_SYNTAX,
    ToolCallParser,
    ToolCallSyntax,
    add_tool_support,
    detect_call_syntax,
)

LLAMA_SYNTAX = ToolCallSyntax('{"name": "', '", "parameters": ', None, "}")
MISTRAL_SYNTAX = ToolCallSyntax("[TOOL_CALLS]", "[CALL_ID]a1b2c3d4e[ARGS]", "[TOOL_CALLS]", "")
VOCABULARY = SimpleNamespace(shared_token_ids=frozenset(range(400)), eos_token_ids={2})
OPTIONS = RenderOptions(tools=normalize_tools([{"name": "add"}]))
CONVERSATION = normalize_messages(
    [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]},
        {"role": "tool", "content": "2"},
        {"role": "user", "content": "And?"},
    ]
)


@pytest.mark.parametrize(
    ("family", "expected"),
    [("hermes", DEFAULT_SYNTAX), ("llama", LLAMA_SYNTAX), ("mistral", MISTRAL_SYNTAX), ("xml", None), ("none", None)],
)
def test_syntax_is_detected_from_the_template(family, expected):
    assert detect_call_syntax(ChatFormat(make_tool_tokenizer(family)), VOCABULARY) == expected


def test_syntax_with_a_token_that_another_model_lacks_is_not_used():
    vocabulary = SimpleNamespace(shared_token_ids=frozenset(range(300)), eos_token_ids={2})
    assert detect_call_syntax(ChatFormat(make_tool_tokenizer("mistral")), vocabulary) is None


def test_plain_format_shows_the_experts_syntax():
    expert_format = ChatFormat(make_tool_tokenizer("llama"))
    formats, _ = add_tool_support([PlainFormat(TRANSCRIPT_TEMPLATE), expert_format], expert_format, VOCABULARY)
    assert formats[1].render_prompt(CONVERSATION, OPTIONS) == expert_format.render_prompt(CONVERSATION, OPTIONS)
    assert formats[0].render_prompt(CONVERSATION, OPTIONS) == (
        'You can call these tools:\n<tools>\n{"name": "add"}\n</tools>\n'
        "To call a tool, write its name and its arguments as a JSON object:\n"
        '{"name": "TOOL_NAME", "parameters": {"ARGUMENT": "VALUE"}}\n\n'
        'User: Hi\nAssistant: {"name": "add", "parameters": {"a": 1}}\n\n'
        "User: <tool_response>\n2\n</tool_response>\nAnd?\nAssistant:"
    )
    assert formats[0].render_prompt(CONVERSATION[:-1], OPTIONS).endswith("with this result.\nAssistant:")
    assert formats[0].render_answer(CONVERSATION[:1], CONVERSATION[1], OPTIONS) == (
        ' {"name": "add", "parameters": {"a": 1}}'
    )


def test_template_without_a_system_role_gets_the_tools_in_the_first_message():
    tokenizer = make_tool_tokenizer("none")
    tokenizer.chat_template = "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + CHATML
    [tool_format], _ = add_tool_support([ChatFormat(tokenizer)], ChatFormat(tokenizer), VOCABULARY)
    assert tool_format.render_prompt(CONVERSATION, OPTIONS).startswith("<|im_start|>user\nYou can call these tools:")


def parse_in_chunks(parser, text, chunk_size):
    content = ""
    calls = []
    for start in range(0, len(text), chunk_size):
        new_content, deltas = parser.parse(text[start : start + chunk_size], start + chunk_size >= len(text))
        content += new_content
        for delta in deltas:
            if delta.name:
                calls.append((delta.name, ""))
            name, arguments = calls[delta.call_index]
            calls[delta.call_index] = (name, arguments + delta.arguments)
    return content, calls


@pytest.mark.parametrize("chunk_size", [1, 2, 7, 1000])
@pytest.mark.parametrize("syntax", [DEFAULT_SYNTAX, LLAMA_SYNTAX, MISTRAL_SYNTAX], ids=["default", "llama", "mistral"])
def test_parser_result_does_not_depend_on_chunking(syntax, chunk_size):
    calls = [("get_all", r'{"a": {"b": "}\"{\\", "c": "</tool_call>"}}'), ("get", "{}")][: 2 if syntax.separator else 1]
    content = "I will <check> that." if syntax.marker else ""
    parser = ToolCallParser(syntax, ["get", "get_all"])
    assert parse_in_chunks(parser, f"{content}\n{syntax.format_calls(calls)}\n", chunk_size) == (content, calls)
    assert parser.has_complete_calls


@pytest.mark.parametrize("chunk_size", [1, 1000])
@pytest.mark.parametrize(
    "text", ["a \n", '{"name": "Ann"}', '{"name": "ge', 'For example: {"name": "get", "parameters": {}}']
)
def test_text_that_resembles_a_call_is_content(text, chunk_size):
    assert parse_in_chunks(ToolCallParser(LLAMA_SYNTAX, ["get"]), text, chunk_size) == (text, [])


def test_truncated_call_is_incomplete():
    parser = ToolCallParser(LLAMA_SYNTAX, ["get"])
    assert parse_in_chunks(parser, '{"name": "get", "parameters": {"a', 3) == ("", [("get", '{"a')])
    assert not parser.has_complete_calls
