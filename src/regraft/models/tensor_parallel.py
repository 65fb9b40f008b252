"""Shards a model's layers across the ranks of a torchrun job, following transformers' plan for its architecture.

Every forward pass of such a model is a collective operation, so all ranks must run the same passes on the same inputs.
"""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig

from regraft.distributed.collectives import initialize_process_group
from regraft.distributed.env import get_local_rank, get_world_size
from regraft.errors import RegraftError


def check_tensor_parallel(config: PreTrainedConfig, devices: Sequence[torch.device]) -> None:
    """Raise `RegraftError` unless a model with `config` can be sharded, with this rank's shard on `devices`."""
    world_size = get_world_size()
    if world_size == 1:
        raise RegraftError("`tensor_parallel` needs several ranks. Launch with torchrun --nproc-per-node N.")
    text_config = config.get_text_config()
    if not text_config.base_model_tp_plan:
        raise RegraftError(
            f"transformers has no tensor-parallel plan for {text_config.model_type}. Omit `tensor_parallel`, and "
            "split the layers with a `device` such as base=cuda:0+cuda:1."
        )
    for key in ("num_attention_heads", "num_key_value_heads"):
        head_count = getattr(text_config, key, None)
        if head_count and head_count % world_size:
            raise RegraftError(
                f"`tensor_parallel` needs a rank count that divides {key}={head_count}, but it is {world_size}."
            )
    # transformers chooses this device itself.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    rank_device = torch.device(accelerator.type, get_local_rank()) if accelerator else torch.device("cpu")
    if list(devices) != [rank_device]:
        device_names = "+".join(str(device) for device in devices)
        raise RegraftError(
            f"With `tensor_parallel`, this rank must use {rank_device}, not {device_names}. Set `device` to auto."
        )


def prepare_tensor_parallel() -> dict[str, object]:
    """Join the process group, and return the options with which `from_pretrained` loads only this rank's shard."""
    initialize_process_group()
    return {"distributed_config": {"tp_size": get_world_size()}}
