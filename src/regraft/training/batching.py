"""Splits off validation rows, and groups examples into batches of similar length."""

import random
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from regraft.errors import RegraftError

type Batch = list[int]  # indexes of examples
type Step = list[Batch]  # the batches of one optimizer step

# Examples are sorted by length within buckets of this many batches. That leaves about 1% of padding, and the batches
# still differ between epochs.
_BATCHES_PER_BUCKET = 100
_DEFAULT_VALIDATION_FRACTION = 0.05
_DEFAULT_MAX_VALIDATION_ROWS = 200


def split_validation[T](
    rows: Iterable[T], keys: Sequence[Hashable], validation: float | None, seed: int
) -> tuple[list[T], list[T]]:
    """Return the training rows and the validation rows. Rows with equal keys stay in the same split.

    `validation` is a fraction of the distinct keys, a count if it is 1 or more, or None for the default.
    """
    distinct_keys = list(dict.fromkeys(keys))
    key_count = len(distinct_keys)
    if validation is None:
        default_count = max(1, round(_DEFAULT_VALIDATION_FRACTION * key_count))
        validation_count = min(default_count, _DEFAULT_MAX_VALIDATION_ROWS, key_count - 1)
    elif 0 < validation < 1:
        validation_count = max(1, round(validation * key_count))
    else:
        validation_count = int(validation)
    if validation_count >= key_count:
        raise RegraftError(
            f"Holding out {validation_count} of {key_count} distinct rows leaves none to train on. Lower `validation`."
        )
    validation_keys = set(random.Random(seed).sample(distinct_keys, validation_count))
    train_rows: list[T] = []
    validation_rows: list[T] = []
    for row, key in zip(rows, keys, strict=True):
        split = validation_rows if key in validation_keys else train_rows
        split.append(row)
    return train_rows, validation_rows


def make_sorted_batches(
    indexes: Sequence[int], lengths: Sequence[int], max_tokens: int, max_rows: int | None = None
) -> list[Batch]:
    """Batch `indexes` by decreasing length. A batch has at most `max_tokens` with padding, or a single example."""
    batches: list[Batch] = []
    for index in sorted(indexes, key=lengths.__getitem__, reverse=True):
        batch = batches[-1] if batches else []
        if batch and len(batch) != max_rows and (len(batch) + 1) * lengths[batch[0]] <= max_tokens:
            batch.append(index)
        else:
            batches.append([index])
    return batches


def make_shuffled_batches(
    lengths: Sequence[int], max_tokens: int, seed: str, max_rows: int | None = None
) -> list[Batch]:
    """Return one epoch's batches in random order. Each holds examples of similar length."""
    rng = random.Random(seed)
    indexes = rng.sample(range(len(lengths)), len(lengths))
    estimated_batch_count = max(sum(lengths) // max_tokens, len(lengths) // max_rows if max_rows else 0)
    bucket_count = max(1, estimated_batch_count // _BATCHES_PER_BUCKET)
    batches = []
    for bucket in range(bucket_count):
        batches += make_sorted_batches(indexes[bucket::bucket_count], lengths, max_tokens, max_rows)
    rng.shuffle(batches)
    return batches


def group_into_steps(batches: Iterable[Batch], min_rows_per_step: int) -> list[Step]:
    """Group consecutive batches until each step has `min_rows_per_step`. A remainder joins the last step."""
    steps: list[Step] = [[]]
    for batch in batches:
        if sum(map(len, steps[-1])) >= min_rows_per_step:
            steps.append([])
        steps[-1].append(batch)
    if len(steps) > 1 and sum(map(len, steps[-1])) < min_rows_per_step:
        remainder = steps.pop()
        steps[-1] += remainder
    return steps


def pad_sequences(sequences: Sequence[Sequence[int]], pad_value: int, device: torch.device) -> Tensor:
    """Return a [sequences, max_length] tensor, padded on the right."""
    max_length = max(map(len, sequences))
    padded = [[*sequence, *[pad_value] * (max_length - len(sequence))] for sequence in sequences]
    return torch.tensor(padded, device=device)
