"""Corrects pseudo-labels with a few labeled rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.model_selection import KFold

from regraft.domain.self_training.calibration import normalize_margins
from regraft.domain.teachers.feature_cache import FloatArray
from regraft.domain.teachers.ridge import normalize_features

_FOLD_COUNT = 5
_FEATURE_PRIOR_STDS = (0.0, 1.0, 3.0, 10.0)  # of the coefficients of normalized features; chosen by cross-validation
_SCORE_PRIOR_STD = 0.7  # of the weight of each normalized array of scores
_BIAS_PRIOR_STD = 0.7
_MAX_ITERATIONS = 100


@dataclass(frozen=True)
class _Inputs:
    """The inputs of the correction for some texts."""

    offsets: FloatArray  # [texts, classes], the logits without any correction
    scores: FloatArray  # [texts, classes, sources]
    features: FloatArray  # [texts, dimensions]

    def select_rows(self, indices: np.ndarray) -> _Inputs:
        return _Inputs(self.offsets[indices], self.scores[indices], self.features[indices])

    def compute_logits(self, parameters: FloatArray, feature_std: float) -> FloatArray:
        """`parameters` are in units of their prior standard deviations."""
        class_count, source_count = self.scores.shape[1:]
        score_weights, biases, coefficients = np.split(parameters, [source_count, source_count + class_count])
        feature_logits = self.features @ coefficients.reshape(-1, class_count)
        score_logits = self.scores @ score_weights
        return self.offsets + _SCORE_PRIOR_STD * score_logits + _BIAS_PRIOR_STD * biases + feature_std * feature_logits


def correct_with_labels(
    pseudo_logits: FloatArray,
    score_arrays: Sequence[FloatArray],
    feature_arrays: Sequence[FloatArray],
    labels: Mapping[int, int],
) -> FloatArray:
    """Return `pseudo_logits` plus a correction that a logistic regression learns from `labels`, by text index.

    The regression reweights `pseudo_logits` and `score_arrays`, moves the class boundaries, and adds a linear
    function of `feature_arrays`. Its Gaussian prior is centered on no correction, and cross-validation chooses the
    prior's width for the features. A teacher that was rejected without labels can thus still contribute.
    """
    labeled_indices = np.array(list(labels))
    targets = np.array(list(labels.values()))
    features = np.hstack([normalize_features(array) for array in feature_arrays])
    # The coefficients lie in the span of the labeled rows, which is small.
    _, _, basis = np.linalg.svd(features[labeled_indices], full_matrices=False)
    scores = np.stack([normalize_margins(array) for array in (pseudo_logits, *score_arrays)], axis=2)
    inputs = _Inputs(pseudo_logits, scores, features @ basis.T)

    # The labeled rows may have other class proportions than the texts, for example if they were chosen to be balanced.
    probabilities = softmax(pseudo_logits, axis=1)
    text_prior = probabilities.mean(0) + 1e-6
    labeled_prior = (probabilities[labeled_indices].sum(0) + len(text_prior) * text_prior) / (
        len(labels) + len(text_prior)
    )
    labeled_offsets = pseudo_logits[labeled_indices] + np.log(labeled_prior / text_prior)
    labeled_inputs = _Inputs(labeled_offsets, scores[labeled_indices], inputs.features[labeled_indices])

    feature_std = _FEATURE_PRIOR_STDS[1]
    if len(labels) >= 2 * _FOLD_COUNT:
        feature_std = min(_FEATURE_PRIOR_STDS, key=lambda std: _cross_validate(labeled_inputs, targets, std))
    return inputs.compute_logits(_fit_parameters(labeled_inputs, targets, feature_std), feature_std)


def _cross_validate(inputs: _Inputs, targets: np.ndarray, feature_std: float) -> float:
    """Return the summed log loss of the held-out folds."""
    loss = 0.0
    for train_indices, test_indices in KFold(_FOLD_COUNT, shuffle=True, random_state=0).split(targets):
        parameters = _fit_parameters(inputs.select_rows(train_indices), targets[train_indices], feature_std)
        logits = inputs.select_rows(test_indices).compute_logits(parameters, feature_std)
        loss -= log_softmax(logits, axis=1)[np.arange(len(test_indices)), targets[test_indices]].sum()
    return loss


def _fit_parameters(inputs: _Inputs, targets: np.ndarray, feature_std: float) -> FloatArray:
    """Return the maximum a posteriori parameters. scikit-learn's logistic regression takes no offsets."""
    row_count, class_count, source_count = inputs.scores.shape
    row_indices = np.arange(row_count)

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        logprobs = log_softmax(inputs.compute_logits(parameters, feature_std), axis=1)
        residuals = np.exp(logprobs)
        residuals[row_indices, targets] -= 1
        gradient_parts = [
            _SCORE_PRIOR_STD * np.tensordot(residuals, inputs.scores, 2),
            _BIAS_PRIOR_STD * residuals.sum(0),
            feature_std * (inputs.features.T @ residuals).ravel(),
        ]
        loss = parameters @ parameters / 2 - logprobs[row_indices, targets].sum()
        return float(loss), parameters + np.concatenate(gradient_parts)

    initial_parameters = np.zeros(source_count + class_count * (1 + inputs.features.shape[1]))
    options = {"maxiter": _MAX_ITERATIONS}
    return minimize(compute_loss_and_gradient, initial_parameters, jac=True, method="L-BFGS-B", options=options).x
