"""Each packed layer, compared with F.linear."""

import pytest
import torch
import torch.nn.functional as F

from regraft.devices.capabilities import supports_int8
from regraft.kernels import cpu_linear
from regraft.kernels.cpu_linear import FbgemmInt8Linear, HalfLinear, Int8Linear, NativeLinear, RotatedInt8Linear

pytestmark = pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="these kernels require AVX2")

INT8_CLASSES = [Int8Linear, RotatedInt8Linear, FbgemmInt8Linear]


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(cpu_linear, "_CHUNK_ELEMENT_COUNT", 10_000)


def create_operands(layer_class, row_shape=(5,)):
    """Return a weight, a bias, an input and the packed layer."""
    assert cpu_linear.is_available(layer_class, torch.float32)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(200, 256, generator=generator).half().float()
    weight[:, 7] = 0
    bias = torch.randn(200, generator=generator)
    x = torch.randn(*row_shape, 256, generator=generator)
    return weight, bias, x, layer_class(weight, bias, torch.float32)


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("row_shape", [(1,), (2, 9)])
@pytest.mark.parametrize("layer_class", [NativeLinear, HalfLinear, *INT8_CLASSES])
def test_output_and_unpacked_weight_match_the_dense_layer(layer_class, row_shape):
    weight, bias, x, layer = create_operands(layer_class, row_shape)
    original_x = x.clone()
    tolerance = 0.025 if layer_class in INT8_CLASSES else 1e-6
    assert compute_relative_error(layer(x), F.linear(x, weight, bias)) < tolerance
    assert compute_relative_error(layer.weight, weight) < tolerance
    assert torch.equal(x, original_x)


@pytest.mark.parametrize("layer_class", INT8_CLASSES)
def test_int8_rows_do_not_affect_each_other(layer_class):
    _, bias, x, layer = create_operands(layer_class)
    special_rows = torch.tensor([torch.nan, torch.inf, 0.0])[:, None].expand(-1, 256)
    output = layer(torch.cat([special_rows, 1e6 * x, x]))
    torch.testing.assert_close(output[-len(x) :], layer(x), atol=1e-3, rtol=0)
    assert not output[:2].isfinite().any()
    torch.testing.assert_close(output[2], bias)


@pytest.mark.parametrize("layer_class", [RotatedInt8Linear, FbgemmInt8Linear])
def test_rotation_reduces_the_error_from_an_outlier(layer_class):
    weight, bias, x, rotated_layer = create_operands(layer_class)
    x[:, 7] = 100
    expected = F.linear(x, weight, bias)
    unrotated_error = compute_relative_error(Int8Linear(weight, bias, torch.float32)(x), expected)
    assert compute_relative_error(rotated_layer(x), expected) < unrotated_error


def test_half_precision_layout_is_selected_only_if_it_is_lossless():
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    assert cpu_linear.select_linear_class(weight, torch.float32) is NativeLinear
    assert cpu_linear.select_linear_class(weight.half(), torch.float32) is HalfLinear
    assert cpu_linear.select_linear_class(weight.bfloat16() * 1e6, torch.float32) is NativeLinear


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 0.01)])
def test_upcast_linear_matches_the_concatenated_weights(dtype, tolerance):
    weight, bias, x, _ = create_operands(NativeLinear, (2, 3))
    weight = weight.bfloat16()
    actual = cpu_linear.compute_upcast_linear(x.to(dtype), weight.split(150), bias.to(dtype))
    assert actual.dtype == dtype
    assert compute_relative_error(actual.float(), F.linear(x, weight.float(), bias)) < tolerance
