"""Replaces a model's linear layers with prepacked ones, either at load time or once a job is long enough."""

import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.devices.allocator import discard_tensor_pages, release_freed_memory
from regraft.distributed.env import get_world_size
from regraft.kernels.cpu_linear import (
    MIN_INT8_WIDTH,
    Int8Linear,
    PackedLinear,
    compute_upcast_linear,
    select_linear_class,
)
from regraft.models.checkpoint import Model
from regraft.models.hf_internals import has_device_hooks, is_tensor_parallel

logger = logging.getLogger(__name__)

FUSED_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_SHARED_INPUT_PROJECTIONS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("mlp.gate_proj", "mlp.up_proj"),
)

_MAX_PACKING_THREADS = 4  # FBGEMM packs a layer on one core, and each thread holds a float32 copy of its layer.
_BREAK_EVEN_CALL_COUNT = 32  # Packing takes about as long as it then saves in this many forward passes.


class MergedLinearSlice(nn.Module):
    """A range of the outputs of `merged_layer`. It replaces a merged projection, so the stock forward pass runs."""

    def __init__(self, merged_layer: nn.Module, start: int, length: int) -> None:
        super().__init__()
        self.merged_layer = merged_layer
        self.start = start
        self.length = length

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` from [..., in_features] to [..., length]."""
        if isinstance(self.merged_layer, DeferredLinear) and not self.merged_layer.is_packed:
            return self.merged_layer.compute_unpacked_slice(x, self.start)
        return self.merged_layer(x).narrow(-1, self.start, self.length)


@dataclass
class _LayerGroup:
    """One linear layer, or several with the same input that are merged into one."""

    names: list[str]
    weights: list[Tensor]  # Each is [out_features, in_features].
    bias: Tensor | None
    discardable_weights: list[Tensor]  # A tied output head is excluded, because it is also the input embedding.

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(weight) for weight in self.weights), self.weights[0].shape[1]

    @property
    def element_count(self) -> int:
        return sum(weight.numel() for weight in self.weights)

    def create_layer(self, dtype: torch.dtype, int8_class: type[Int8Linear] | None = None) -> nn.Module:
        """Return the packed layer, or an `nn.Linear` if no packed class applies. The source weights are released."""
        weight = torch.cat(self.weights) if len(self.weights) > 1 else self.weights[0]
        layer_class = int8_class or select_linear_class(weight, dtype)
        layer = layer_class(weight, self.bias, dtype) if layer_class else _create_dense_layer(weight, self.bias, dtype)
        if layer_class or len(self.weights) > 1:
            for source_weight in self.discardable_weights:
                discard_tensor_pages(source_weight)
        self.weights = []
        self.discardable_weights = []
        return layer


class DeferredLinear(PackedLinear):
    """Computes on the checkpoint's memory-mapped weights until packing would have paid for itself.

    The switch depends on the number of calls and not on a clock, so the same calls always give the same results.
    """

    def __init__(self, group: _LayerGroup, dtype: torch.dtype, packer: _DeferredPacker) -> None:
        super().__init__(group.shape, dtype, group.weights[0].element_size())
        self.bias = group.bias
        self.is_packed = False
        self._group = group
        self._packer = packer
        self._call_count = 0

    def compute_output(self, x: Tensor) -> Tensor:
        if not self.is_packed:
            self._call_count += 1
            if self._call_count <= self._packer.max_call_count:
                return compute_upcast_linear(x, self._group.weights, self.bias)
            self._packer.pack_all()
        return self._packed_forward(x)

    def compute_unpacked_slice(self, x: Tensor, start: int) -> Tensor:
        """Return the outputs of the one merged projection that begins at output `start`. Valid only before packing."""
        starts = list(accumulate((len(weight) for weight in self._group.weights), initial=0))
        weight = self._group.weights[starts.index(start)]
        bias = None if self.bias is None else self.bias.narrow(0, start, len(weight))
        return compute_upcast_linear(x, [weight], bias)

    def unpack_weight(self) -> Tensor:
        return self._packed_forward.__self__.weight if self.is_packed else torch.cat(self._group.weights)

    def pack(self) -> None:
        """Pack the weights now, unless that is done."""
        if not self.is_packed:
            # Keeping the bound method, and not the layer, hides it from `modules()`, where it would count twice.
            self._packed_forward: Any = self._group.create_layer(self.dtype).forward
            self.is_packed = True


class _DeferredPacker:
    """Packs all the deferred layers of one model together, so that several threads share the work."""

    def __init__(self) -> None:
        # With more compute threads than packing threads, packing costs proportionally more forward passes.
        self.max_call_count = _BREAK_EVEN_CALL_COUNT * torch.get_num_threads() // _count_packing_threads()
        self.layers: list[DeferredLinear] = []

    def pack_all(self) -> None:
        logger.info("Packing weights to speed up the rest of this job.")
        with ThreadPoolExecutor(_count_packing_threads()) as executor:
            list(executor.map(DeferredLinear.pack, self.layers))
        release_freed_memory()


def get_linear_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the [out_features, in_features] weight of each plain linear layer, by module name."""
    weights = {}
    for name, layer in model.named_modules():
        if type(layer) is Conv1D:
            weights[name] = layer.weight.T
        elif type(layer) is nn.Linear or type(layer).__name__ == "FalconLinear":  # Other subclasses add behavior.
            weights[name] = layer.weight
    return weights


def prepack_linear_layers(
    model: nn.Module,
    dtype: torch.dtype,
    int8_class: type[Int8Linear] | None = None,
    merged_names: Sequence[list[str]] = (),
    defer: bool = False,
) -> None:
    """Replace the linear layers of `model` one at a time, so that memory never holds two copies of the weights.

    `int8_class` quantizes the layers that are wide enough to gain from it. The layers of each list in `merged_names`
    become slices of one layer. If `defer` is true, CPU layers that are not quantized become `DeferredLinear`.
    """
    groups = _list_layer_groups(model, dtype, merged_names)
    # A model with only narrow layers is still quantized, because the caller reports it as int8.
    min_int8_width = min(MIN_INT8_WIDTH, max((min(group.shape) for group in groups), default=0))
    packer = _DeferredPacker()

    def replace_group(group: _LayerGroup) -> None:
        lengths = [len(weight) for weight in group.weights]
        is_cpu = group.weights[0].is_cpu
        if int8_class and is_cpu and min(group.shape) >= min_int8_width:
            layer = group.create_layer(dtype, int8_class)
        elif defer and is_cpu:
            layer = DeferredLinear(group, dtype, packer)
            packer.layers.append(layer)
        else:
            layer = group.create_layer(dtype)
        if len(lengths) > 1:
            for index, name in enumerate(group.names):
                model.set_submodule(name, MergedLinearSlice(layer, sum(lengths[:index]), lengths[index]))
        elif isinstance(layer, PackedLinear):
            model.set_submodule(group.names[0], layer)

    # The largest group needs the most scratch memory, so it goes first, while the others are not yet resident.
    groups.sort(key=lambda group: group.element_count, reverse=True)
    with ThreadPoolExecutor(_count_packing_threads()) as executor:
        list(executor.map(replace_group, groups))


def _count_packing_threads() -> int:
    return min(_MAX_PACKING_THREADS, torch.get_num_threads())


def _list_layer_groups(model: nn.Module, dtype: torch.dtype, merged_names: Sequence[list[str]]) -> list[_LayerGroup]:
    weights = get_linear_weights(model)
    owner_counts = Counter(parameter.data_ptr() for _, parameter in model.named_parameters(remove_duplicate=False))
    grouped_names = {name for names in merged_names for name in names}
    groups = []
    for names in [*merged_names, *([name] for name in weights if name not in grouped_names)]:
        layers: list[Any] = [model.get_submodule(name) for name in names]
        bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers]).to(dtype)
        discardable_weights = [layer.weight.detach() for layer in layers if owner_counts[layer.weight.data_ptr()] == 1]
        groups.append(_LayerGroup(names, [weights[name].detach() for name in names], bias, discardable_weights))
    return groups


def _create_dense_layer(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def is_quantized(model: nn.Module) -> bool:
    """Return whether `model` has int8 layers, or was loaded from a checkpoint that remains quantized."""
    has_int8_layers = any(isinstance(layer, Int8Linear) for layer in model.modules())
    return has_int8_layers or bool(getattr(model, "is_quantized", False))


def compute_int8_fraction(model: nn.Module) -> float:
    """Return the fraction of the weights outside the embeddings that are in int8 layers."""
    int8_count = 0
    total_count = 0
    for layer in model.modules():
        if isinstance(layer, PackedLinear):
            element_count = layer.out_features * layer.in_features
            total_count += element_count
            int8_count += element_count if isinstance(layer, Int8Linear) else 0
        elif not isinstance(layer, nn.Embedding):
            total_count += sum(parameter.numel() for parameter in layer.parameters(recurse=False))
    return int8_count / max(total_count, 1)


def count_weight_bytes(model: nn.Module) -> int:
    """Return the bytes of weights that one forward pass reads. Embeddings are excluded, as it reads few rows."""
    byte_count = 0
    for layer in model.modules():
        if isinstance(layer, PackedLinear):
            byte_count += layer.nbytes
        elif not isinstance(layer, nn.Embedding):
            byte_count += sum(weight.numel() * weight.element_size() for weight in layer.parameters(recurse=False))
            if hasattr(layer, "in_features"):  # The linear layers of GPTQ and AWQ keep their weights in buffers.
                byte_count += sum(buffer.nbytes for buffer in layer.buffers(recurse=False))
    # A sharded tensor reports its full size. The result must be equal on all ranks, because it steers drafting.
    return byte_count // get_world_size() if is_tensor_parallel(model) else byte_count


def supports_fused_forward(model: Model) -> bool:
    """Return whether `model` has Llama's layer structure, with plain linear layers on one device."""
    has_custom_layers = getattr(model, "is_quantized", False) or is_tensor_parallel(model) or has_device_hooks(model)
    return model.config.model_type in FUSED_MODEL_TYPES and not has_custom_layers


def find_merged_projections(model: Model) -> list[list[str]]:
    """Return the names of the linear layers that the fused forward pass needs merged, or [] if it does not apply."""
    if not supports_fused_forward(model):
        return []
    groups = [
        [f"model.layers.{index}.{name}" for name in names]
        for index in range(model.config.num_hidden_layers)
        for names in _SHARED_INPUT_PROJECTIONS
    ]
    weights = get_linear_weights(model)
    return groups if all(name in weights for names in groups for name in names) else []
