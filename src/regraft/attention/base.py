"""The interface of attention over a batch of sequences that are concatenated without padding."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from regraft.attention.kv_cache import BLOCK_SIZE, KVCache


@dataclass
class SequenceSpan:
    """The positions `[start, end)` of one sequence that a forward pass computes."""

    block_ids: list[int]
    start: int
    end: int
    shared_prefix_length: int = 0  # leading tokens that may be read once for all spans that share their blocks

    @property
    def query_length(self) -> int:
        return self.end - self.start

    @property
    def prefix_block_id(self) -> int:
        """The last block of the shared prefix, which identifies the prefix, or -1 if there is none."""
        if not self.shared_prefix_length:
            return -1
        return self.block_ids[self.shared_prefix_length // BLOCK_SIZE - 1]

    def get_slots(self, positions: np.ndarray) -> np.ndarray:
        """Return the cache slot of each position."""
        return np.asarray(self.block_ids)[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


class AttentionBackend[AttentionMetadata](ABC):
    """Owns one model's KV cache, builds the metadata of each forward pass, and computes causal attention."""

    name: ClassVar[str]

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.kv_cache = KVCache(1)

    def reset(self, num_blocks: int) -> None:
        """Replace the KV cache by an empty one of `num_blocks` blocks."""
        self.kv_cache = KVCache(num_blocks)

    @abstractmethod
    def build_metadata(self, spans: list[SequenceSpan], positions: Tensor) -> AttentionMetadata:
        """Return what all layers of a pass share. `spans` are sorted by prefix, query length and end."""

    @abstractmethod
    def attend(
        self,
        metadata: AttentionMetadata,
        layer_index: int,
        query: Tensor,  # [tokens, heads, dim]
        key: Tensor,  # [tokens, kv heads, dim]
        value: Tensor,  # [tokens, kv heads, value dim]
        window: int | None,
        scale: float | None,
        softcap: float | None = None,
    ) -> Tensor:
        """Cache `key` and `value`, and return the attention output, `[tokens, heads * value dim]`."""
