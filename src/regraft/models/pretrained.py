"""Calls transformers' `from_pretrained` and `from_config` so that no code or kernel is downloaded.

By default transformers downloads kernels from the hub and runs them: to replace layers, for any implementation that a
config.json names, in the constructors of RWKV, YOSO and MRA, and for several quantization formats.
"""

import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoHfQuantizer, AutoQuantizationConfig

from regraft.devices.capabilities import get_free_memory
from regraft.errors import RegraftError
from regraft.models.hf_internals import replace_hub_kernel_loader
from regraft.models.tensor_parallel import prepare_tensor_parallel

logger = logging.getLogger(__name__)

ALLOW_HUB_KERNELS_VARIABLE = "REGRAFT_ALLOW_HUB_KERNELS"

# These formats run on hub kernels, some of which are downloaded only during the first forward pass.
_DEQUANTIZABLE_HUB_KERNEL_METHODS = ("fp8", "mxfp8", "mxfp4", "metal")
_HUB_KERNEL_ONLY_METHODS = ("eetq", "nvfp4")

# None selects transformers' built-in default in place of the implementation that config.json names.
_BUILT_IN_CODE_OPTIONS = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}

_construction_lock = threading.RLock()


def allows_hub_kernels() -> bool:
    """Return whether the user has opted in to the hub kernels that an architecture or a quantization format uses."""
    return os.environ.get(ALLOW_HUB_KERNELS_VARIABLE, "").lower() in ("1", "true", "yes")


def remains_quantized(config: PreTrainedConfig) -> bool:
    """Return whether a model with `config` has quantized weights after `load_pretrained_model`."""
    quantization = _get_quantization_settings(config)
    return bool(quantization) and not _should_dequantize(quantization)


def is_head_key(model: PreTrainedModel, key: str) -> bool:
    """Return whether the weight named `key` belongs to the task head of `model`, and not to its backbone."""
    return not key.startswith(f"{model.base_model_prefix}.") or "pooler" in key


def create_meta_model(auto_class: Any, config: PreTrainedConfig) -> PreTrainedModel:
    """Return the model for `config` on the meta device, where it takes no memory."""
    with _guard_construction(), torch.device("meta"):
        return auto_class.from_config(type(config).from_dict(config.to_dict()), **_BUILT_IN_CODE_OPTIONS)


def load_pretrained_model(
    auto_class: Any,
    directory: Path,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    devices: Sequence[torch.device],
    config_overrides: Mapping[str, Any],
    tensor_parallel: bool = False,
) -> tuple[PreTrainedModel, set[str]]:
    """Return the model in `directory`, and the names of its weights that are missing there or have another shape."""
    device_options = prepare_tensor_parallel() if tensor_parallel else _get_device_options(devices)
    with _guard_construction():
        model, loading_info = auto_class.from_pretrained(
            directory,
            dtype=dtype,
            use_safetensors=True,
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **_BUILT_IN_CODE_OPTIONS,
            **device_options,
            **_get_quantization_options(config),
            **config_overrides,
        )
    mismatched_keys = {key for key, *_ in loading_info["mismatched_keys"]}
    return model, set(loading_info["missing_keys"]) | mismatched_keys


def _get_device_options(devices: Sequence[torch.device]) -> dict[str, object]:
    if len(devices) > 1:
        return {"device_map": "balanced", "max_memory": {device.index: get_free_memory(device) for device in devices}}
    return {} if devices[0].type == "cpu" else {"device_map": devices[0]}


def _get_quantization_settings(config: PreTrainedConfig) -> dict[str, Any]:
    for candidate in (config, config.get_text_config()):
        settings = getattr(candidate, "quantization_config", None)
        if settings:
            return dict(settings)
    return {}


def _should_dequantize(quantization: Mapping[str, Any]) -> bool:
    return quantization.get("quant_method") in _DEQUANTIZABLE_HUB_KERNEL_METHODS and not allows_hub_kernels()


def _get_quantization_options(config: PreTrainedConfig) -> dict[str, object]:
    quantization = _get_quantization_settings(config)
    if not quantization:
        return {}
    method = quantization.get("quant_method")
    if not AutoHfQuantizer.supports_quant_method(quantization):  # transformers would load the raw integers.
        raise RegraftError(f"The model is quantized with {method!r}, a format that transformers can't load.")
    opt_in = f"Set {ALLOW_HUB_KERNELS_VARIABLE}=1 to download and run it."
    if method in _HUB_KERNEL_ONLY_METHODS and not allows_hub_kernels():
        raise RegraftError(f"The model is quantized with {method}, which needs a kernel from the hub. {opt_in}")
    if not _should_dequantize(quantization):
        return {}
    logger.info("Dequantizing the %s weights, because that format needs a kernel from the hub. %s", method, opt_in)
    return {"quantization_config": AutoQuantizationConfig.from_dict(quantization | {"dequantize": True})}


def _refuse_hub_kernel(repository_id: str, **_: object) -> NoReturn:
    logger.info("Not downloading the kernel %s, because %s is not set.", repository_id, ALLOW_HUB_KERNELS_VARIABLE)
    # On this exception type transformers falls back to its PyTorch implementation, where it has one.
    raise FileNotFoundError(f"It needs the hub kernel {repository_id}. Set {ALLOW_HUB_KERNELS_VARIABLE}=1 to run it.")


@contextmanager
def _guard_construction() -> Iterator[None]:
    """Block kernel downloads, and silence transformers' report of missing weights, which the caller checks."""
    transformers_logger = logging.getLogger("transformers")
    kernel_guard = nullcontext() if allows_hub_kernels() else replace_hub_kernel_loader(_refuse_hub_kernel)
    with _construction_lock, kernel_guard:
        previous_level = transformers_logger.level
        transformers_logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            transformers_logger.setLevel(previous_level)
