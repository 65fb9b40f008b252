"""Loads a model for inference, with a peak memory close to the size of its packed weights."""

import logging
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM

from regraft.devices.allocator import release_freed_memory, warm_up_allocator
from regraft.errors import RegraftError
from regraft.kernels.cpu_linear import Int8Linear, select_int8_class
from regraft.models.checkpoint import Checkpoint, Model
from regraft.models.prepack import compute_int8_fraction, find_merged_projections, prepack_linear_layers

logger = logging.getLogger(__name__)

_HALF_PRECISION_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_MIN_EXPECTED_INT8_FRACTION = 0.5


def load_inference_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    devices: Sequence[torch.device],
    auto_class: type = AutoModelForCausalLM,
    int8: bool = False,
    defer_packing: bool = False,
    tensor_parallel: bool = False,
) -> Model:
    """Return the model of `checkpoint` with prepacked linear layers. It can't be trained.

    If `int8` is true, the linear layers are quantized, or `RegraftError` says why none can be. If `defer_packing` is
    true, CPU weights are packed only once the model has run enough forward passes, which suits a short command.
    If `tensor_parallel` is true, each torchrun rank loads its shard of the layers, which are not packed.
    """
    if int8 and tensor_parallel:
        raise RegraftError("`quantize` can't be combined with `tensor_parallel`.")
    logger.info("Loading %s.", checkpoint.name)
    is_causal = auto_class is AutoModelForCausalLM
    int8_class = _require_int8_class(checkpoint, is_causal) if int8 else None
    warm_up_allocator()
    if checkpoint.is_quantized or tensor_parallel:  # transformers has changed even the layers of type nn.Linear.
        return checkpoint.load(dtype, devices, auto_class, tensor_parallel=tensor_parallel).requires_grad_(False)

    # 16-bit weights stay memory-mapped and are upcast one layer at a time, while they are packed.
    load_dtype = dtype
    if dtype == torch.float32 and devices[0].type == "cpu":
        load_dtype = _find_half_precision_dtype(checkpoint) or dtype
    model = checkpoint.load(load_dtype, devices, auto_class)
    if load_dtype != dtype and any(buffer.dtype == load_dtype for buffer in model.buffers()):
        model = checkpoint.load(dtype, devices, auto_class)  # A computed constant was rounded to 16 bits.

    model.requires_grad_(False)
    merged_names = find_merged_projections(model) if is_causal else []
    prepack_linear_layers(model, dtype, int8_class, merged_names, defer_packing)
    if load_dtype != dtype:
        model.float()
        model.config.dtype = dtype
    if int8:
        _check_int8_fraction(checkpoint, model)
    release_freed_memory()
    return model


def _find_half_precision_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """Return the 16-bit dtype in which all the weights are stored, if there is one."""
    if checkpoint.adapter_parent:  # An adapter is merged at full precision.
        return None
    stored_dtypes = {header.dtype for header in checkpoint.read_weight_headers().values()}
    return _HALF_PRECISION_DTYPES.get(stored_dtypes.pop()) if len(stored_dtypes) == 1 else None


def _require_int8_class(checkpoint: Checkpoint, is_causal: bool) -> type[Int8Linear]:
    if checkpoint.is_quantized:
        raise RegraftError(f"{checkpoint.name} is already quantized. Omit `quantize`.")
    int8_class = select_int8_class(has_outliers=is_causal)
    if int8_class is None:
        raise RegraftError(f"torch {torch.__version__} has no working int8 operator for this CPU. Omit `quantize`.")
    return int8_class


def _check_int8_fraction(checkpoint: Checkpoint, model: Model) -> None:
    fraction = compute_int8_fraction(model)
    if fraction == 0:
        raise RegraftError(f"{checkpoint.name} has no linear layer that int8 can replace. Omit `quantize`.")
    if fraction < _MIN_EXPECTED_INT8_FRACTION:
        logger.warning(
            "int8 applies to only %.1f%% of the weights of %s. The others are not in wide, plain linear layers.",
            100 * fraction,
            checkpoint.name,
        )
