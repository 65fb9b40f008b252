"""Every use of a private attribute of transformers or accelerate, so that an upgrade has one file to review."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations import hub_kernels


def get_attention_implementation(model: PreTrainedModel) -> str:
    """Return the name of the attention function that `model` calls, such as "sdpa" or "eager"."""
    return str(model.config._attn_implementation)


def can_set_attention_implementation(model: PreTrainedModel) -> bool:
    """Return whether `model` calls attention through `AttentionInterface`, so that it can be replaced."""
    return bool(model._can_set_attn_implementation())


def is_stateful(model: PreTrainedModel) -> bool:
    """Return whether `model` keeps a recurrent state, which cannot be truncated to an earlier position."""
    return bool(getattr(model, "_is_stateful", False))


def has_device_hooks(model: nn.Module) -> bool:
    """Return whether accelerate's hooks move the inputs of the layers of `model` between devices."""
    return any(hasattr(module, "_hf_hook") for module in model.modules())


def is_tensor_parallel(model: nn.Module) -> bool:
    """Return whether transformers has sharded `model` across ranks."""
    return getattr(model, "_device_mesh", None) is not None


def supports_config(auto_class: type, config: PreTrainedConfig) -> bool:
    """Return whether `auto_class`, such as `AutoModelForMaskedLM`, has a model class for `config`."""
    return type(config) in auto_class._model_mapping  # type: ignore[attr-defined]


def get_model_class(auto_class: type, config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Return the model class that `auto_class` instantiates for `config`."""
    return auto_class._model_mapping[type(config)]  # type: ignore[attr-defined]


@contextmanager
def replace_hub_kernel_loader(replacement: Callable[..., NoReturn]) -> Iterator[None]:
    """Inside the block, call `replacement` wherever transformers would download a kernel. Not thread-safe."""
    original_loader = getattr(hub_kernels, "get_kernel_hub", None)
    if original_loader is None:  # The `kernels` package is not installed, so nothing can be downloaded.
        yield
        return
    hub_kernels.get_kernel_hub = replacement
    try:
        yield
    finally:
        hub_kernels.get_kernel_hub = original_loader
