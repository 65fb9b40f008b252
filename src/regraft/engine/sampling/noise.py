"""The sampling noise of one request."""

import secrets
from functools import cached_property

import torch
from torch import Tensor

from regraft.storage.hashing import hash_values


class GumbelNoise:
    """Gumbel noise that depends only on the seed, the prompt, the sample index and the output position.

    A draft token is sampled with the same noise as the token that verifies it, so neither drafting nor batching
    changes a seed's result.
    """

    def __init__(self, seed: int | None, prompt_token_ids: list[int], sample_index: int) -> None:
        self._identity = (secrets.randbits(64) if seed is None else seed, prompt_token_ids, sample_index)
        self._by_position: dict[int, Tensor] = {}

    @cached_property
    def _key(self) -> str:
        return hash_values(*self._identity)

    @cached_property
    def counter_seed(self) -> int:
        """The seed of the GPU kernel's counter-based generator."""
        return int(self._key[:15], 16)

    def get_noise(self, position: int, vocab_size: int, device: torch.device) -> Tensor:
        """Return the noise at an output position, `[vocab_size]`. It is kept until `discard` is called."""
        if position not in self._by_position:
            generator = torch.Generator(device).manual_seed(int(hash_values(self._key, position)[:15], 16))
            uniform = torch.rand(vocab_size, generator=generator, device=device).clamp_(min=1e-20)
            self._by_position[position] = uniform.log_().neg_().log_().neg_()
        return self._by_position[position]

    def discard(self, position: int) -> None:
        """Release the noise of a position whose token is final."""
        self._by_position.pop(position, None)

    def discard_all(self) -> None:
        self._by_position.clear()
