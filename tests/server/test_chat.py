"""/v1/chat/completions, through the official client."""

import openai
import pytest

from regraft import ProxyModel

MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tuned", "messages": MESSAGES, "temperature": 0, "max_tokens": 12}


def test_chat_equals_the_library(server, model):
    expected = model.chat(MESSAGES, max_new_tokens=12, logprobs=2)
    response = server.openai.chat.completions.create(logprobs=True, top_logprobs=2, **GREEDY)
    openai.types.chat.ChatCompletion.model_validate(response.model_dump())
    [choice] = response.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(expected.logprobs, abs=1e-4)
    assert response.usage.completion_tokens == len(expected.token_ids)


def test_base_logprob_is_that_of_the_unsteered_base(server, runtimes):
    response = server.openai.chat.completions.create(logprobs=True, extra_body={"alpha": 0}, **GREEDY)
    entries = response.choices[0].logprobs.content
    expected = ProxyModel(runtimes["base"]).chat(MESSAGES, max_new_tokens=12, logprobs=0).logprobs
    assert [entry.base_logprob for entry in entries] == pytest.approx(expected, abs=1e-4)
    steered_entries = server.openai.chat.completions.create(logprobs=True, **GREEDY).choices[0].logprobs.content
    assert any(abs(entry.logprob - entry.base_logprob) > 0.01 for entry in steered_entries)


def test_stream_concatenates_to_the_whole_response(server):
    options = GREEDY | {"n": 2, "temperature": 1, "seed": 5}
    response = server.openai.chat.completions.create(**options)
    *chunks, usage_chunk = server.openai.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **options
    )
    for choice in response.choices:
        deltas = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(delta.delta.content for delta in deltas) == choice.message.content
        assert (deltas[0].delta.role, deltas[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert response.choices[0].message.content != response.choices[1].message.content
    assert usage_chunk.usage == response.usage


def test_max_completion_tokens_takes_precedence(server):
    response = server.openai.chat.completions.create(max_completion_tokens=3, **GREEDY)
    assert response.usage.completion_tokens == 3


def test_logprob_bytes_concatenate_to_characters_that_span_tokens(server, model):
    logit_bias = {str(token_id): 100 for token_id in model.tokenizer.encode("é")}
    options = GREEDY | {"temperature": 2, "seed": 0, "max_tokens": 24}
    [choice] = server.openai.chat.completions.create(logprobs=True, logit_bias=logit_bias, **options).choices
    assert {entry.token for entry in choice.logprobs.content} == {"bytes:\\xc3", "bytes:\\xa9"}
    text_bytes = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert text_bytes.decode(errors="replace") == choice.message.content
    assert "é" in choice.message.content


def test_message_labels_and_text_parts_do_not_change_the_answer(server):
    expected = server.openai.chat.completions.create(**GREEDY).choices
    message = {"role": "user", "name": "ann", "type": "text", "content": [{"type": "text", "text": "Hello"}]}
    assert server.openai.chat.completions.create(**GREEDY | {"messages": [message]}).choices == expected
    with pytest.raises(openai.BadRequestError, match="image_url"):
        server.openai.chat.completions.create(**GREEDY | {"messages": [message | {"content": [{"type": "image_url"}]}]})


def test_final_assistant_message_is_continued(server, model):
    messages = [*MESSAGES, {"role": "assistant", "content": "the lazy"}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    response = server.openai.chat.completions.create(**GREEDY | {"messages": messages}, extra_body=flags)
    assert response.choices[0].message.content == model.chat(messages, max_new_tokens=12).text
    assert response.usage.prompt_tokens == len(model.tokenizer.encode("User: Hello\nAssistant: the lazy"))
    with pytest.raises(openai.BadRequestError, match="contradict"):
        server.openai.chat.completions.create(**GREEDY, extra_body=flags)
