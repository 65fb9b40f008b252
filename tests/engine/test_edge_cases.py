"""Cases in which implementations of proxy tuning are known to go wrong."""

import pytest
import torch
from fixtures.tiny_models import (
    PROMPTS,
    ReferenceDecoder,
    force_token,
    get_token_ids,
    load_proxy_model,
    make_model,
    make_tokenizer,
)

from regraft import RegraftError, SamplingParams
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.model import get_runtime

TOKENIZER = make_tokenizer()


def make_nan_embedding(token_id):
    def edit(model):
        model.get_input_embeddings().weight[token_id] = torch.nan

    return edit


@pytest.mark.parametrize("vocab_sizes", [(320, 304, 304), (300, 320, 320)])
def test_padding_rows_are_never_emitted(vocab_sizes, tmp_path):
    paths = [
        make_model(tmp_path / str(seed), "gpt2", seed, vocab_size=size, edit=force_token(302) if size > 302 else None)
        for seed, size in enumerate(vocab_sizes)
    ]
    model = load_proxy_model(*paths)
    assert model.generate(PROMPTS[0], max_new_tokens=10).token_ids == ReferenceDecoder(*paths).generate(PROMPTS[0], 10)
    assert max(model.generate(PROMPTS[0], max_new_tokens=30, temperature=5, seed=0).token_ids) < 300


@pytest.mark.parametrize("eos_token", ["<|endoftext|>", "<|im_end|>"])
def test_any_models_eos_token_ends_completion(eos_token, model_paths, tmp_path):
    base = make_model(tmp_path, "gpt2", edit=force_token(TOKENIZER.convert_tokens_to_ids(eos_token)))
    completion = load_proxy_model(base, *model_paths[1:]).generate("a")
    assert (completion.token_ids, completion.text, completion.finish_reason) == ([], "", "stop")


def test_empty_completion_suggests_chat_command(model_paths, tmp_path, cli):
    base, _, anti_expert = model_paths
    expert = make_model(tmp_path, "gpt2", tokenizer=make_tokenizer(chat=True), edit=force_token(2))
    result = cli("proxy", "generate", "a", "--base", base, "--expert", expert, "--anti-expert", anti_expert)
    assert result.out == "\n"
    assert "proxy chat" in result.err


def test_added_token_is_masked_but_added_eos_token_ends_completion(model_paths, tmp_path):
    base, _, anti_expert = model_paths
    tokenizer = make_tokenizer(added=["<tool>", "<done>"])
    tokenizer.eos_token = "<done>"
    tool_expert = make_model(tmp_path / "tool", "gpt2", tokenizer=tokenizer, edit=force_token(300))
    eos_expert = make_model(tmp_path / "eos", "gpt2", tokenizer=tokenizer, edit=force_token(301))
    completion = load_proxy_model(base, tool_expert, anti_expert).generate("a", max_new_tokens=9, min_new_tokens=9)
    assert max(completion.token_ids) < 300
    assert load_proxy_model(base, eos_expert, anti_expert).generate("a").token_ids == []


def test_eos_token_inside_prompt_is_not_padding(model, reference_decoder):
    prompts = ["one<|endoftext|>two", "<|endoftext|>the longer of the two prompts"]
    actual = model.generate(prompts, max_new_tokens=8)
    assert get_token_ids(actual) == [reference_decoder.generate(prompt, 8) for prompt in prompts]


def test_bos_token_occurs_once(tmp_path):
    base = make_model(tmp_path / "base", tokenizer=make_tokenizer(bos=True))
    expert = make_model(tmp_path / "expert", noise_std=0.03, tokenizer=make_tokenizer(bos=True, chat=True))
    encoder = Ensemble.from_names(base, expert, base).encoder
    for prompt in (encoder.encode_chat("Hi"), encoder.encode_text("Hi"), encoder.encode_text("<s>Hi")):
        assert [(token_ids[0], token_ids.count(3)) for token_ids in prompt.token_ids] == [(3, 1)] * 3


TRANSCRIPT = "User: Hi\nAssistant:"
CHAT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("template", "texts"),
    [(None, [TRANSCRIPT, CHAT, TRANSCRIPT]), ("chat", [CHAT] * 3), ("Q: {prompt} A:", ["Q: Hi A:"] * 3)],
)
def test_each_model_receives_its_own_format(template, texts, model, reference_decoder):
    actual = model.chat([{"role": "user", "content": "Hi"}], max_new_tokens=10, template=template)
    assert actual.token_ids == reference_decoder.generate([TOKENIZER.encode(text) for text in texts], 10)


def test_dynamic_rope_is_independent_of_other_requests(tmp_path):
    rope_parameters = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    path = make_model(tmp_path, rope_parameters=rope_parameters, max_position_embeddings=48)
    actual = load_proxy_model(path).generate(["a", "0123456789" * 4], max_new_tokens=40, min_new_tokens=8)
    assert actual[0].token_ids == ReferenceDecoder(path).generate("a", 40)
    assert len(actual[1].token_ids) == 8


def test_nan_logits_raise_and_leave_model_usable(tmp_path):
    model = load_proxy_model(make_model(tmp_path, edit=make_nan_embedding(TOKENIZER.convert_tokens_to_ids("#"))))
    expected = model.generate("a", max_new_tokens=5)
    with pytest.raises(RegraftError, match="NaN"):
        model.generate(["a", "#"], max_new_tokens=5)
    assert model.generate("a", max_new_tokens=5) == expected


def test_nan_does_not_reach_sequences_that_share_its_prefix(tmp_path):
    runtime = get_runtime(load_proxy_model(make_model(tmp_path, edit=make_nan_embedding(7))))
    prompt = runtime.ensemble.encoder.encode_token_ids([8, 9] * 150)
    requests = [
        runtime.create_generation_request(prompt, SamplingParams(max_new_tokens=3, logit_bias={token_id: 1000}))
        for token_id in (8, 7)
    ]
    list(runtime.engine.iter_finished(requests))
    assert [request.finish_reason for request in requests] == ["length", "error"]


@pytest.mark.parametrize("name", ["alpha", "temperature", "presence_penalty", "repetition_penalty"])
def test_value_beyond_float32_is_refused_before_it_joins_a_batch(name, model):
    with pytest.raises(RegraftError, match=name):
        model.stream("a", **{name: 1e39})


def test_stop_string_ends_completion(model):
    options = {"max_new_tokens": 60, "min_new_tokens": 60}
    text = model.generate(PROMPTS[2], **options).text
    stop = next(text[index : index + 3] for index in range(8, len(text)) if text[index : index + 3].isascii())
    stream = model.stream(PROMPTS[2], stop=stop, **options)
    assert "".join(stream) == text[: text.index(stop)] == stream.completion.text
    assert stream.completion.finish_reason == "stop"
