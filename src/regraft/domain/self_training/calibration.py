"""Rescales and offsets class scores. All arrays have the shape [texts, classes]."""

import numpy as np
from scipy.special import softmax

from regraft.domain.teachers.feature_cache import FloatArray

_MIN_PROBABILITY = 1e-6
_MAX_SCALE = 8.0
_ALIGNMENT_ITERATIONS = 50
_NEWTON_ITERATIONS = 8


def compute_margins(scores: FloatArray) -> FloatArray:
    """Return the difference between each text's two highest scores."""
    top_scores = np.partition(scores, -2, axis=1)
    return top_scores[:, -1] - top_scores[:, -2]


def normalize_margins(scores: FloatArray) -> FloatArray:
    """Center each text's scores, and scale them so that the mean margin is 1. The predictions are unchanged."""
    return (scores - scores.mean(1, keepdims=True)) / (compute_margins(scores).mean() + 1e-9)


def encode_predictions(scores: FloatArray) -> FloatArray:
    """Return the one-hot encoding of each text's highest score."""
    return (np.arange(scores.shape[1]) == scores.argmax(1)[:, None]).astype(float)


def align_logits_to_prior(logits: FloatArray, class_prior: FloatArray) -> FloatArray:
    """Add to each class the offset that makes its mean probability equal to its entry in `class_prior`."""
    for _ in range(_ALIGNMENT_ITERATIONS):
        logits = logits + _compute_log_ratio(class_prior, softmax(logits, axis=1).mean(0))
    return logits


def fit_score_scale(scores: FloatArray, target_probabilities: FloatArray) -> float:
    """Return the factor on `scores` that best predicts `target_probabilities`, with a free offset for each class."""
    target_prior = target_probabilities.mean(0)
    target_score = (target_probabilities * scores).sum(1).mean()
    scale = 1.0
    offsets = np.zeros(scores.shape[1])
    for _ in range(_NEWTON_ITERATIONS):
        offsets += _compute_log_ratio(target_prior, softmax(scale * scores + offsets, axis=1).mean(0))
        probabilities = softmax(scale * scores + offsets, axis=1)
        expected_scores = (probabilities * scores).sum(1)
        curvature = ((probabilities * scores**2).sum(1) - expected_scores**2).mean()
        newton_step = (target_score - expected_scores.mean()) / (curvature + 1e-9)
        scale = float(np.clip(scale + newton_step, scale / 2, min(2 * scale, _MAX_SCALE)))
    return scale


def _compute_log_ratio(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    return np.log((numerator + _MIN_PROBABILITY) / (denominator + _MIN_PROBABILITY))
