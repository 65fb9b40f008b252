"""Each runner against the stock forward pass, and the fallbacks between them."""

import logging

import pytest
import torch
import torch.nn.functional as F
from fixtures.tiny_models import (
    FUSED_ARCHITECTURES,
    PROMPTS,
    ReferenceDecoder,
    get_token_ids,
    load_proxy_model,
    make_ensemble_models,
    make_model,
)
from hypothesis import given
from hypothesis import strategies as st

from regraft import RegraftError, SamplingParams
from regraft.attention import varlen
from regraft.devices.transfer import copy_to_host
from regraft.models import prepack
from regraft.models.checkpoint import Checkpoint
from regraft.proxy.model import get_runtime
from regraft.runners import selector
from regraft.runners.fused_llama import FusedLlamaRunner
from regraft.runners.hf_cache import HFCacheModelRunner
from regraft.runners.paged import PagedModelRunner

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def get_runner_classes(model):
    return {type(runner) for runner in get_runtime(model).runners.values()}


def perturb_norms_and_biases(model):
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.add_(torch.randn_like(weight), alpha=0.3)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        *((architecture, {}) for architecture in FUSED_ARCHITECTURES),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.1}),
        ("llama", {"hidden_act": "gelu", "rope_parameters": LLAMA_3_ROPE}),
    ],
)
@pytest.mark.parametrize("is_prepacked", [True, False])
def test_fused_forward_equals_stock(architecture, config, is_prepacked, tmp_path, monkeypatch):
    if not is_prepacked:  # as on a GPU
        monkeypatch.setattr(prepack, "select_linear_class", lambda *_: None)
    path = make_model(tmp_path, architecture, edit=perturb_norms_and_biases, **config)
    model = load_proxy_model(path)
    assert get_runner_classes(model) == {FusedLlamaRunner}
    score = model.score(PROMPTS[2], " the lazy dog")
    expected = ReferenceDecoder(path).compute_logprobs(PROMPTS[2], score.token_ids)
    assert score.token_logprobs == pytest.approx(expected, abs=1e-3)


def test_wrong_fused_forward_falls_back_with_logged_reason(model_paths, reference_decoder, monkeypatch):
    forward = FusedLlamaRunner.forward
    monkeypatch.setattr(FusedLlamaRunner, "forward", lambda *arguments: forward(*arguments) * 1.01)
    messages = []
    monkeypatch.setattr(selector.logger, "isEnabledFor", lambda level: level >= logging.INFO)
    monkeypatch.setattr(selector.logger, "handle", lambda record: messages.append(record.getMessage()))
    model = load_proxy_model(*model_paths)
    assert get_runner_classes(model) == {PagedModelRunner}
    assert "FusedLlamaRunner" in messages[0]
    assert "relative error 0.01" in messages[0]
    assert model.generate(PROMPTS[0], max_new_tokens=8).token_ids == reference_decoder.generate(PROMPTS[0], 8)


def test_llama_with_custom_linear_layers_keeps_them(model_paths, reference_decoder, monkeypatch):
    load_checkpoint = Checkpoint.load

    def load_with_custom_layer(*arguments, **options):
        model = load_checkpoint(*arguments, **options)
        model.model.layers[1].self_attn.k_proj.__class__ = type("CustomLinear", (torch.nn.Linear,), {})
        return model

    monkeypatch.setattr(Checkpoint, "load", load_with_custom_layer)
    actual = load_proxy_model(*model_paths).generate(PROMPTS[0], max_new_tokens=8)
    assert actual.token_ids == reference_decoder.generate(PROMPTS[0], 8)


def test_backend_option_forces_runner_or_raises(model_paths):
    assert get_runner_classes(load_proxy_model(*model_paths, backend="hf_cache")) == {HFCacheModelRunner}
    with pytest.raises(RegraftError, match="varlen"):
        load_proxy_model(*model_paths, backend="varlen")


@pytest.mark.parametrize("architectures", [("bloom", "llama", "lfm2"), ("llama", "gpt_oss", "falcon")])
def test_static_batches_drop_sequences_that_finish(architectures, tmp_path):
    paths = [make_model(tmp_path / architecture, architecture) for architecture in architectures]
    runtime = get_runtime(load_proxy_model(*paths, max_batch=6))
    for runner in runtime.runners.values():
        if runner.max_prefill_tokens:
            runner.max_prefill_tokens = 16  # the paged model finishes the prompts in different steps
    batch_sizes = []
    hf_cache_model = runtime.runners[runtime.ensemble.checkpoints[2]].model
    hf_cache_model.register_forward_hook(lambda _, __, output: batch_sizes.append(len(output.logits)))
    encode = runtime.ensemble.encoder.encode
    cases = [(prompt, 2 + 3 * index % 11) for index, prompt in enumerate(PROMPTS * 3)]
    requests = [
        runtime.create_generation_request(encode(text), SamplingParams(max_new_tokens=count)) for text, count in cases
    ]
    scoring_request = runtime.create_scoring_request(encode("a"), [5, 6, 7])
    runtime.engine.run_requests([scoring_request, *requests])

    reference = ReferenceDecoder(*paths)
    assert [request.output_token_ids for request in requests] == [reference.generate(*case) for case in cases]
    assert scoring_request.get_score().token_logprobs == pytest.approx(
        reference.compute_logprobs("a", [5, 6, 7]), abs=1e-3
    )
    assert max(batch_sizes) >= 3


@pytest.mark.parametrize("architecture", ["phi3", "llama"])
@pytest.mark.parametrize("prompt", ["0123456789", "0123456789012345", "0123456789" * 2])
def test_longrope_equals_stock_across_switch_length(architecture, prompt, tmp_path):
    rope_parameters = {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.0, 1.1, 1.2, 1.3],
        "long_factor": [2.0, 4.0, 6.0, 8.0],
        "factor": 32.0,
        "original_max_position_embeddings": 16,
    }
    config = {"original_max_position_embeddings": 16, "sliding_window": None} if architecture == "phi3" else {}
    path = make_model(tmp_path, architecture, rope_parameters=rope_parameters, **config)
    runtime = get_runtime(load_proxy_model(path))
    encoded = runtime.ensemble.encoder.encode(prompt)
    generation = runtime.create_generation_request(encoded, SamplingParams(max_new_tokens=14, logprobs=0))
    runtime.engine.run_requests([generation])
    completion = generation.get_completion()
    [scoring] = runtime.engine.run_requests([runtime.create_scoring_request(encoded, completion.token_ids)])
    expected = ReferenceDecoder(path).compute_logprobs(prompt, completion.token_ids)
    assert len(expected) == 14
    assert completion.logprobs == pytest.approx(expected, abs=1e-3)
    assert scoring.get_score().token_logprobs == pytest.approx(expected, abs=1e-3)


def compute_reference_varlen(
    query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, window_size, enable_gqa
):
    """Compute what PyTorch's flash kernel does, which has no CPU version."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert cu_seqlens_q.diff().max() <= max_seqlen_q
    assert cu_seqlens_k.diff().max() <= max_seqlen_k
    assert window_size[1] == 0
    outputs = []
    query_lengths = cu_seqlens_q.diff().tolist()
    key_lengths = cu_seqlens_k.diff().tolist()
    for states in zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True):
        key_positions = torch.arange(len(states[1]))
        distances = key_positions[-len(states[0]) :, None] - key_positions
        mask = (distances >= 0) & ((distances <= window_size[0]) | (window_size[0] < 0))
        by_head = [tensor.transpose(0, 1) for tensor in states]
        outputs.append(
            F.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)
        )
    return torch.cat(outputs)


@pytest.mark.parametrize("architecture", ["mistral", "gemma3_text"])
def test_varlen_metadata_gives_reference_tokens(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(selector, "supports_varlen", lambda *_: True)
    monkeypatch.setattr(varlen, "varlen_attn", compute_reference_varlen)
    paths = make_ensemble_models(tmp_path, architecture)
    actual = load_proxy_model(*paths, backend="varlen").generate(PROMPTS, max_new_tokens=20)
    reference = ReferenceDecoder(*paths)
    assert get_token_ids(actual) == [reference.generate(prompt, 20) for prompt in PROMPTS]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), max_size=4))
def test_copy_to_host_returns_each_matrix(shapes):
    matrices = [torch.randint(200_000, shape).float() for shape in shapes]
    assert copy_to_host(matrices) == [matrix.tolist() for matrix in matrices]
