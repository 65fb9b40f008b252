"""The engine's output equals the reference decoder's."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from fixtures.tiny_models import (
    ARCHITECTURES,
    FUSED_ARCHITECTURES,
    PAGED_ARCHITECTURES,
    PROMPTS,
    ReferenceDecoder,
    get_token_ids,
    load_proxy_model,
    load_reference_model,
    make_ensemble_models,
    make_model,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from regraft.attention import grouping
from regraft.engine.spec_decode import proposer
from regraft.proxy.model import get_runtime
from regraft.runners.fused_llama import FusedLlamaRunner
from regraft.runners.hf_cache import HFCacheModelRunner
from regraft.runners.paged import PagedModelRunner

RUNNER_CLASSES = {"fused": FusedLlamaRunner, "paged": PagedModelRunner, "hf_cache": HFCacheModelRunner}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_output_equals_reference(architecture, tmp_path):
    paths = make_ensemble_models(tmp_path, architecture)
    model = load_proxy_model(*paths)
    runner_name = "hf_cache"
    if architecture in FUSED_ARCHITECTURES | PAGED_ARCHITECTURES:
        runner_name = "fused" if architecture in FUSED_ARCHITECTURES else "paged"
    for runner in get_runtime(model).runners.values():
        assert type(runner) is RUNNER_CLASSES[runner_name]
        assert runner.uses_static_batches == (runner_name == "hf_cache")
    guide = (Path(__file__).parents[2] / "docs/proxy.md").read_text()
    assert re.search(rf"^\| `?{runner_name}`? \|.*`{architecture}`", guide, re.MULTILINE)

    reference = ReferenceDecoder(*paths)
    expected = [reference.generate(prompt, 20) for prompt in PROMPTS]
    for draft in (True, False):
        assert get_token_ids(model.generate(PROMPTS, max_new_tokens=20, draft=draft)) == expected
        assert get_token_ids(model.generate(prompt, max_new_tokens=20, draft=draft) for prompt in PROMPTS) == expected


@pytest.mark.parametrize("architectures", [("mistral", "gpt2", "gemma2"), ("bloom", "llama", "lfm2")])
def test_models_may_differ_in_architecture(architectures, tmp_path):
    paths = [make_model(tmp_path / architecture, architecture) for architecture in architectures]
    reference = ReferenceDecoder(*paths)
    actual = load_proxy_model(*paths).generate(PROMPTS, max_new_tokens=12)
    assert get_token_ids(actual) == [reference.generate(prompt, 12) for prompt in PROMPTS]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "mamba"])
def test_16_bit_checkpoint_runs_in_float32(architecture, tmp_path):
    path = make_model(tmp_path, architecture, dtype=torch.bfloat16)
    completion = load_proxy_model(path).generate(PROMPTS[0], max_new_tokens=1, min_new_tokens=1, logprobs=0)
    expected = ReferenceDecoder(path).compute_logprobs(PROMPTS[0], completion.token_ids)
    assert completion.logprobs == pytest.approx(expected, abs=2e-5)


def test_bfloat16_is_close_to_float32(model_paths, model):
    actual = load_proxy_model(*model_paths, dtype="bfloat16").score(PROMPTS[0], " the lazy dog")
    assert actual.logprob == pytest.approx(model.score(PROMPTS[0], " the lazy dog").logprob, rel=0.05)


def test_peft_expert_uses_its_parent_as_anti_expert(model_paths, tmp_path):
    base, _, parent = model_paths
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    peft_model = get_peft_model(load_reference_model(parent), config)
    peft_model.save_pretrained(tmp_path)
    reference = ReferenceDecoder(base, peft_model.eval(), parent)
    actual = load_proxy_model(base, tmp_path).generate(PROMPTS, max_new_tokens=12)
    assert get_token_ids(actual) == [reference.generate(prompt, 12) for prompt in PROMPTS]


def test_several_experts_with_negative_alpha(model_paths, tmp_path):
    base, expert, anti_expert = model_paths
    second_expert = make_model(tmp_path, noise_std=0.1)
    reference = ReferenceDecoder(base, expert, second_expert, anti_expert, weights=(1, 0.7, -0.4, -0.3))
    model = load_proxy_model(base, [expert, second_expert], anti_expert, alpha=[0.7, -0.4])
    actual = model.generate(PROMPTS, max_new_tokens=12)
    assert get_token_ids(actual) == [reference.generate(prompt, 12) for prompt in PROMPTS]


@pytest.mark.parametrize("alpha", [0, 0.5, -1])
def test_alpha_is_per_request(alpha, model_paths, model):
    expected = ReferenceDecoder(*model_paths, weights=(1, alpha, -alpha)).generate(PROMPTS[0], 12)
    assert model.generate(PROMPTS[0], max_new_tokens=12, alpha=alpha).token_ids == expected


@settings(max_examples=15)
@given(st.lists(st.text("abc the", min_size=1, max_size=60).filter(str.strip), min_size=1, max_size=6), st.booleans())
def test_any_batch_equals_reference(model, reference_decoder, prompts, draft):
    actual = model.generate(prompts, max_new_tokens=6, draft=draft)
    assert get_token_ids(actual) == [reference_decoder.generate(prompt, 6) for prompt in prompts]


def test_drafting_reduces_base_passes(model):
    base_runner = get_runtime(model).runners[model.lineup.base]
    pass_counts = {}
    for draft in (False, True):
        base_runner.forward_count = 0
        model.generate(PROMPTS[0], max_new_tokens=60, min_new_tokens=60, draft=draft)
        pass_counts[draft] = base_runner.forward_count
    assert pass_counts[True] < 0.7 * pass_counts[False]


def test_ngram_hit_reduces_draft_passes_and_miss_preserves_output(model, monkeypatch):
    expert_runner = get_runtime(model).runners[model.lineup.experts[0]]

    def generate_with(propose_tokens):
        expert_runner.forward_count = 0
        monkeypatch.setattr(proposer, "propose_ngram_tokens", propose_tokens)
        return model.generate(PROMPTS[0], max_new_tokens=40, min_new_tokens=40).token_ids, expert_runner.forward_count

    expected, baseline_passes = generate_with(lambda token_ids, max_tokens: [])
    all_token_ids = model.tokenizer.encode(PROMPTS[0]) + expected
    actual, passes = generate_with(lambda token_ids, max_tokens: all_token_ids[len(token_ids) :][:max_tokens])
    assert actual == expected
    assert passes < 0.7 * baseline_passes

    def propose_wrong_second_token(token_ids, max_tokens):
        continuation = all_token_ids[len(token_ids) :]
        return [*continuation[:1], 5, *continuation[2:]][:max_tokens]

    assert generate_with(propose_wrong_second_token)[0] == expected


@pytest.mark.parametrize(("architecture", "gather_elements"), [("llama", 1 << 19), ("llama", 64), ("gemma2", 1 << 19)])
def test_long_shared_prefix_is_computed_once(architecture, gather_elements, tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "_CPU_GATHER_ELEMENTS", gather_elements)  # 64 splits each call by heads
    paths = make_ensemble_models(tmp_path, architecture)
    model = load_proxy_model(*paths)
    reference = ReferenceDecoder(*paths)
    prefix = "0123456789" * 30
    prompts = [prefix + prompt for prompt in PROMPTS]
    actual = model.generate(prompts, max_new_tokens=8)
    assert get_token_ids(actual) == [reference.generate(prompt, 8) for prompt in prompts]
    assert get_runtime(model).runners[model.lineup.base].computed_token_count < 2 * len(prefix)


def test_chat_reuses_cache_of_earlier_turns(model_paths):
    model = load_proxy_model(*model_paths)
    runners = get_runtime(model).runners.values()
    first_turn = [{"role": "user", "content": "0123456789" * 20}]
    model.chat(first_turn, max_new_tokens=4)
    for runner in runners:
        runner.computed_token_count = 0
    second_turn = [{"role": "assistant", "content": "yes"}, {"role": "user", "content": "no"}]
    model.chat(first_turn + second_turn, max_new_tokens=1)
    assert all(0 < runner.computed_token_count < 60 for runner in runners)


def test_score_equals_reference(model, reference_decoder):
    for score in model.score(PROMPTS[0], [" the lazy dog", " no" * 40]):
        expected = reference_decoder.compute_logprobs(PROMPTS[0], score.token_ids)
        assert score.token_logprobs == pytest.approx(expected, abs=1e-3)
        assert not score.is_greedy
    assert model.score(PROMPTS[0], "").logprob == 0


def test_logprobs_follow_steered_distribution(model, reference_decoder):
    completion = model.generate(PROMPTS[0], max_new_tokens=5, logprobs=2)
    for index, token_id in enumerate(completion.token_ids):
        expected = reference_decoder.compute_logits(PROMPTS[0], completion.token_ids[:index]).log_softmax(0)
        assert completion.logprobs[index] == pytest.approx(float(expected[token_id]), abs=1e-3)
        assert list(completion.top_logprobs[index]) == expected.topk(2).indices.tolist()


def test_stream_concatenates_to_completion_text(model):
    assert "".join(model.stream(PROMPTS[0], max_new_tokens=30)) == model.generate(PROMPTS[0], max_new_tokens=30).text


@pytest.mark.parametrize("delta_count", [0, 1])
def test_closing_stream_aborts_request_and_frees_cache(delta_count, model):
    stream = model.stream(PROMPTS[0], max_new_tokens=200, min_new_tokens=200)
    for _ in range(delta_count):
        next(stream)
    stream.close()
    assert stream.completion.finish_reason == "abort"
    assert not any(any(runner.block_pool.ref_counts) for runner in get_runtime(model).runners.values())


def test_threads_share_engine(model):
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda prompt: model.generate(prompt, max_new_tokens=15), PROMPTS))
    assert actual == model.generate(PROMPTS, max_new_tokens=15)


def test_generation_ends_at_context_length(tmp_path):
    model = load_proxy_model(make_model(tmp_path, "gpt2", n_positions=20))
    completion = model.generate("0123456789", max_new_tokens=50, min_new_tokens=50)
    assert len(completion.token_ids) == 10
    assert completion.finish_reason == "length"


def test_empty_batch_and_zero_tokens(model):
    assert model.generate([]) == []
    assert model.generate("a", max_new_tokens=0).token_ids == []
