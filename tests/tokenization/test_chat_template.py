from datetime import datetime

import pytest
from fixtures.tiny_models import CHATML, make_tokenizer

from regraft import RegraftError
from regraft.tokenization.chat_template import TRANSCRIPT_TEMPLATE, ChatFormat, PlainFormat, RenderOptions
from regraft.tokenization.conversation import normalize_messages

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nBODY<|im_end|>\n{% endfor %}"
GENERATION_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\nPREFIX{% endif %}"
THINK_BLOCK = (
    "{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}<think>\n"
    "{{ (m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '')) | trim }}\n</think>\n\n"
    "{{ parts[-1] | trim }}{% else %}{{ m.content }}{% endif %}"
)
STRIPPED_THINK_BLOCK = "{{ m.content.split('</think>')[-1] | trim }}"
TOOL_CALLS = "{{ m.content }}{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
QUESTION = [{"role": "user", "content": "2+2?"}]
CALL = {"function": {"name": "add", "arguments": '{"a": 2}'}}


def create_format(body="{{ m.content }}", generation_prefix="", preamble=""):
    tokenizer = make_tokenizer()
    turns = TURNS.replace("BODY", body)
    tokenizer.chat_template = preamble + turns + GENERATION_PROMPT.replace("PREFIX", generation_prefix)
    return ChatFormat(tokenizer)


def render_answer(prompt_format, **fields):
    [message] = normalize_messages([{"role": "assistant", **fields}])
    return prompt_format.render_answer(QUESTION, message, RenderOptions())


@pytest.mark.parametrize(
    "fields", [{"content": "<think>\nadd\n</think>\n\nfour"}, {"content": "four", "reasoning_content": "add"}]
)
@pytest.mark.parametrize("body", [THINK_BLOCK, STRIPPED_THINK_BLOCK, "{{ m.content }}"])
def test_answer_closes_think_block_opened_by_generation_prompt(body, fields):
    prompt_format = create_format(body, "<think>\n")
    assert render_answer(prompt_format, **fields) == "add\n</think>\n\nfour"
    assert render_answer(prompt_format, content="four") == "\n</think>\n\nfour"


def test_answer_has_one_think_block_if_generation_prompt_has_none():
    expected = "<think>\nadd\n</think>\n\nfour"
    assert render_answer(create_format(THINK_BLOCK), content="four", reasoning_content="add") == expected
    assert render_answer(create_format(STRIPPED_THINK_BLOCK), content=expected) == expected
    assert render_answer(create_format(THINK_BLOCK), content="four") == "<think>\n\n</think>\n\nfour"


def test_reasoning_is_refused_if_generation_prompt_closes_think_block():
    prompt_format = create_format(THINK_BLOCK, "<think>\n\n</think>\n\n")
    assert render_answer(prompt_format, content="four") == "four"
    with pytest.raises(RegraftError, match="reasoning_content"):
        render_answer(prompt_format, content="four", reasoning_content="add")


def test_unclosed_think_block_is_refused():
    with pytest.raises(RegraftError, match="<think>"):
        render_answer(create_format(THINK_BLOCK), content="<think>add")


def test_answer_includes_tool_calls():
    actual = render_answer(create_format(TOOL_CALLS), content=None, tool_calls=[CALL])
    assert actual == '<call>{"name": "add", "arguments": {"a": 2}}</call>'


@pytest.mark.parametrize("prompt_format", [create_format(), PlainFormat(TRANSCRIPT_TEMPLATE)])
def test_dropped_reasoning_is_refused(prompt_format):
    with pytest.raises(RegraftError, match="reasoning_content"):
        render_answer(prompt_format, content="four", reasoning_content="add")


def test_template_that_concatenates_arguments_receives_json():
    prompt_format = create_format(
        "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    )
    assert render_answer(prompt_format, tool_calls=[CALL]) == 'add{"a": 2}'


def test_dropped_tool_fields_are_refused_even_if_text_has_function_name():
    prompt_format = create_format()
    question = {"role": "user", "content": "add"}
    call_message = {"role": "assistant", "content": "add", "tool_calls": [CALL]}
    with pytest.raises(RegraftError, match='"tool_calls"'):
        render_answer(prompt_format, content="I will add them.", tool_calls=[CALL])
    with pytest.raises(RegraftError, match='"tool_calls"'):
        prompt_format.render_prompt(normalize_messages([question, call_message, question]), RenderOptions())
    with pytest.raises(RegraftError, match='"tools"'):
        prompt_format.render_prompt([question], RenderOptions(tools=[{"function": {"name": "add"}}]))


def test_continuation_keeps_system_message():
    prompt_format = create_format("{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}")
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    actual = prompt_format.render_prompt([*messages, {"role": "assistant", "content": "It is"}], RenderOptions())
    assert actual == prompt_format.render_prompt(messages, RenderOptions()) + "It is"


def test_final_assistant_message_is_continued():
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert create_format().render_prompt(messages, RenderOptions()).endswith("<|im_start|>assistant\nIt is")
    assert PlainFormat(TRANSCRIPT_TEMPLATE).render_prompt(messages, RenderOptions()) == "User: 2+2?\nAssistant: It is"


def test_developer_role_is_system_unless_template_names_it():
    messages = [{"role": "developer", "content": "Be brief."}, *QUESTION]
    assert "system\nBe brief." in create_format().render_prompt(messages, RenderOptions())
    prompt_format = create_format("{% if m.role == 'developer' %}!{% endif %}{{ m.content }}")
    assert "developer\n!Be brief." in prompt_format.render_prompt(messages, RenderOptions())


def test_date_option_replaces_current_date():
    prompt_format = create_format(preamble='{% if strftime_now is defined %}{{ strftime_now("%d %b %Y") }}{% endif %}')
    actual = prompt_format.render_prompt(QUESTION, RenderOptions(date=datetime(2024, 7, 26)))
    assert actual == "26 Jul 2024" + create_format().render_prompt(QUESTION, RenderOptions())


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages"])
def test_template_kwargs_cannot_set_renderer_arguments(name):
    with pytest.raises(RegraftError, match=name):
        create_format().render_prompt(QUESTION, RenderOptions({name: CHATML}))
