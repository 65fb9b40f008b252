"""Confidence intervals and paired significance tests. Every interval is a 95% interval."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest

Interval = tuple[float, float]

_RESAMPLE_COUNT = 2_000
_TAIL_PROBABILITY = 0.025


@dataclass(frozen=True)
class PairedTest:
    """A comparison of two systems on the same rows.

    Attributes:
        wins: The number of rows on which the first system is better.
        losses: The number of rows on which the second system is better.
        p_value: The two-sided p-value of McNemar's exact test.
    """

    wins: int
    losses: int
    p_value: float

    @classmethod
    def from_counts(cls, wins: int, losses: int) -> PairedTest:
        """Test the counts of the rows on which exactly one system is correct."""
        p_value = float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
        return cls(wins, losses, p_value)


def compute_wilson_interval(correct_count: int, row_count: int) -> Interval:
    """Return the Wilson score interval of an accuracy."""
    low, high = binomtest(correct_count, row_count).proportion_ci(method="wilson")
    return float(low), float(high)


def bootstrap_scores(
    row_statistics: NDArray[np.float64], compute_score: Callable[[NDArray[np.float64]], float]
) -> NDArray[np.float64]:
    """Return a corpus score for each bootstrap resample of the rows.

    The resamples depend only on the row count, so the results for two systems on the same rows are paired.

    Args:
        row_statistics: Additive statistics, `[rows, statistics]`.
        compute_score: Computes the score from the sum of some rows' statistics.
    """
    row_count = len(row_statistics)
    generator = np.random.default_rng(0)
    scores = []
    for _ in range(_RESAMPLE_COUNT):
        draw_counts = np.bincount(generator.integers(row_count, size=row_count), minlength=row_count)
        scores.append(compute_score(draw_counts @ row_statistics))
    return np.array(scores)


def compute_percentile_interval(samples: NDArray[np.float64]) -> Interval:
    """Return the percentile interval of bootstrap `samples`."""
    low, high = np.quantile(samples, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
    return float(low), float(high)


def compute_bootstrap_p_value(differences: NDArray[np.float64], row_count: int) -> float:
    """Return the two-sided p-value of a zero difference, from its paired bootstrap samples.

    It is at least the smallest p-value of a permutation test of `row_count` pairs, since the bootstrap overstates
    the evidence in a few rows.
    """
    tail_count = min((differences <= 0).sum(), (differences >= 0).sum())
    p_value = 2 * (tail_count + 1) / (len(differences) + 1)
    return float(min(1.0, max(p_value, 0.5 ** (row_count - 1))))


def compute_ratio_interval(numerators: NDArray[np.float64], denominators: NDArray[np.float64]) -> Interval | None:
    """Return the interval of a ratio from paired bootstrap samples, or None if the denominator's interval has 0."""
    is_positive = denominators > 0
    if (~is_positive).mean() > _TAIL_PROBABILITY:
        return None
    return compute_percentile_interval(numerators[is_positive] / denominators[is_positive])
