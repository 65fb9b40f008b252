import json

import pytest

from regraft import RegraftError
from regraft.proxy.dataset import read_examples

TOOL = {"name": "add", "description": "Add numbers.", "parameters": {"type": "object"}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}


def create_messages(*roles, **last_fields):
    messages = [{"role": role, "content": f"{role} {index}"} for index, role in enumerate(roles)]
    messages[-1] |= last_fields
    return messages


def read_targets(row):
    """Return the prompt roles and the reply content of each training target."""
    [example] = read_examples([row], "train")
    return [([message["role"] for message in turn.messages], turn.reply["content"]) for turn in example.iter_turns()]


def test_alpaca_system_and_history_precede_the_prompt_and_history_is_trained():
    row = {"instruction": "Add", "input": "2+2", "output": "4", "system": "Be brief.", "history": [["Hi", "Hello"]]}
    assert read_targets(row) == [(["system", "user"], "Hello"), (["system", "user", "assistant", "user"], "4")]


def test_system_message_takes_precedence_over_the_system_column():
    [example] = read_examples([{"messages": create_messages("system", "user", "assistant"), "system": "x"}], "train")
    assert [message["content"] for message in example.messages] == ["system 0", "user 1"]


def test_weight_zero_and_greeting_are_context_only():
    messages = create_messages("assistant", "user", "assistant", "user", "assistant", "user", "assistant", weight=0)
    messages[2]["weight"] = 0
    assert read_targets({"messages": messages}) == [(["assistant", "user", "assistant", "user"], "assistant 4")]


def test_row_without_a_target_is_skipped_with_a_warning(caplog):
    rows = [{"messages": create_messages("user", "assistant", weight=weight)} for weight in (0, 1)]
    assert len(read_examples(rows, "train")) == 1
    assert 'Skipping 1 rows in which every assistant message has "weight" 0' in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [
                {"from": "human", "value": "2+2?"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": "4"},
                {"from": "gpt", "value": "Four."},
            ],
            "tools": json.dumps([TOOL]),
        },
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "2+2?"}]},
                {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 2}'}},
                {"role": "function", "content": "4"},
                {"role": "assistant", "content": "Four."},
            ],
            "functions": [TOOL],
        },
    ],
)
def test_tool_formats_are_converted(row):
    [example] = read_examples([row], "train")
    assert example.tools == [{"type": "function", "function": TOOL}]
    assert example.messages[1]["tool_calls"] == [CALL]
    assert read_targets(row) == [(["user"], ""), (["user", "assistant", "tool"], "Four.")]


@pytest.mark.parametrize("fields", [{"answer": ["a", "b"]}, {"references": '["a", "b"]'}, {"answers": ["a", "", "b"]}])
def test_each_reference_is_a_target(fields):
    assert read_targets({"question": "q", **fields}) == [(["user"], "a"), (["user"], "b")]


def test_reasoning_is_trained_but_is_not_the_answer():
    [example] = read_examples([{"question": "q", "answer": "<think>\n3 + 1\n</think>\n\n4"}], "train")
    assert (example.answer, example.has_only_final_answer) == ("4", False)
    assert example.get_target_reply("worked")["content"].startswith("<think>")
    assert example.get_target_reply("final")["content"] == "4"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "q", "answer": "a", "images": ["cat.png"]}, '"images" is not supported'),
        ({"question": "q", "answer": "a", "kto_tag": False}, '"kto_tag"'),
        ({"question": "q", "chosen": "a", "rejected": "b"}, "no answer in 'question', 'chosen', 'rejected'"),
        ({"messages": create_messages("user", "assistant", weight=0)}, '"weight" 0'),
        ({"messages": create_messages("user", "assistant", content=" ")}, "assistant message is empty"),
        ({"messages": create_messages("user", "function_call")}, '"function_call" message is not JSON'),
    ],
)
def test_unusable_row_is_refused_by_name(row, message):
    with pytest.raises(RegraftError, match=message):
        read_examples([row], "train")
