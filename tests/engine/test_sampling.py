from collections import Counter
from itertools import product

import pytest
import torch
from fixtures.tiny_models import PROMPTS, force_token, load_proxy_model, make_model
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from regraft import RegraftError, SamplingOptions, SamplingParams
from regraft.engine.sampling.noise import GumbelNoise
from regraft.engine.sampling.processors import LogitsBatch
from regraft.engine.sampling.sampler import Sampler, SamplingMetadata
from regraft.engine.spec_decode.ngram import propose_ngram_tokens
from regraft.proxy.model import get_runtime


def run_requests(model, prompts_and_params):
    runtime = get_runtime(model)
    encode_text = runtime.ensemble.encoder.encode_text
    requests = [runtime.create_generation_request(encode_text(text), params) for text, params in prompts_and_params]
    return runtime.engine.run_requests(requests)


def test_typed_options_match_params():
    assert SamplingOptions.__optional_keys__ == SamplingParams.model_fields.keys()


def test_speculative_sampling_follows_steered_distribution(model, reference_decoder):
    options = {"temperature": 1.5, "top_k": 2, "max_new_tokens": 4, "min_new_tokens": 4}
    requests = run_requests(model, [(PROMPTS[0], SamplingParams(seed=seed, **options)) for seed in range(2000)])
    counts = Counter(tuple(request.output_token_ids) for request in requests)
    eos_token_ids = torch.tensor(list(reference_decoder.eos_token_ids))
    expected_counts = {}
    for ranks in product(range(2), repeat=4):
        token_ids = []
        probability = 1.0
        for rank in ranks:
            top = (
                reference_decoder.compute_logits(PROMPTS[0], token_ids).index_fill(0, eos_token_ids, -torch.inf).topk(2)
            )
            probability *= float((top.values.double() / 1.5).softmax(0)[rank])
            token_ids.append(int(top.indices[rank]))
        expected_counts[tuple(token_ids)] = probability * len(requests)
    assert sum(request.acceptance.accepted_count for request in requests) > len(requests)
    assert counts.keys() <= expected_counts.keys()
    assert chisquare([counts[tokens] for tokens in expected_counts], list(expected_counts.values())).pvalue > 0.01


def test_seeded_output_is_independent_of_drafting_and_batch(model):
    options = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "max_new_tokens": 25}
    expected = model.generate(PROMPTS[0], **options)
    assert model.generate(PROMPTS[0], draft=False, **options) == expected
    assert model.generate(PROMPTS[::-1], **options)[-1] == expected
    assert model.generate(PROMPTS[0], **options | {"seed": 8}) != expected


def test_requests_with_different_params_share_a_batch(model):
    option_sets = [
        {},
        {"min_new_tokens": 12},
        {"logprobs": 2},
        {"logprobs": 0, "alpha": 0.5},
        {"repetition_penalty": 1.4},
        {"frequency_penalty": 0.5},
        {"plausibility": 0.5},
        {"logit_bias": {40: 3.0}},
        {"temperature": 0.8, "top_p": 0.9},
        {"temperature": 1.3, "min_p": 0.1},
        {"temperature": 0.8, "top_k": 3, "draft": False},
    ]
    cases = [
        (text, SamplingParams(max_new_tokens=12, seed=1, **options)) for text in PROMPTS[:3] for options in option_sets
    ]
    for batched, case in zip(run_requests(model, cases), cases, strict=True):
        actual = batched.get_completion()
        expected = run_requests(model, [case])[0].get_completion()
        assert actual.token_ids == expected.token_ids
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert list(map(list, actual.top_logprobs or [])) == list(map(list, expected.top_logprobs or []))


def test_penalties_and_bias_apply_to_drafted_tokens(model, reference_decoder):
    prompt_token_ids = model.tokenizer.encode(PROMPTS[2])

    def process_logits(logits, output_ids):
        for token_id in {*prompt_token_ids, *output_ids}:
            logits[token_id] *= 1 / 1.3 if logits[token_id] > 0 else 1.3
        for token_id, count in Counter(output_ids).items():
            logits[token_id] -= 0.4 + 0.3 * count
        logits[50] += 4
        return logits

    options = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3, "logit_bias": {50: 4}}
    actual = model.generate(PROMPTS[2], max_new_tokens=40, **options).token_ids
    assert 50 in actual
    assert actual == reference_decoder.generate(PROMPTS[2], 40, process_logits)


def test_logit_bias_refuses_unknown_token(model):
    with pytest.raises(RegraftError, match="token id 300"):
        model.generate("a", logit_bias={300: 1})


@given(
    st.integers(0, 10_000),
    st.lists(st.tuples(st.integers(1, 600), st.floats(0.05, 0.99), st.floats(0, 0.5)), min_size=3, max_size=3),
)
def test_per_row_truncation_equals_transformers(seed, limits):
    logits = torch.randn(3, 500, generator=torch.Generator().manual_seed(seed)) * torch.tensor([[0.3], [1], [5]])
    expected = logits / 0.7
    params = []
    for row, (top_k, top_p, min_p) in enumerate(limits):
        params.append(SamplingParams(temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p))
        for warper in (TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
            expected[row] = warper(None, expected[row : row + 1])
    metadata = SamplingMetadata.from_params(params, [GumbelNoise(seed, [0], 0)] * 3, [0] * 3, vocab_size=500)
    output = Sampler().sample(LogitsBatch(logits), metadata)
    assert logits.isfinite().equal(expected.isfinite())
    assert logits.gather(1, output.token_ids).isfinite().all()


def test_top_p_zero_is_greedy(model):
    assert model.generate("a", temperature=2, top_p=0, max_new_tokens=8) == model.generate("a", max_new_tokens=8)


@pytest.mark.parametrize("plausibility", [0.3, 1.0])
def test_plausibility_mask_equals_reference(plausibility, model, reference_decoder):
    prompt_token_ids = model.tokenizer.encode(PROMPTS[0])

    def mask_implausible(logits, output_ids):
        base_logits = reference_decoder.models[0](torch.tensor([prompt_token_ids + output_ids])).logits
        probabilities = base_logits[0, -1].softmax(0)
        probabilities[list(reference_decoder.eos_token_ids)] = probabilities.max()
        return logits.masked_fill(probabilities < plausibility * probabilities.max(), -torch.inf)

    actual = model.generate(PROMPTS[0], max_new_tokens=20, plausibility=plausibility)
    assert actual.token_ids == reference_decoder.generate(PROMPTS[0], 20, mask_implausible)


def test_plausibility_with_min_new_tokens_keeps_best_unmasked_token(tmp_path):
    model = load_proxy_model(make_model(tmp_path, "gpt2", edit=force_token(0)))  # the base always prefers its end token
    actual = model.generate("a", min_new_tokens=5, plausibility=0.5, logprobs=0)
    assert actual.token_ids == model.generate("a", min_new_tokens=5).token_ids
    assert len(actual.token_ids) == 5
    assert torch.tensor(actual.logprobs).isfinite().all()


@pytest.mark.parametrize(
    ("token_ids", "max_tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 3, 9, 1, 2, 3], 9, [4, 5, 6, 3, 9]),
        ([1, 2, 3, 4, 5, 6, 1, 2, 3], 2, [4, 5]),
        ([3, 4, 3, 5, 6, 3], 9, [5]),
        ([1, 2, 3], 9, []),
        ([7], 9, []),
        ([7, 7], -1, []),
    ],
)
def test_ngram_proposal(token_ids, max_tokens, expected):
    assert propose_ngram_tokens(token_ids, max_tokens) == expected
