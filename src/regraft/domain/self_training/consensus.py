"""Combines the classifier's logits and the teachers' outputs into pseudo-labels, without true labels."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import solve
from scipy.special import softmax

from regraft.domain.self_training.blending import blend_scores
from regraft.domain.self_training.calibration import (
    align_logits_to_prior,
    encode_predictions,
    fit_score_scale,
    normalize_margins,
)
from regraft.domain.self_training.evidence import RIDGE_PENALTY, WeightedTeacher
from regraft.domain.teachers.feature_cache import FloatArray
from regraft.domain.teachers.ridge import RidgeRegression, normalize_features, standardize_scores

_ROUND_COUNT = 3
_EM_ITERATIONS = 20
_INITIAL_SHARPNESS = 4.0  # the mean margin of the logits that EM starts from
_DESCRIPTION_WEIGHT = 2.0  # of an encoder's zero-shot scores in the first round, relative to the classifier's logits
# The weight of the classifier's logits during EM. Two classes lie on one axis, where the mixture finds the boundary
# reliably. With more, a rare class tends to absorb part of a frequent one.
_BINARY_ANCHOR_WEIGHT = 0.35
_MULTICLASS_ANCHOR_WEIGHT = 0.7
_TEACHER_ERROR_RATE = 0.02  # bounds the mixture's confidence, so that a confident classifier can overrule it
_COVARIANCE_SHRINKAGE = 1e-3


def compute_pseudo_logits(
    logits: FloatArray, teachers: Sequence[WeightedTeacher], class_prior: FloatArray | None = None
) -> FloatArray:
    """Return [texts, classes] logits that combine the classifier's `logits` with the `teachers` of positive weight.

    Teachers that give only scores are blended with the classifier. Teachers with features then refine that blend.
    """
    accepted_teachers = [teacher for teacher in teachers if teacher.weight > 0]
    score_teachers = [teacher for teacher in accepted_teachers if teacher.outputs.features is None]
    feature_teachers = [teacher for teacher in accepted_teachers if teacher.outputs.features is not None]
    if score_teachers:
        logits = blend_scores(logits, score_teachers)
    if class_prior is not None:
        logits = align_logits_to_prior(logits, class_prior)
    if feature_teachers:
        logits = _refine_with_features(logits, feature_teachers, class_prior)
    return logits if class_prior is None else align_logits_to_prior(logits, class_prior)


def _refine_with_features(
    logits: FloatArray, teachers: Sequence[WeightedTeacher], class_prior: FloatArray | None
) -> FloatArray:
    """Alternate a leave-one-out regression from features to labels with a Gaussian mixture on its predictions.

    The regression keeps what the classifier and the features share, and drops the noise of each. The mixture
    estimates the class prior and the boundaries, so neither balance nor the classifier's own split is assumed.
    """
    anchor_scores = normalize_margins(logits)
    targets = standardize_scores(logits)
    feature_blocks = []
    for teacher in teachers:
        assert teacher.outputs.features is not None
        feature_blocks.append(teacher.weight * normalize_features(teacher.outputs.features))
        if teacher.outputs.scores is not None:
            description_weight = _DESCRIPTION_WEIGHT * teacher.score_weight / len(teachers)
            targets += description_weight * standardize_scores(teacher.outputs.scores)
    regression = RidgeRegression(normalize_features(np.hstack(feature_blocks)), RIDGE_PENALTY)

    initial_prior = encode_predictions(logits).mean(0) if class_prior is None else class_prior
    responsibilities = softmax(align_logits_to_prior(_INITIAL_SHARPNESS * normalize_margins(targets), initial_prior), 1)
    anchor_weight = _BINARY_ANCHOR_WEIGHT if logits.shape[1] == 2 else _MULTICLASS_ANCHOR_WEIGHT
    teacher_weight = max(teacher.weight for teacher in teachers)
    anchor_weight = max(anchor_weight, 1 - teacher_weight**2)  # a doubtful teacher must not move the boundaries far
    for _ in range(_ROUND_COUNT):
        predicted_scores = regression.predict_leave_one_out(targets)
        mixture_logits = compute_mixture_logits(predicted_scores, responsibilities, class_prior)
        anchor_logits = anchor_weight * fit_score_scale(anchor_scores, softmax(mixture_logits, 1)) * anchor_scores
        for _ in range(_EM_ITERATIONS):
            responsibilities = softmax(mixture_logits + anchor_logits, 1)
            mixture_logits = compute_mixture_logits(predicted_scores, responsibilities, class_prior)
        targets = encode_predictions(responsibilities)

    posteriors = softmax(mixture_logits, 1)
    bounded_posteriors = (1 - _TEACHER_ERROR_RATE) * posteriors + _TEACHER_ERROR_RATE / logits.shape[1]
    return teacher_weight * np.log(bounded_posteriors) + fit_score_scale(anchor_scores, posteriors) * anchor_scores


def compute_mixture_logits(
    points: FloatArray, responsibilities: FloatArray, class_prior: FloatArray | None = None
) -> FloatArray:
    """Fit Gaussians with one shared covariance to weighted `points`, and return the logits of their posteriors.

    This is one EM step of scikit-learn's tied `GaussianMixture`, which can't add the classifier's logits in its E-step.
    """
    counts = responsibilities.sum(0) + 1e-6
    means = responsibilities.T @ points / counts[:, None]  # [classes, dimensions]
    covariance = (points.T @ points - (means.T * counts) @ means) / len(points)
    covariance += (_COVARIANCE_SHRINKAGE * points.var(0).mean() + 1e-12) * np.eye(len(covariance))
    coefficients = solve(covariance, means.T, assume_a="sym")
    log_prior = np.log(counts / counts.sum() if class_prior is None else class_prior + 1e-9)
    return points @ coefficients - (means.T * coefficients).sum(0) / 2 + log_prior
