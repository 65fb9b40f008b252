"""Structured output through the library."""

import json
import re
from typing import Literal

import jsonschema
import pytest
import torch
from fixtures.random_schemas import make_schema
from fixtures.tiny_models import CHATML, PROMPTS, make_model, make_tokenizer
from pydantic import BaseModel

from regraft import ProxyModel
from regraft.engine.sampling.grammar import create_grammar_processor
from regraft.engine.sampling.processors import LogitsBatch
from regraft.engine.sampling_params import SamplingParams
from regraft.errors import RegraftError
from regraft.proxy.model import get_runtime

WORDS_PATTERN = r"([a-z]{1,5} ){5}\d\."


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]
    is_spam: bool


def create_closing_bias(model):
    """Make a random model close its strings, numbers and objects within a few tokens."""
    biases = {model.tokenizer.encode(character)[0]: 4.0 for character in '",]}'}
    return biases | dict.fromkeys(get_runtime(model).ensemble.vocabulary.eos_token_ids, 4.0)


def test_completions_are_valid_under_200_random_schemas(model):
    runtime = get_runtime(model)
    prompt = runtime.ensemble.encoder.encode_chat("Answer in JSON.")
    options = {"alpha": 0, "temperature": 1, "max_new_tokens": 150, "logit_bias": create_closing_bias(model)}
    schemas = [make_schema(seed) for seed in range(200)]
    requests = [
        runtime.create_generation_request(prompt, SamplingParams(json_schema=schema, seed=seed, **options))
        for seed, schema in enumerate(schemas)
    ]
    finished_count = 0
    for schema, request in zip(schemas, runtime.engine.run_requests(requests), strict=True):
        completion = request.get_completion()
        if completion.finish_reason == "stop":
            finished_count += 1
            jsonschema.validate(json.loads(completion.text), schema, format_checker=jsonschema.FormatChecker())
    assert finished_count >= 160


def test_pydantic_class_is_a_schema(model):
    completion = model.chat("Hello", json_schema=Review)
    assert completion.finish_reason == "stop"
    assert Review.model_validate_json(completion.text).model_dump() == json.loads(completion.text)


def test_choices_regex_and_grammar(model):
    choices = ["the", "the lazy", 'é "☃"\nUser: /a|b/']
    texts = {model.chat("Hello", choices=choices, temperature=1000, seed=seed).text for seed in range(16)}
    assert texts == set(choices)
    assert re.fullmatch(r"\d{3}/[a-f]{2}", model.generate("a", regex=r"^\d{3}/[a-f]{2}$").text)
    assert model.generate("a", grammar='start: "x" <|im_start|> "y"').text == "x<|im_start|>y"


def test_greedy_decoding_equals_a_masked_reference(model, reference_decoder):
    tokenizer = model.tokenizer
    digit_ids = [token_id for token_id in range(len(tokenizer)) if re.fullmatch("[0-9]", tokenizer.decode(token_id))]

    def mask_logits(logits, token_ids):
        masked_logits = torch.full_like(logits, -torch.inf)
        masked_logits[digit_ids] = logits[digit_ids]
        return masked_logits

    completion = model.generate(PROMPTS[0], regex="[0-9]{20}")
    assert completion.token_ids == reference_decoder.generate(PROMPTS[0], 20, mask_logits)
    assert completion.finish_reason == "stop"


@pytest.mark.parametrize("temperature", [0, 1])
def test_drafting_batching_and_preemption_do_not_change_the_output(temperature, model, model_paths):
    options = {"regex": WORDS_PATTERN, "temperature": temperature, "seed": 1}
    expected = [model.generate(prompt, draft=False, **options).text for prompt in PROMPTS]
    assert all(re.fullmatch(WORDS_PATTERN, text) for text in expected)

    runtime = get_runtime(model)
    prompt = runtime.ensemble.encoder.encode_text(PROMPTS[0])
    [request] = runtime.engine.run_requests([runtime.create_generation_request(prompt, SamplingParams(**options))])
    assert request.get_completion().text == expected[0]
    assert 0 < request.acceptance.accepted_count < request.acceptance.proposed_count

    small_runtime = get_runtime(ProxyModel.from_pretrained(*model_paths, dtype="float32", device="cpu", cache_gb=3e-4))
    completions = ProxyModel(small_runtime).generate(PROMPTS * 2, max_new_tokens=80, **options)
    assert [completion.text for completion in completions] == expected * 2
    assert small_runtime.engine.scheduler.preemption_count > 0


def test_rollback_restores_the_mask_after_valid_invalid_and_end_tokens(model):
    ensemble = model.lineup
    prompt = ensemble.encoder.encode_text("a")
    params = SamplingParams(regex="(1[23]|4[56])")
    processor = create_grammar_processor(params, prompt, model.tokenizer, ensemble.vocabulary)

    def get_allowed_tokens():
        batch = LogitsBatch(torch.zeros(2, ensemble.vocabulary.vocab_size))
        processor.apply(batch, {1: processor})
        assert not batch.logits[0].any()
        return set(model.tokenizer.convert_ids_to_tokens(batch.logits[1].isfinite().nonzero().flatten().tolist()))

    end_tokens = {"<|endoftext|>", "<|im_end|>"}
    cases = [(["1"], {"2", "3"}), (["1", "2"], end_tokens), (["1", "2", "<|im_end|>"], set()), (["x", "1"], set())]
    for tokens, expected in [*cases, (["4"], {"5", "6"}), *cases]:
        for token_id in model.tokenizer.convert_tokens_to_ids(tokens):
            processor.accept_token(token_id)
        assert get_allowed_tokens() == expected
        processor.rollback(len(tokens))
    assert get_allowed_tokens() == {"1", "4"}


def test_plausibility_leaves_a_token_that_the_grammar_allows(model):
    assert model.generate("a", choices=["123"], plausibility=1).text == "123"


@pytest.mark.parametrize("opens_block", [False, True])
def test_constraint_starts_after_the_reasoning(opens_block, tmp_path):
    tokenizer = make_tokenizer(chat=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    block_start = "<think>\n" if opens_block else ""
    tokenizer.chat_template = CHATML + "{% if enable_thinking is false %}<think></think>{% else %}"
    tokenizer.chat_template += block_start + "{% endif %}"
    model = ProxyModel.from_pretrained(make_model(tmp_path, tokenizer=tokenizer), dtype="float32", device="cpu")
    start_id, end_id = tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    options = {"choices": ["yes", "no"], "logit_bias": {start_id: 50, end_id: 3}, "temperature": 1, "seed": 0}

    completion = model.chat("Hello", **options)
    assert completion.reasoning_content
    assert completion.text in ("yes", "no")
    completion = model.chat("Hello", chat_template_kwargs={"enable_thinking": False}, **options)
    assert start_id not in completion.token_ids
    assert completion.text in ("yes", "no")


def test_constraint_applies_to_the_final_channel(tmp_path):
    markers = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
    tokenizer = make_tokenizer(chat=True, added=markers)
    model = ProxyModel.from_pretrained(make_model(tmp_path, tokenizer=tokenizer), dtype="float32", device="cpu")
    channel_id, _, end_id, _ = tokenizer.convert_tokens_to_ids(markers)
    logit_bias = {channel_id: 50, end_id: 4}
    completions = model.chat(PROMPTS, choices=["yes", "no"], logit_bias=logit_bias, temperature=1, seed=0)
    assert {completion.text for completion in completions} <= {"yes", "no"}
    assert any(completion.reasoning_content for completion in completions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "`json_schema` can't be compiled.*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"const": {1, 2}}}, "not JSON serializable"),
        ({"regex": "(a"}, "`regex` can't be compiled.*unclosed group"),
        ({"regex": r"[^\s\S]"}, "matches no text"),
        ({"grammar": "start: missing"}, "`grammar` can't be compiled.*missing"),
        ({"choices": []}, "`choices`"),
        ({"choices": ["\ud800"]}, "`choices`"),
        ({"choices": ["a"], "regex": "a"}, "can't be combined"),
        ({"regex": "a", "min_new_tokens": 5}, "`min_new_tokens` can't be combined"),
    ],
)
def test_invalid_constraint_is_named(options, message, model):
    with pytest.raises(RegraftError, match=message):
        model.generate("a", **options)


def test_schema_that_would_overflow_the_stack_is_refused(model):
    definitions = {str(index): {"items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(5000)}
    with pytest.raises(RegraftError, match="nested too deeply"):
        model.chat("a", json_schema={"$ref": "#/$defs/0", "$defs": definitions | {"5000": {}}})
    choices = [f"label {index}" for index in range(1000)]
    assert model.chat("a", choices=choices).text in choices
