"""Host-device copies that synchronize with the device at most once."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` without waiting for the device's queued work."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_to_host(matrices: Sequence[Tensor]) -> list[list[list[float]]]:
    """Return the rows of each float32 matrix, all read in one device-to-host copy."""
    if not matrices:
        return []
    device = matrices[0].device
    values = iter(torch.cat([matrix.flatten().to(device) for matrix in matrices]).tolist())
    return [[list(islice(values, matrix.shape[1])) for _ in range(len(matrix))] for matrix in matrices]
