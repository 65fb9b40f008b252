import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from regraft import RegraftError
from regraft.training.batching import group_into_steps, make_shuffled_batches, split_validation


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(1, 100))
def test_batches_hold_each_example_once_within_token_limit(lengths, max_tokens):
    batches = make_shuffled_batches(lengths, max_tokens, "seed")
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(lengths[index] for index in batch) <= max_tokens


@given(st.lists(st.lists(st.integers(), min_size=1, max_size=5), min_size=1), st.integers(1, 10))
def test_steps_keep_every_batch_and_reach_min_rows(batches, min_rows):
    steps = group_into_steps(batches, min_rows)
    assert [batch for step in steps for batch in step] == batches
    assert len(steps) == 1 or all(sum(map(len, step)) >= min_rows for step in steps)


def test_padding_is_below_two_percent():
    lengths = random.Random(0).choices(range(20, 300), k=5000)
    batches = make_shuffled_batches(lengths, 1024, "seed")
    padded_token_count = sum(len(batch) * max(lengths[index] for index in batch) for batch in batches)
    assert padded_token_count < 1.02 * sum(lengths)


@pytest.mark.parametrize(("validation", "expected_key_count"), [(None, 2), (0, 0), (0.25, 10), (3, 3)])
def test_rows_with_equal_keys_stay_in_one_split(validation, expected_key_count):
    keys = list(range(40)) * 3
    train_rows, validation_rows = split_validation(keys, keys, validation, seed=0)
    assert set(train_rows).isdisjoint(validation_rows)
    assert len(validation_rows) == 3 * expected_key_count
    assert len(train_rows) == 120 - 3 * expected_key_count


def test_validation_split_must_leave_training_rows():
    with pytest.raises(RegraftError, match="Lower `validation`"):
        split_validation("ab", "ab", 2, seed=0)
