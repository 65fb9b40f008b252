"""Weights a teacher, without labels, by how well its outputs predict the classifier's logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer

from regraft.domain.teachers.base import TeacherOutputs
from regraft.domain.teachers.feature_cache import FloatArray
from regraft.domain.teachers.ridge import RidgeRegression, compute_correlation, normalize_features

RIDGE_PENALTY = 10.0  # for normalized features
_TFIDF_DIMENSIONS = 256
# The weight is 0 at the first value of each range, and 1 at the second.
_SCORE_CORRELATION_RANGE = (0.1, 0.2)
_DESCRIPTION_CORRELATION_RANGE = (0.2, 0.6)
_ZERO_SHOT_CORRELATION_RANGE = (0.4, 0.6)
_EXCESS_VARIANCE_RANGE = (0.05, 0.25)
# Features that only match TF-IDF pull the boundary of two classes away. With more classes they get a low weight, at
# which they help where the wording decides the class, as with intents.
_PARITY_WEIGHT = 0.35
_MIN_PARITY_EXCESS_VARIANCE = -0.1
_MIN_PARITY_CORRELATION = 0.5
_MIN_PREDICTABILITY = 0.25
_MIN_PREDICTABILITY_GAIN = 0.01
_MIN_DEPENDENT_CORRELATION = 0.6


@dataclass(frozen=True)
class WeightedTeacher:
    """A teacher's outputs, and the evidence for them.

    Attributes:
        name: The teacher's name.
        outputs: Its scores and features.
        weight: From 0 for a teacher that is useless on these texts to 1.
        score_weight: The same for its scores alone. It is lower if the class descriptions mean nothing to it.
        evidence: The measurement behind `weight`, for messages.
    """

    name: str
    outputs: TeacherOutputs
    weight: float
    score_weight: float
    evidence: str


class TeacherEvaluator:
    """Measures teachers against one classifier's logits on one list of texts."""

    def __init__(self, logits: FloatArray, token_id_lists: Sequence[Sequence[int]]) -> None:
        self._logits = logits
        self._token_id_lists = token_id_lists

    @cached_property
    def tfidf_regression(self) -> RidgeRegression:
        """A regression on the texts' TF-IDF vectors, which is the baseline for a teacher's features."""
        return RidgeRegression(normalize_features(compute_tfidf_features(self._token_id_lists)), RIDGE_PENALTY)

    def evaluate_teacher(self, name: str, outputs: TeacherOutputs) -> WeightedTeacher:
        """Return `outputs` with their weights.

        Scores must correlate with the classifier's logits. Features get full weight if they predict the logits clearly
        better than TF-IDF does, which an encoder for another language doesn't, or if their zero-shot scores agree.
        """
        score_correlation = 0.0 if outputs.scores is None else compute_correlation(outputs.scores, self._logits)
        if outputs.features is None:
            weight = _interpolate_weight(score_correlation, _SCORE_CORRELATION_RANGE)
            evidence = f"its scores have correlation {score_correlation:.2f} with the classifier's logits"
            return WeightedTeacher(name, outputs, weight, weight, evidence)

        regression = RidgeRegression(normalize_features(outputs.features), RIDGE_PENALTY)
        feature_correlation = compute_loo_correlation(regression, self._logits)
        tfidf_correlation = compute_loo_correlation(self.tfidf_regression, self._logits)
        # The fraction of the variance left by TF-IDF that the features explain.
        excess_variance = (feature_correlation**2 - tfidf_correlation**2) / (1 - tfidf_correlation**2 + 1e-9)
        has_parity = excess_variance >= _MIN_PARITY_EXCESS_VARIANCE and feature_correlation >= _MIN_PARITY_CORRELATION
        weight = max(
            _PARITY_WEIGHT if has_parity and self._logits.shape[1] > 2 else 0.0,
            _interpolate_weight(excess_variance, _EXCESS_VARIANCE_RANGE),
            _interpolate_weight(score_correlation, _ZERO_SHOT_CORRELATION_RANGE),
        )
        score_weight = weight * _interpolate_weight(score_correlation, _DESCRIPTION_CORRELATION_RANGE)
        evidence = (
            f"its embeddings predict the classifier's logits with correlation {feature_correlation:.2f}, against "
            f"{tfidf_correlation:.2f} for TF-IDF"
        )
        return WeightedTeacher(name, outputs, weight, score_weight, evidence)

    def evaluate_dependent_teacher(self, name: str, outputs: TeacherOutputs) -> WeightedTeacher:
        """Weight scores that derive from the classifier, whose correlation with its logits is no evidence.

        They must measure the same thing with less noise: TF-IDF must predict them better than it predicts the logits.
        Accepted scores are used as features, since they are smooth enough for a Gaussian mixture.
        """
        assert outputs.scores is not None
        score_predictability = compute_loo_correlation(self.tfidf_regression, outputs.scores)
        logit_predictability = compute_loo_correlation(self.tfidf_regression, self._logits)
        score_correlation = compute_correlation(outputs.scores, self._logits)
        is_accepted = (
            score_predictability >= max(_MIN_PREDICTABILITY, logit_predictability + _MIN_PREDICTABILITY_GAIN)
            and score_correlation >= _MIN_DEPENDENT_CORRELATION
        )
        evidence = (
            f"TF-IDF predicts its scores with correlation {score_predictability:.2f} and the classifier's logits with "
            f"{logit_predictability:.2f}, and the two correlate at {score_correlation:.2f}"
        )
        return WeightedTeacher(name, TeacherOutputs(features=outputs.scores), float(is_accepted), 0.0, evidence)


def compute_loo_correlation(regression: RidgeRegression, scores: FloatArray) -> float:
    """Return the correlation between `scores` and their leave-one-out predictions, or 0 if it is negative."""
    return max(0.0, compute_correlation(regression.predict_leave_one_out(scores), scores))


def compute_tfidf_features(token_id_lists: Sequence[Sequence[int]]) -> FloatArray:
    """Return the leading singular directions of the TF-IDF matrix of token unigrams and bigrams."""
    vectorizer = TfidfVectorizer(analyzer=_list_ngrams, sublinear_tf=True, min_df=2, dtype=np.float32)
    try:
        matrix = vectorizer.fit_transform(token_id_lists)
    except ValueError:  # no n-gram occurs in two texts
        return np.zeros((len(token_id_lists), 1))
    if matrix.shape[1] <= _TFIDF_DIMENSIONS:
        return matrix.toarray().astype(float)
    svd = TruncatedSVD(min(_TFIDF_DIMENSIONS, matrix.shape[0]), n_iter=2, random_state=0)
    return svd.fit_transform(matrix).astype(float)


def _list_ngrams(token_ids: Sequence[int]) -> list[tuple[int, ...]]:
    return [*((token_id,) for token_id in token_ids), *pairwise(token_ids)]


def _interpolate_weight(value: float, value_range: tuple[float, float]) -> float:
    return float(np.interp(value, value_range, (0.0, 1.0)))
