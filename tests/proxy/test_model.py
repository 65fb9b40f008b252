"""Prompts and replies through `ProxyModel`."""

import pandas as pd
import pytest
from datasets import Dataset
from fixtures.scripted_models import CHANNEL_TOKENS, create_byte_level_tokenizer, save_scripted_model
from fixtures.tiny_models import CHATML, load_proxy_model

from regraft import RegraftError, SamplingParams
from regraft.proxy.model import get_runtime

QUESTION = [{"role": "user", "content": "Hi"}]
CHATML_PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
THINKING_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    + CHATML
    + "{% if add_generation_prompt %}<think>\n{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def thinking_model(tmp_path_factory):
    tokenizer = create_byte_level_tokenizer(["<think>", "</think>"], chat_template=THINKING_TEMPLATE)
    directory = tmp_path_factory.mktemp("thinking")
    return load_proxy_model(save_scripted_model(directory, tokenizer, f"{CHATML_PROMPT}<think>\n", "add</think>\nfour"))


def test_reasoning_opened_by_generation_prompt_is_not_in_answer(thinking_model):
    stream = thinking_model.stream(QUESTION)
    assert "".join(stream) == "four"
    assert stream.completion.reasoning_content == "add"


def test_template_kwargs_and_tools_reach_template(thinking_model):
    options = {"chat_template_kwargs": {"enable_thinking": False}, "tools": [{"name": "add"}]}
    prompt = f"add{CHATML_PROMPT}<think>\n</think>"
    assert thinking_model.score(QUESTION, "our", **options) == thinking_model.score(prompt, "our")
    completion = thinking_model.chat(QUESTION, **options)
    assert (completion.text, completion.reasoning_content) == ("\nfour", None)


def test_training_target_closes_think_block_and_turn(thinking_model):
    messages = [*QUESTION, {"role": "assistant", "content": "four", "reasoning_content": "add"}]
    prompt, target_ids = thinking_model.lineup.encoder.encode_assistant_turn(messages)
    actual = thinking_model.tokenizer.decode(prompt.token_ids[0] + target_ids)
    assert actual == f"{CHATML_PROMPT}<think>\nadd\n</think>\n\nfour<|im_end|>"


def test_channel_end_marker_does_not_end_reply(tmp_path):
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    tokenizer = create_byte_level_tokenizer(CHANNEL_TOKENS, chat_template=template)
    prompt = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    output = "<|channel|>analysis<|message|>Greet.<|end|><|start|>assistant<|channel|>final<|message|>Hello!"
    completion = load_proxy_model(save_scripted_model(tmp_path, tokenizer, prompt, output)).chat(QUESTION)
    assert (completion.reasoning_content, completion.text) == ("Greet.", "Hello!")


def test_base_stop_string_does_not_cut_chat_expert(tmp_path):
    output = "Bot: a\nUser: b"
    tokenizer = create_byte_level_tokenizer()
    chat_tokenizer = create_byte_level_tokenizer(chat_template=CHATML)
    base = save_scripted_model(tmp_path / "base", tokenizer, "User: Hi\nAssistant:", output)
    expert = save_scripted_model(tmp_path / "expert", chat_tokenizer, CHATML_PROMPT, output, logit_scale=5)
    model = load_proxy_model(base, expert, base)
    assert model.chat(QUESTION).text == output
    assert model.chat(QUESTION, alpha=0).text == "Bot: a"


def test_tools_are_written_as_text_for_formats_without_them_except_in_training(model):
    call_message = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 2}}]}
    messages = [*QUESTION, call_message, {"role": "tool", "content": "4"}]
    encoder = model.lineup.encoder
    for token_ids in encoder.encode_chat(messages, tools=[{"name": "subtract"}]).token_ids:
        text = model.tokenizer.decode(token_ids)
        assert all(part in text for part in ("subtract", '"arguments": {"a": 2}', "<tool_response>\n4"))
    with pytest.raises(RegraftError, match="tool_calls"):
        encoder.encode_assistant_turn(messages[:2])


def test_final_assistant_message_is_continued(model):
    messages = [*QUESTION, {"role": "assistant", "content": "The"}]
    actual = model.chat(messages, template="plain", max_new_tokens=6)
    assert actual.token_ids == model.generate("User: Hi\nAssistant: The", max_new_tokens=6).token_ids


@pytest.mark.parametrize("create_table", [list, iter, pd.DataFrame, Dataset.from_list])
def test_table_gives_one_completion_for_each_row(model, create_table):
    texts = ["Why?", "How?", "When?"]
    rows = [{"id": index, "question": text} for index, text in enumerate(texts)]
    assert model.generate(create_table(rows), max_new_tokens=3) == model.generate(texts, max_new_tokens=3)
    assert model.chat(create_table(rows), max_new_tokens=3) == model.chat(texts, max_new_tokens=3)


def test_table_system_column_is_a_message(model):
    expected = model.chat([{"role": "system", "content": "Be brief."}, *QUESTION], max_new_tokens=4)
    assert model.chat([{"system": "Be brief.", "prompt": "Hi"}], max_new_tokens=4) == [expected]


def test_score_rejects_table(model):
    with pytest.raises(RegraftError, match="no table"):
        model.score(pd.DataFrame({"prompt": ["a"]}), ["b"])


def test_misspelt_option_is_rejected(model):
    with pytest.raises(RegraftError, match="temperature"):
        model.generate("a", temprature=1)


@pytest.mark.parametrize("messages", [[{"role": "bot", "content": "x"}], [{"role": "user"}], [[]], 5])
def test_invalid_conversation_is_rejected(messages, model):
    with pytest.raises(RegraftError, match=r"Message 1|list of messages"):
        model.chat(messages)


def test_cache_key_depends_on_every_parameter_but_draft(model):
    values = {
        "stop": "a",
        "logit_bias": {1: 1.0},
        "draft": False,
        "json_schema": {"type": "object"},
        "choices": ["a"],
        "regex": "a",
        "grammar": 'start: "a"',
        **dict.fromkeys(["top_p", "min_p", "plausibility"], 0.5),
    }
    runtime = get_runtime(model)
    prompt = model.lineup.encoder.encode_text("a")
    default_key = runtime.get_cache_key(prompt, SamplingParams())
    keys = {
        name: runtime.get_cache_key(prompt, SamplingParams(**{name: values.get(name, 2)}))
        for name in SamplingParams.model_fields
    }
    assert [name for name, key in keys.items() if key == default_key] == ["draft"]
