"""Seeds torch's global random number generators for the duration of a block."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seed_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device`, and restore their previous states on exit.

    Unlike `torch.manual_seed`, this leaves the generators of other devices untouched.
    """
    if device is None or device.type == "cpu":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
        return
    with torch.random.fork_rng(devices=[device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        seeded_state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(seeded_state, device)
        yield
