"""Parses the `device` option, which assigns devices to the models of an ensemble."""

from collections.abc import Sequence

import torch

from regraft.devices.capabilities import resolve_device
from regraft.errors import RegraftError

Devices = tuple[torch.device, ...]  # More than one if the model's layers are split across GPUs.


def parse_device_map(device: str, roles: Sequence[str]) -> dict[str, Devices]:
    """Return the devices of each role.

    `device` is one device for all roles, or a list such as `base=cuda:0+cuda:1,expert=cuda:2`. An omitted role uses
    the last device of the preceding role, and the first role defaults to "auto".
    """
    device_map: dict[str, Devices] = {}
    for entry in device.split(","):
        role, _, device_names = entry.rpartition("=")
        role = role.strip().lower().replace("-", "_") or roles[0]
        if role not in roles or role in device_map:
            example = f"{roles[0]}=cuda:0+cuda:1,{roles[1]}=cuda:2"
            raise RegraftError(
                f"Can't parse `device` {device!r}. Name each of {', '.join(roles)} at most once, as in {example}."
            )
        device_map[role] = _parse_devices(device_names)

    default_devices: Devices = (resolve_device(),)
    for role in roles:
        default_devices = device_map.setdefault(role, default_devices)[-1:]
    return device_map


def _parse_devices(device_names: str) -> Devices:
    devices = tuple(dict.fromkeys(resolve_device(name.strip()) for name in device_names.split("+")))
    if len(devices) > 1 and any(device.type != "cuda" or device.index is None for device in devices):
        raise RegraftError(f"`device` can split a model only across numbered GPUs (cuda:0+cuda:1), not {device_names}.")
    return devices
