import numpy as np
import pytest

from regraft.intervals import (
    PairedTest,
    bootstrap_scores,
    compute_bootstrap_p_value,
    compute_percentile_interval,
    compute_ratio_interval,
    compute_wilson_interval,
)


def bootstrap_means(values):
    return bootstrap_scores(np.array([[value, 1.0] for value in values]), lambda totals: totals[0] / totals[1])


def test_wilson_interval_and_mcnemar_test():
    assert compute_wilson_interval(6, 50) == pytest.approx((0.0562, 0.2380), abs=1e-4)
    assert PairedTest.from_counts(9, 1).p_value == pytest.approx(22 / 1024)


def test_bootstrap_matches_the_normal_interval_and_is_paired():
    values = np.random.default_rng(1).normal(size=400)
    half_width = 1.96 * values.std() / 20
    expected = (values.mean() - half_width, values.mean() + half_width)
    assert compute_percentile_interval(bootstrap_means(values)) == pytest.approx(expected, abs=0.01)
    differences = bootstrap_means(values + 0.01) - bootstrap_means(values)
    assert compute_percentile_interval(differences) == pytest.approx((0.01, 0.01))
    assert compute_bootstrap_p_value(differences, 400) < 0.002


def test_two_rows_are_never_significant():
    assert compute_bootstrap_p_value(bootstrap_means([1, 2]), 2) == 0.5


def test_ratio_has_no_interval_if_the_denominator_may_be_zero():
    start, actual, goal = (bootstrap_means([index < count for index in range(200)]) for count in (20, 60, 100))
    low, high = compute_ratio_interval(actual - start, goal - start)
    assert 0.35 < low < 0.5 < high < 0.65
    assert compute_ratio_interval(actual - start, goal - goal.mean()) is None
