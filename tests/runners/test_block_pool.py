from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from regraft.attention.kv_cache import BLOCK_SIZE
from regraft.runners.block_pool import BlockPool


def add_sequence(pool, token_ids):
    table = pool.match_prefix(token_ids)
    pool.allocate(table, len(token_ids))
    pool.cache_full_blocks(table, token_ids, len(token_ids))
    return table


def make_tokens(*block_values):
    return [value for value in block_values for _ in range(BLOCK_SIZE)]


def test_equal_prefixes_share_blocks():
    pool = BlockPool(num_blocks=8, max_idle_blocks=8)
    first = add_sequence(pool, make_tokens(1, 2, 3))
    second = add_sequence(pool, make_tokens(1, 2, 4))
    assert second.block_ids[:2] == first.block_ids[:2]
    assert second.block_ids[2] != first.block_ids[2]
    assert pool.count_shared_blocks(second) == 2


def test_equal_block_after_different_prefix_is_not_shared():
    pool = BlockPool(num_blocks=8, max_idle_blocks=8)
    add_sequence(pool, make_tokens(1, 2))
    assert pool.match_prefix(make_tokens(2, 2)).block_ids == []


def test_cached_block_is_evicted_only_when_no_empty_block_is_left():
    pool = BlockPool(num_blocks=4, max_idle_blocks=4)
    pool.free(add_sequence(pool, make_tokens(1, 2)))
    table = add_sequence(pool, make_tokens(3, 4))
    cached = pool.match_prefix(make_tokens(1, 2))
    assert len(cached.block_ids) == 2
    pool.free(cached)
    pool.allocate(table, 3 * BLOCK_SIZE)
    assert len(pool.match_prefix(make_tokens(1, 2)).block_ids) == 1


def test_idle_limit_bounds_touched_blocks():
    pool = BlockPool(num_blocks=1000, max_idle_blocks=4)
    for value in range(50):
        pool.free(add_sequence(pool, make_tokens(value, value)))
    assert len(pool.ref_counts) <= 4 + 2


def test_exhausted_pool_raises():
    with pytest.raises(RuntimeError, match="All 2"):
        add_sequence(BlockPool(num_blocks=2, max_idle_blocks=2), make_tokens(1, 2, 3))


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=3), st.integers(0, 2)), max_size=30))
def test_referenced_blocks_hold_their_sequences_prefixes(operations):
    pool = BlockPool(num_blocks=9, max_idle_blocks=9)
    live = {}
    prefix_by_block = {}
    for block_values, slot in operations:
        if slot in live:
            pool.free(live.pop(slot)[0])
        token_ids = make_tokens(*block_values)
        table = pool.match_prefix(token_ids)
        matched_count = len(table.block_ids)
        pool.allocate(table, len(token_ids))
        pool.cache_full_blocks(table, token_ids, len(token_ids))
        for index in range(matched_count, len(block_values)):
            prefix_by_block[table.block_ids[index]] = block_values[: index + 1]
        live[slot] = (table, block_values)
        for table, values in live.values():
            assert [prefix_by_block[block] for block in table.block_ids] == [
                values[: end + 1] for end in range(len(values))
            ]
        references = Counter(block for table, _ in live.values() for block in table.block_ids)
        assert pool.ref_counts == [references[block] for block in range(len(pool.ref_counts))]
