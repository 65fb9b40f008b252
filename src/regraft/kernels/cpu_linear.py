"""CPU linear layers with prepacked weights. Every use of torch's private operators is in this module.

Each layer class is compared with `F.linear` before its first use. If its operators are missing or give other results,
the reason is logged and the next class is used, down to the model's own `nn.Linear`.
"""

import logging
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.devices.capabilities import has_fast_bf16
from regraft.errors import get_first_line

logger = logging.getLogger(__name__)

MIN_INT8_WIDTH = 256  # In a narrower layer, quantizing the input takes longer than int8 saves.

_FLOAT32_EPSILON = 2.0**-24
_MIN_SCALE = 1e-30
_MAX_WEIGHT_LEVEL = 63  # 7 bits, because AVX2 accumulates pairs of products in 16 bits.
_MAX_ROTATION_SIZE = 64
_CHUNK_ELEMENT_COUNT = 1 << 18  # 1 MiB of float32, which stays in the CPU cache.

_self_test_lock = threading.Lock()


class PackedLinear(nn.Module):
    """An inference-only linear layer. On a few rows it is two to six times as fast as `F.linear`."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, bytes_per_weight: int) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.dtype = dtype
        self.nbytes = math.prod(shape) * bytes_per_weight

    @cached_property
    def weight(self) -> Tensor:
        """A dense copy, created only for the few models that read a layer's weight instead of calling the layer."""
        return self.unpack_weight().to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` from [..., in_features] to [..., out_features]."""
        if x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("A packed linear layer has no gradient. Load the model again to train it.")
        return self.compute_output(x)

    def compute_output(self, x: Tensor) -> Tensor:
        """Return `F.linear(x, weight, bias)`."""
        raise NotImplementedError

    def unpack_weight(self) -> Tensor:
        """Return the weight as a dense [out_features, in_features] tensor."""
        raise NotImplementedError


class NativeLinear(PackedLinear):
    """oneDNN's blocked layout, with weights and arithmetic in the model's dtype."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight.shape, dtype, dtype.itemsize)
        self.bias = bias
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), 8)
        self._operator = torch.ops.mkldnn._linear_pointwise.default

    def compute_output(self, x: Tensor) -> Tensor:
        return self._operator(x, self.packed_weight, self.bias, "none", [], "")

    def unpack_weight(self) -> Tensor:
        return self.packed_weight.to_dense()


class HalfLinear(PackedLinear):
    """FBGEMM's float32 arithmetic on float16 weights, which is lossless for most 16-bit checkpoints."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight.shape, dtype, 2)
        self.bias = bias
        float_bias = None if bias is None else bias.float()
        self.packed_weight = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous(), float_bias)
        # The public wrapper of this operator inspects every argument in Python.
        self._operator = torch.ops.quantized.linear_dynamic_fp16.default._op

    def compute_output(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32:
            return self._operator(x, self.packed_weight)
        return self._operator(x.float(), self.packed_weight).to(x.dtype)

    def unpack_weight(self) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(self.packed_weight)[0]


class Int8Linear(PackedLinear):
    """oneDNN's int8 arithmetic, about twice as fast as float32 on many rows.

    Each input row is quantized with its own range, so the rows of a batch do not affect each other.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight.shape, dtype, 1)
        self.bias = bias
        levels = torch.empty(weight.shape, dtype=torch.int8)
        self._scales = torch.empty(self.out_features)
        level_sums = torch.empty(self.out_features)
        for rows in _iter_row_chunks(weight):
            chunk = self._rotate(weight[rows].float())
            self._scales[rows] = chunk.abs().amax(1).clamp_(min=_MIN_SCALE) / _MAX_WEIGHT_LEVEL
            chunk_levels = (chunk / self._scales[rows, None]).round_()
            levels[rows] = chunk_levels
            level_sums[rows] = chunk_levels.sum(1)
        float_bias = torch.zeros(self.out_features) if bias is None else bias.float()
        self._offsets = torch.stack([level_sums * self._scales, float_bias])  # [2, out_features]
        self._pack_levels(levels)

    @classmethod
    def supports_weight(cls, weight: Tensor) -> bool:
        """Return whether this class runs on `weight`, and `weight` is wide enough to gain from int8."""
        return weight.is_cpu and min(weight.shape) >= MIN_INT8_WIDTH and is_available(cls, torch.float32)

    def _rotate(self, rows: Tensor) -> Tensor:
        """Apply the orthogonal, self-inverse transform of inputs and weights. Here it is the identity."""
        return rows

    def _pack_levels(self, levels: Tensor) -> None:
        self.packed_weight = torch.ops.onednn.qlinear_prepack(levels, [1024, self.in_features])
        self._zero_points = torch.zeros(self.out_features, dtype=torch.long)
        self._operator = torch.ops.onednn.qlinear_pointwise.default

    def compute_output(self, x: Tensor) -> Tensor:
        rows = self._rotate(x.reshape(-1, self.in_features).float())
        minimum = rows.amin(1, keepdim=True)
        step = (rows.amax(1, keepdim=True) - minimum).div_(255).clamp_(min=_MIN_SCALE)
        levels = (rows - (minimum - step / 2)).div_(step).to(torch.uint8)  # rows = minimum + step * levels
        output = self._operator(
            levels,
            1.0,
            0,
            self.packed_weight,
            self._scales,
            self._zero_points,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        output.mul_(step).addmm_(torch.cat([minimum, torch.ones_like(minimum)], 1), self._offsets)
        return output.view(*x.shape[:-1], self.out_features).to(x.dtype)

    def unpack_weight(self) -> Tensor:
        return self._rotate(self.packed_weight.to_dense().T * self._scales[:, None])


class RotatedInt8Linear(Int8Linear):
    """int8 for language models, whose activations have outliers.

    Inputs and weights are both multiplied by a block-diagonal Hadamard matrix. That preserves their product and
    spreads each outlier over its block. Without it, SmolLM2-1.7B's KL divergence from float32 is 60 times as large.
    """

    @cached_property
    def _rotation(self) -> Tensor:
        return _create_hadamard_matrix(math.gcd(self.in_features, _MAX_ROTATION_SIZE))

    def _rotate(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, self._rotation.shape[0]) @ self._rotation).view(rows.shape)


class FbgemmInt8Linear(RotatedInt8Linear):
    """`RotatedInt8Linear` on FBGEMM, which on an AVX2 CPU is about five times as fast as oneDNN on a few rows."""

    def _pack_levels(self, levels: Tensor) -> None:
        self.packed_weight = torch.fbgemm_pack_quantized_matrix(levels)
        # The operator reads only the shape of its weight argument, and the zero points of its inputs are 0.
        self._weight_placeholder = torch.zeros(1, 1, dtype=torch.int8).expand(levels.shape)
        self._column_offsets = torch.zeros(self.out_features, dtype=torch.int32)
        self._zero_bias = torch.zeros(self.out_features)
        self._level_sums = self._offsets[0] / self._scales

    def _multiply_levels(self, unit_rows: Tensor) -> Tensor:
        return torch.fbgemm_linear_int8_weight_fp32_activation(
            unit_rows, self._weight_placeholder, self.packed_weight, self._column_offsets, 1.0, 0, self._zero_bias
        )

    def compute_output(self, x: Tensor) -> Tensor:
        rows = self._rotate(x.float())
        # FBGEMM quantizes the batch with one range. Every row is mapped onto [0, 1], so that range never varies.
        minimum = rows.amin(-1, keepdim=True)
        extent = rows.sub_(minimum).amax(-1, keepdim=True).clamp_(min=_MIN_SCALE)
        unit_rows = rows.div_(extent).nan_to_num_()  # A NaN still reaches its own row's output through `extent`.
        output = self._multiply_levels(unit_rows) if x.dim() > 1 else self._multiply_levels(unit_rows[None])[0]
        output.mul_(extent).addcmul_(minimum, self._level_sums).mul_(self._scales)
        if self.bias is not None:
            output.add_(self.bias)
        return output.to(x.dtype)

    def unpack_weight(self) -> Tensor:
        levels = self._multiply_levels(torch.eye(self.in_features)).T.round()
        return self._rotate(levels * self._scales[:, None])


def compute_upcast_linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """Return `F.linear(x, torch.cat(weights), bias)` without copying `weights`, which may be memory-mapped.

    Unless the CPU is fast in their dtype, the weights are converted to float32 in chunks that stay in its cache.
    """
    is_native = x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and has_fast_bf16(x.device))
    rows = x if is_native else x.float()
    outputs = []
    for weight in weights:
        if weight.dtype == rows.dtype:
            outputs.append(F.linear(rows, weight))
            continue
        chunks = weight.split(max(1, _CHUNK_ELEMENT_COUNT * torch.get_num_threads() // weight.shape[1]))
        buffer = torch.empty(chunks[0].shape, dtype=rows.dtype)
        outputs += [F.linear(rows, buffer[: len(chunk)].copy_(chunk)) for chunk in chunks]
    output = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
    if bias is not None:
        output.add_(bias)
    return output.to(x.dtype)


def select_linear_class(weight: Tensor, dtype: torch.dtype) -> type[NativeLinear | HalfLinear] | None:
    """Return the fastest class that computes with `weight` in `dtype` without loss, or None for `nn.Linear`."""
    if not weight.is_cpu:
        return None
    if dtype == torch.bfloat16 and has_fast_bf16(weight.device) and is_available(NativeLinear, dtype):
        return NativeLinear
    if is_available(HalfLinear, torch.float32) and _is_exact_in_float16(weight):
        return HalfLinear
    if dtype != torch.float16 and is_available(NativeLinear, dtype):
        return NativeLinear
    return None


def select_int8_class(has_outliers: bool) -> type[Int8Linear] | None:
    """Return the fastest int8 class that works here. `has_outliers` is true for a language model's activations."""
    candidates = (FbgemmInt8Linear, RotatedInt8Linear) if has_outliers else (Int8Linear,)
    return next((candidate for candidate in candidates if is_available(candidate, torch.float32)), None)


def is_available(layer_class: type, dtype: torch.dtype) -> bool:
    """Return whether `layer_class` matches `F.linear` in `dtype` with this torch build and CPU."""
    with _self_test_lock:
        return _run_self_test(layer_class, dtype)


@cache
def _run_self_test(layer_class: type, dtype: torch.dtype) -> bool:
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(48, 64, generator=generator).to(dtype)
    bias = torch.randn(48, generator=generator).to(dtype)
    x = torch.randn(3, 64, generator=generator).to(dtype)
    expected = F.linear(x.float(), weight.float(), bias.float())
    try:
        # FBGEMM's int8 operators emit a deprecation warning once per process, which is this call.
        with warnings.catch_warnings(action="ignore"):
            actual = layer_class(weight, bias, dtype)(x)
        if not (actual - expected).norm() < 0.05 * expected.norm():
            raise NotImplementedError("its output differs from that of F.linear")
    except Exception as error:  # A private operator may be missing, or have another signature.
        logger.info("Not using %s for %s: %s", layer_class.__name__, dtype, get_first_line(error))
        return False
    return True


def _iter_row_chunks(weight: Tensor) -> Iterator[slice]:
    chunk_size = max(1, _CHUNK_ELEMENT_COUNT // weight.shape[1])
    for start in range(0, len(weight), chunk_size):
        yield slice(start, start + chunk_size)


@cache
def _create_hadamard_matrix(size: int) -> Tensor:
    """Return the normalized Hadamard matrix, which is orthogonal and its own inverse. `size` is a power of two."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, _create_hadamard_matrix(size // 2))


def _is_exact_in_float16(weight: Tensor) -> bool:
    """Return whether rounding `weight` to float16 loses less than float32's own rounding error."""
    squared_error = 0.0
    squared_norm = 0.0
    for rows in _iter_row_chunks(weight):
        chunk = weight[rows].float()
        squared_error += float((chunk.half().float() - chunk).square_().sum())
        squared_norm += float(chunk.square().sum())
    return squared_error <= squared_norm * _FLOAT32_EPSILON**2
