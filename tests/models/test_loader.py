"""Prepacking, deferred packing and int8, compared with the stock model."""

import logging
from unittest.mock import Mock

import pytest
import torch
from fixtures.checkpoints import CPU, assert_same_logits, compute_logits
from fixtures.tiny_models import make_model
from torch import nn

from regraft import RegraftError
from regraft.devices.capabilities import supports_int8
from regraft.kernels import cpu_linear
from regraft.models import prepack
from regraft.models.checkpoint import Checkpoint
from regraft.models.loader import load_inference_model

requires_int8 = pytest.mark.skipif(not supports_int8(CPU), reason="int8 requires AVX2")


@pytest.fixture
def regraft_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("regraft"), "propagate", True)
    caplog.set_level(logging.INFO, "regraft")
    return caplog


@pytest.fixture
def remove_private_operators(monkeypatch):
    cpu_linear._run_self_test.cache_clear()
    missing_operator = Mock(side_effect=AttributeError("no such operator"))
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", missing_operator, raising=False)
    monkeypatch.setattr(torch.ops.quantized, "linear_prepack_fp16", missing_operator, raising=False)
    monkeypatch.setattr(torch.ops.onednn, "qlinear_prepack", missing_operator, raising=False)
    monkeypatch.setattr(torch, "fbgemm_pack_quantized_matrix", missing_operator)
    yield
    cpu_linear._run_self_test.cache_clear()


def test_missing_private_operators_fall_back_to_dense_layers(remove_private_operators, tmp_path, regraft_log):
    checkpoint = Checkpoint(make_model(tmp_path, dtype=torch.bfloat16))
    model = load_inference_model(checkpoint, torch.float32, [CPU])
    assert not any(isinstance(layer, cpu_linear.PackedLinear) for layer in model.modules())
    assert_same_logits(model, checkpoint.load(torch.float32, CPU))
    assert "Not using NativeLinear for torch.float32: no such operator" in regraft_log.text
    with pytest.raises(RegraftError, match="no working int8 operator"):
        load_inference_model(checkpoint, torch.float32, [CPU], int8=True)


@pytest.mark.parametrize(
    ("model_type", "stored_dtype"), [("qwen2", torch.bfloat16), ("gpt2", torch.bfloat16), ("llama", torch.float32)]
)
def test_deferred_packing_happens_after_a_fixed_number_of_passes(model_type, stored_dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(prepack, "_BREAK_EVEN_CALL_COUNT", 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)

    def randomize_biases(model):
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.3)

    options = {"dtype": stored_dtype, "tie_word_embeddings": True, "edit": randomize_biases}
    checkpoint = Checkpoint(make_model(tmp_path, model_type, **options))
    expected = checkpoint.load(torch.float32, CPU)
    model = load_inference_model(checkpoint, torch.float32, [CPU], defer_packing=True)
    layers = [layer for layer in model.modules() if isinstance(layer, prepack.DeferredLinear)]
    weight_bytes = prepack.count_weight_bytes(model)
    for _ in range(3):
        assert_same_logits(model, expected)
    assert {layer.is_packed for layer in layers} == {False}
    for _ in range(2):
        assert_same_logits(model, expected)
    assert {layer.is_packed for layer in layers} == {True}
    assert prepack.count_weight_bytes(model) == weight_bytes


@requires_int8
@pytest.mark.parametrize(("hidden_size", "intermediate_size"), [(32, 64), (264, 280)])
def test_int8_quantizes_narrow_models_and_unaligned_widths(hidden_size, intermediate_size, tmp_path):
    def shrink_layer_weights(model):
        for weight in model.model.layers.parameters():
            weight.mul_(0.1 if weight.ndim > 1 else 1)

    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size}
    checkpoint = Checkpoint(make_model(tmp_path, edit=shrink_layer_weights, **sizes))
    model = load_inference_model(checkpoint, torch.float32, [CPU], int8=True)
    expected = compute_logits(checkpoint.load(torch.float32, CPU))
    assert prepack.is_quantized(model)
    assert prepack.compute_int8_fraction(model) > 0.99
    assert 0 < (compute_logits(model) - expected).norm() < 0.06 * expected.norm()


@requires_int8
def test_int8_warns_if_most_weights_are_in_expert_tensors(tmp_path, regraft_log):
    load_inference_model(Checkpoint(make_model(tmp_path, "mixtral")), torch.float32, [CPU], int8=True)
    assert "int8 applies to only" in regraft_log.text


@requires_int8
def test_int8_is_refused_if_no_layer_can_be_quantized(model_paths, monkeypatch):
    checkpoint = Checkpoint(model_paths[0])
    model = checkpoint.load(torch.float32, CPU)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.__class__ = type("CustomLinear", (nn.Linear,), {})
    monkeypatch.setattr(checkpoint, "load", Mock(return_value=model))
    with pytest.raises(RegraftError, match="no linear layer that int8 can replace"):
        load_inference_model(checkpoint, torch.float32, [CPU], int8=True)
