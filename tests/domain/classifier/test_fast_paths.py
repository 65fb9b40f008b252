"""The classifier's fast paths against stock transformers: int8 layers, matmul attention and the CLS-only last layer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fixtures.domain_task import TEST_TEXTS
from fixtures.tiny_encoders import PARENT_CONFIGS, compute_reference_logits, make_classifier, make_parent
from fixtures.tiny_models import ARCHITECTURES
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from regraft import Classifier, RegraftError
from regraft.attention import matmul
from regraft.devices.capabilities import supports_int8
from regraft.domain.classifier.cls_only import enable_cls_only_last_layer
from regraft.domain.classifier.tokenization import WindowTokenizer
from regraft.kernels.cpu_linear import Int8Linear
from regraft.training.frozen_layers import FrozenLayers

requires_int8 = pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="int8 requires AVX2")


def compute_relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def compute_gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize(
    ("model_type", "config", "expected_layer_count"),
    [
        ("bert", {}, 3),
        ("distilbert", {}, 3),
        ("roberta", {}, 3),
        ("modernbert", {"classifier_pooling": "cls"}, 3),
        ("modernbert", {"classifier_pooling": "mean"}, 0),
        ("gpt2", {}, 0),
    ],
)
def test_cls_only_last_layer_preserves_logits_and_gradients(model_type, config, expected_layer_count, tmp_path):
    directory = make_classifier(tmp_path / "classifier", make_parent(tmp_path / "parent", model_type), **config)
    model = AutoModelForSequenceClassification.from_pretrained(directory)
    window_tokenizer = WindowTokenizer(model, AutoTokenizer.from_pretrained(directory))
    inputs = window_tokenizer.collate([encoded.windows[0] for encoded in window_tokenizer.encode(TEST_TEXTS[:12])])

    def run_model():
        logits = model(**inputs).logits
        return logits, compute_gradients(logits[:, 0].sum(), model)

    expected = run_model()
    assert enable_cls_only_last_layer(model, window_tokenizer) == expected_layer_count
    torch.testing.assert_close(run_model(), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("lengths", [[20, 20, 20], [20, 11, 3]])
@pytest.mark.parametrize(
    "model_type", [*PARENT_CONFIGS, "llama", "qwen2", "gemma2", "gemma3_text", "deepseek_v3", "opt"]
)
def test_matmul_attention_preserves_outputs_and_gradients(model_type, lengths, monkeypatch):
    monkeypatch.setattr(matmul, "has_fast_bf16", lambda device: True)
    torch.manual_seed(0)
    sizes = (ARCHITECTURES | PARENT_CONFIGS)[model_type]
    config = AutoConfig.for_model(model_type, vocab_size=40, pad_token_id=0, initializer_range=0.2, **sizes)
    model = AutoModel.from_config(config).eval()
    input_ids = torch.randint(1, 40, (3, 20))
    attention_mask = torch.arange(20) < torch.tensor(lengths)[:, None]

    def run_model():
        states = model(input_ids=input_ids, attention_mask=attention_mask.long()).last_hidden_state[attention_mask]
        return states, compute_gradients(states[:, 0].mean(), model)

    expected = run_model()
    matmul.enable_matmul_attention(model, torch.bfloat16)
    assert model.config._attn_implementation != "sdpa"
    torch.testing.assert_close(run_model(), expected, atol=1e-4, rtol=1e-3)


def test_matmul_attention_dropout_has_given_rate_and_preserves_mean():
    torch.manual_seed(0)
    zeros = torch.zeros(4, 4, 64, 64)
    identity_values = torch.eye(64).expand(4, 4, -1, -1)
    weights, _ = matmul.compute_matmul_attention(
        nn.Module(), zeros, zeros, identity_values, None, dropout=0.1, is_causal=False
    )
    assert float((weights == 0).float().mean()) == pytest.approx(0.1, abs=0.01)
    assert float(weights.sum(-1).mean()) == pytest.approx(1, abs=0.01)


@requires_int8
@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(8, 300), st.integers(-20, 20), st.booleans())
def test_int8_layer_is_accurate_and_rows_are_independent(row_count, in_features, exponent, is_nonnegative):
    torch.manual_seed(0)
    weight = torch.randn(64, in_features)
    bias = torch.randn(64) * 2.0**exponent
    inputs = torch.randn(row_count, in_features) * 2.0**exponent
    if is_nonnegative:
        inputs = inputs.relu()
    layer = Int8Linear(weight, bias, torch.float32)
    assert compute_relative_error(layer(inputs), F.linear(inputs, weight, bias)) < 0.03
    outliers = torch.stack([torch.full([in_features], torch.nan), torch.zeros(in_features), inputs[0] * 1e6])
    torch.testing.assert_close(layer(torch.cat([inputs, outliers]))[:row_count], layer(inputs))
    assert layer(outliers)[0].isnan().all()
    assert layer(outliers)[1].allclose(bias)


@requires_int8
def test_int8_frozen_layers_approximate_gradient_and_restore_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.ReLU(True), nn.Linear(256, 256))
    model[:3].requires_grad_(False)
    inputs = torch.randn(2, 9, 256, requires_grad=True)
    frozen_layers = FrozenLayers(model)
    expected = model(inputs)
    with frozen_layers.use_int8():
        actual = model(inputs)
    assert len(frozen_layers) == 2
    assert 0 < compute_relative_error(actual, expected) < 0.05
    [actual_gradient] = torch.autograd.grad(actual.square().sum(), inputs)
    [expected_gradient] = torch.autograd.grad(expected.square().sum(), inputs)
    assert compute_relative_error(actual_gradient, expected_gradient) < 0.2
    assert model(inputs).equal(expected)


@requires_int8
def test_quantized_classifier_approximates_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(PARENT_CONFIGS, "bert", PARENT_CONFIGS["bert"] | {"hidden_size": 256, "intermediate_size": 256})
    directory = make_classifier(tmp_path / "classifier", make_parent(tmp_path / "parent"))
    quantized = Classifier.from_pretrained(directory, "float32", "cpu", quantize="int8")
    assert sum(isinstance(layer, Int8Linear) for layer in quantized.model.modules()) == 13
    texts = TEST_TEXTS[:12]
    np.testing.assert_allclose(quantized.logits(texts), compute_reference_logits(directory, texts), atol=0.3)
    assert quantized.fingerprint != Classifier.from_pretrained(directory, "float32", "cpu").fingerprint
    with pytest.raises(RegraftError, match="int8"):
        Classifier.from_pretrained(directory, quantize="int4")
