"""Allocation of KV cache blocks, with reference counts and a prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from regraft.attention.kv_cache import BLOCK_SIZE


@dataclass
class BlockTable:
    """One sequence's blocks, and a hash for each leading block that is full and will not be rewritten."""

    block_ids: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)

    def hash_next_block(self, token_ids: list[int]) -> bytes:
        """Return a hash of all tokens up to the end of the first block that has no hash yet."""
        start = len(self.block_hashes) * BLOCK_SIZE
        parent_hash = self.block_hashes[-1] if self.block_hashes else b""
        return hashlib.blake2b(parent_hash + array("q", token_ids[start : start + BLOCK_SIZE]).tobytes()).digest()


class BlockPool:
    """Hands out block ids. A freed block keeps its content until it is reused, for sequences with the same prefix.

    A cached block is evicted, least recently used first, only when no empty block is left or when more than
    `max_idle_blocks` are unreferenced. On a CPU that limit bounds resident memory, since untouched blocks take none.
    """

    def __init__(self, num_blocks: int, max_idle_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.max_idle_blocks = max_idle_blocks
        self.ref_counts: list[int] = []  # of the blocks that have ever been used
        self._free_blocks: OrderedDict[int, None] = OrderedDict()  # in eviction order, empty blocks first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    def match_prefix(self, token_ids: list[int]) -> BlockTable:
        """Return a table that references the longest cached prefix of `token_ids`."""
        table = BlockTable()
        for _ in range(len(token_ids) // BLOCK_SIZE):
            block_hash = table.hash_next_block(token_ids)
            if block_hash not in self._block_by_hash:
                break
            self._append_block(table, self._block_by_hash[block_hash])
            table.block_hashes.append(block_hash)
        return table

    def allocate(self, table: BlockTable, token_count: int) -> None:
        """Extend `table` until it has slots for `token_count` tokens."""
        while len(table.block_ids) * BLOCK_SIZE < token_count:
            self._append_block(table, self._take_free_block())

    def cache_full_blocks(self, table: BlockTable, token_ids: list[int], token_count: int) -> None:
        """Add the full blocks among the first `token_count` tokens to the prefix cache. They must not be rewritten."""
        for block_id in table.block_ids[len(table.block_hashes) : token_count // BLOCK_SIZE]:
            block_hash = table.hash_next_block(token_ids)
            table.block_hashes.append(block_hash)
            if block_hash not in self._block_by_hash:
                self._block_by_hash[block_hash] = block_id
                self._hash_by_block[block_id] = block_hash

    def count_shared_blocks(self, table: BlockTable) -> int:
        """Return how many of the table's leading blocks another sequence also references."""
        for index, block_id in enumerate(table.block_ids):
            if self.ref_counts[block_id] == 1:
                return index
        return len(table.block_ids)

    def free(self, table: BlockTable) -> None:
        """Drop the table's references, last block first, so that a prefix is evicted after its continuation."""
        for block_id in reversed(table.block_ids):
            self.ref_counts[block_id] -= 1
            if not self.ref_counts[block_id]:
                self._free_blocks[block_id] = None
                self._free_blocks.move_to_end(block_id, last=block_id in self._hash_by_block)

    def _take_free_block(self) -> int:
        block_id = next(iter(self._free_blocks), None)
        if block_id is not None and block_id not in self._hash_by_block:
            return block_id
        if len(self.ref_counts) < self.num_blocks and len(self._free_blocks) <= self.max_idle_blocks:
            self.ref_counts.append(0)
            return len(self.ref_counts) - 1
        if block_id is None:
            raise RuntimeError(f"All {self.num_blocks} KV cache blocks are referenced.")
        del self._block_by_hash[self._hash_by_block.pop(block_id)]
        return block_id

    def _append_block(self, table: BlockTable, block_id: int) -> None:
        self._free_blocks.pop(block_id, None)
        self.ref_counts[block_id] += 1
        table.block_ids.append(block_id)
