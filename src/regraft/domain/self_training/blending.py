"""Blends the classifier's logits with the scores of teachers that give no features."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import softmax
from sklearn.metrics import cohen_kappa_score
from torch import Tensor

from regraft.domain.self_training.calibration import (
    align_logits_to_prior,
    compute_margins,
    encode_predictions,
    normalize_margins,
)
from regraft.domain.self_training.evidence import WeightedTeacher
from regraft.domain.teachers.feature_cache import FloatArray
from regraft.domain.teachers.ridge import standardize_scores

# A teacher keeps its class offsets if they retain this much of its agreement with the classifier. Among several
# classes, a zero-shot model is more often biased toward one.
_BINARY_AGREEMENT_RATIO = 0.8
_MULTICLASS_AGREEMENT_RATIO = 0.95
_ALIGNMENT_SHARPNESS = 4.0
_HIGH_MARGIN_QUANTILE = 0.9
_SCALE_GRID = np.linspace(0, 10, 21)
_PRIOR_SCALE = 3.0  # the prior's mean margin of the calibrated classifier
_LOG_SCALE_PRIOR_STD = 0.3
_OFFSET_PRIOR_STD = 0.1
_PRIOR_ACCURACY_LOGIT = 2.0  # a teacher's prior accuracy is 88%
_EFFECTIVE_TEXT_COUNT = 200  # the weight of the texts against the prior, small because errors are not fully independent


def blend_scores(logits: FloatArray, teachers: Sequence[WeightedTeacher]) -> FloatArray:
    """Return the sum of the classifier's and the teachers' calibrated scores."""
    classifier_scores = normalize_margins(logits)
    teacher_scores = [_remove_class_bias(teacher.outputs.scores, logits) for teacher in teachers]  # type: ignore[arg-type]
    predictions = np.stack([scores.argmax(1) for scores in teacher_scores], axis=1)
    blended_logits, accuracies = _fit_noise_model(classifier_scores, predictions)
    max_margin = np.quantile(compute_margins(blended_logits), _HIGH_MARGIN_QUANTILE)
    for teacher, scores, accuracy in zip(teachers, teacher_scores, accuracies, strict=True):
        confidences = [softmax(scale * scores, axis=1).max(1).mean() for scale in _SCALE_GRID]
        # Texts that are hard for one source are hard for all, which makes every teacher look accurate. The bound
        # keeps a teacher from overruling the classifier's most confident predictions.
        max_scale = max_margin / (np.quantile(compute_margins(scores), _HIGH_MARGIN_QUANTILE) + 1e-9)
        blended_logits += teacher.weight * min(np.interp(accuracy, confidences, _SCALE_GRID), max_scale) * scores
    return blended_logits


def _fit_noise_model(classifier_scores: FloatArray, predictions: np.ndarray) -> tuple[FloatArray, FloatArray]:
    """Return the classifier's calibrated logits, and each teacher's accuracy, from the teachers' `predictions`.

    In the model, the class is drawn from the calibrated logits, and each teacher reports it or a random other class.
    A teacher that contradicts the classifier only where that is unsure thus gets a high accuracy, and one that does
    so at any confidence gets a low one. `predictions` has the shape [texts, teachers].
    """
    class_count = classifier_scores.shape[1]
    scores = torch.tensor(classifier_scores)
    is_predicted = torch.tensor(predictions)[:, :, None] == torch.arange(class_count)  # [texts, teachers, classes]
    log_scale = scores.new_zeros(1, requires_grad=True)
    offsets = scores.new_zeros(class_count, requires_grad=True)
    accuracy_logits = scores.new_zeros(predictions.shape[1], 1, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_scale, offsets, accuracy_logits], max_iter=50, line_search_fn="strong_wolfe")

    def compute_estimates() -> tuple[Tensor, Tensor]:
        return _PRIOR_SCALE * log_scale.exp() * scores + offsets, (_PRIOR_ACCURACY_LOGIT + accuracy_logits).sigmoid()

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits, accuracies = compute_estimates()
        likelihoods = torch.where(is_predicted, accuracies, (1 - accuracies) / (class_count - 1))
        log_likelihood = (logits.log_softmax(1) + likelihoods.log().sum(1)).logsumexp(1).mean()
        z_scores = torch.cat([log_scale / _LOG_SCALE_PRIOR_STD, offsets / _OFFSET_PRIOR_STD, accuracy_logits.ravel()])
        loss = z_scores.square().sum() / (2 * _EFFECTIVE_TEXT_COUNT) - log_likelihood
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    logits, accuracies = compute_estimates()
    return logits.detach().numpy(), accuracies.detach().numpy().ravel()


def _remove_class_bias(scores: FloatArray, logits: FloatArray) -> FloatArray:
    """Return normalized `scores`. Their class offsets are replaced if they hide much of the agreement with `logits`.

    A small language model may prefer one class name for every text, whereas the offsets of a strong teacher carry
    information about the class prior.
    """
    predictions = logits.argmax(1)
    sharp_scores = _ALIGNMENT_SHARPNESS * normalize_margins(standardize_scores(scores))
    aligned_scores = align_logits_to_prior(sharp_scores, encode_predictions(logits).mean(0))
    raw_agreement = cohen_kappa_score(scores.argmax(1), predictions)
    aligned_agreement = cohen_kappa_score(aligned_scores.argmax(1), predictions)
    min_ratio = _BINARY_AGREEMENT_RATIO if logits.shape[1] == 2 else _MULTICLASS_AGREEMENT_RATIO
    return normalize_margins(aligned_scores if raw_agreement < min_ratio * aligned_agreement else scores)
