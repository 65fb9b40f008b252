"""The paged KV cache and its memory layout."""

import torch
from torch import Tensor

BLOCK_SIZE = 16  # tokens


def count_blocks(token_count: int) -> int:
    """Return the number of cache blocks that `token_count` tokens occupy."""
    return -(-token_count // BLOCK_SIZE)


def get_cache_rows(slots: Tensor, num_kv_heads: int) -> Tensor:
    """Map slots, `[...]`, to the cache rows of each of their heads, `[..., num_kv_heads]`."""
    first_rows = slots + slots // BLOCK_SIZE * (BLOCK_SIZE * (num_kv_heads - 1))
    head_offsets = torch.arange(0, BLOCK_SIZE * num_kv_heads, BLOCK_SIZE, device=slots.device)
    return first_rows[..., None] + head_offsets


class KVCache:
    """One tensor for each layer, laid out as `[blocks, kv heads, BLOCK_SIZE]` rows of a key followed by its value.

    A slot is `block * BLOCK_SIZE + offset`. A layer's tensor is allocated uninitialized at its first use, so on a CPU
    the pages of unused blocks take no memory.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.layers: dict[int, Tensor] = {}

    @property
    def bytes_per_token(self) -> int:
        """The size of one slot, summed over the layers allocated so far."""
        return sum(layer.nbytes for layer in self.layers.values()) // (self.num_blocks * BLOCK_SIZE)

    def get_layer(self, layer_index: int, key: Tensor, value: Tensor) -> Tensor:
        """Return the tensor of a layer whose keys and values are shaped like these, `[tokens, kv heads, dim]`."""
        if layer_index not in self.layers:
            row_count = self.num_blocks * BLOCK_SIZE * key.shape[1]
            self.layers[layer_index] = key.new_empty(row_count, key.shape[2] + value.shape[2])
        return self.layers[layer_index]

    def write(self, layer_index: int, rows: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store keys and values at `rows`, `[tokens * kv heads]`, and return the layer's tensor."""
        layer = self.get_layer(layer_index, key, value)
        return layer.index_copy_(0, rows, torch.cat((key, value), 2).flatten(0, 1))
