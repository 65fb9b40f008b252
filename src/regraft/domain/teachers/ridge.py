"""Ridge regression with exact leave-one-out predictions, and the scalings of its inputs."""

from functools import cached_property

import numpy as np
from scipy.linalg import solve

from regraft.domain.teachers.feature_cache import FloatArray


class RidgeRegression:
    """Factorizes the features once, so that each set of targets costs two matrix products. It has no intercept."""

    def __init__(self, features: FloatArray, penalty: float, row_weights: FloatArray | None = None) -> None:
        self._features = features  # [rows, dimensions]
        self._weighted_features = features if row_weights is None else features * row_weights[:, None]
        self._gram = self._weighted_features.T @ features + penalty * np.eye(features.shape[1])

    def fit_coefficients(self, targets: FloatArray) -> FloatArray:
        """Return coefficients of shape [dimensions, outputs] for `targets` of shape [rows, outputs]."""
        return solve(self._gram, self._weighted_features.T @ targets, assume_a="sym")

    def predict_leave_one_out(self, targets: FloatArray) -> FloatArray:
        """Return the prediction for each row of the centered `targets`, from a fit to all other rows."""
        centered_targets = targets - targets.mean(0)
        fitted_targets = self._features @ (self._projection @ centered_targets)
        return (fitted_targets - self._leverage * centered_targets) / (1 - self._leverage)

    @cached_property
    def _projection(self) -> FloatArray:
        return solve(self._gram, self._weighted_features.T, assume_a="sym")  # [dimensions, rows]

    @cached_property
    def _leverage(self) -> FloatArray:
        return np.einsum("ij,ji->i", self._features, self._projection)[:, None]


def normalize_features(features: FloatArray) -> FloatArray:
    """Center `features`, and scale them so that the mean squared row norm is 1."""
    centered_features = features - features.mean(0)
    return centered_features / (np.sqrt(np.square(centered_features).sum(1).mean()) + 1e-12)


def compute_column_scales(features: FloatArray) -> FloatArray:
    """Return divisors that give the columns equal variance and the rows about unit norm.

    A column that hardly varies is not amplified.
    """
    variances = features.var(0)
    min_scale = 0.1 * np.sqrt(variances.mean()) + 1e-4 * np.abs(features).mean() + 1e-9
    return (np.sqrt(variances) + min_scale) * np.sqrt(len(variances))


def standardize_scores(scores: FloatArray) -> FloatArray:
    """Remove the mean of each class and of each text from [texts, classes] scores, and scale them to unit variance."""
    centered_scores = scores - scores.mean(0)
    centered_scores -= centered_scores.mean(1, keepdims=True)
    return centered_scores / (centered_scores.std() + 1e-12)


def compute_correlation(first_scores: FloatArray, second_scores: FloatArray) -> float:
    """Return the correlation of two [texts, classes] arrays, ignoring offsets of a class or of a text."""
    return float((standardize_scores(first_scores) * standardize_scores(second_scores)).mean())
