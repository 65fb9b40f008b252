import pytest

from regraft import RegraftError
from regraft.tokenization.conversation import as_conversation, normalize_messages, normalize_tools


def test_fields_are_kept_and_normalized():
    call = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
    parts = [{"type": "text", "text": "2+"}, {"type": "text", "text": "2?"}]
    messages = [
        {"role": "user", "content": parts, "name": "ada", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Add.", "weight": 0},
        {"role": "tool", "content": "4", "tool_call_id": "call_1"},
    ]
    expected_call = call | {"function": {"name": "add", "arguments": {"a": 2}}}
    expected = [
        {"role": "user", "content": "2+2?", "name": "ada"},
        {"role": "assistant", "content": "", "tool_calls": [expected_call], "reasoning_content": "Add.", "weight": 0},
        messages[2],
    ]
    assert as_conversation(messages) == expected
    assert normalize_messages(expected) == expected


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"role": "bot"}, "role"),
        ({"content": None}, "content"),
        ({"content": 5}, "content"),
        ({"content": [{"type": "image_url", "image_url": {}}]}, "image_url"),
        ({"audio": {"id": "1"}}, "audio"),
        ({"weight": 0.5}, "weight"),
        ({"reasoning_content": ["a"]}, "reasoning_content"),
        ({"role": "user", "reasoning_content": "a"}, "reasoning_content"),
        ({"tool_calls": [{"function": {}}]}, "tool_calls"),
        ({"tool_calls": [{"name": "add", "arguments": "{"}]}, "tool_calls"),
    ],
)
def test_unusable_field_is_named(fields, name):
    with pytest.raises(RegraftError, match=f"Message 1: .*{name}"):
        normalize_messages([{"role": "assistant", "content": "a"} | fields])


def test_bare_function_definition_is_wrapped():
    assert normalize_tools([{"name": "add"}]) == [{"type": "function", "function": {"name": "add"}}]
