"""Pseudo-labels from synthetic logits and teacher outputs."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.mixture import GaussianMixture

from regraft.domain.self_training.calibration import align_logits_to_prior, fit_score_scale
from regraft.domain.self_training.consensus import compute_mixture_logits, compute_pseudo_logits
from regraft.domain.self_training.evidence import TeacherEvaluator, compute_tfidf_features
from regraft.domain.self_training.supervised import correct_with_labels
from regraft.domain.teachers.base import TeacherOutputs

TEXT_COUNT = 1000


def make_problem(class_prior, offset=0.0):
    """Return a generator, one-hot classes, and noisy logits that are biased toward the first class by `offset`."""
    rng = np.random.default_rng(0)
    classes = np.eye(len(class_prior))[rng.choice(len(class_prior), TEXT_COUNT, p=class_prior)]
    logits = 1.5 * classes + rng.normal(size=classes.shape)
    logits[:, 0] += offset
    return rng, classes, logits


def evaluate_teacher(logits, **outputs):
    return TeacherEvaluator(logits, [[0]] * TEXT_COUNT).evaluate_teacher("teacher", TeacherOutputs(**outputs))


def compute_accuracy(logits, classes):
    return np.mean(logits.argmax(1) == classes.argmax(1))


@pytest.mark.parametrize("class_prior", [(0.5, 0.5), (0.15, 0.85), (0.85, 0.15), (0.4, 0.3, 0.3), (0.5, 0.5, 0.0)])
def test_features_recover_the_classes_from_biased_logits(class_prior):
    rng, classes, logits = make_problem(class_prior, offset=0.7)
    features = classes @ rng.normal(size=(len(class_prior), 24)) + rng.normal(size=(TEXT_COUNT, 24))
    pseudo_logits = compute_pseudo_logits(logits, [evaluate_teacher(logits, features=features)])
    assert compute_accuracy(pseudo_logits, classes) > max(0.93, compute_accuracy(logits, classes) + 0.05)


@pytest.mark.parametrize("output_name", ["scores", "features"])
def test_noise_and_constant_outputs_get_no_weight(output_name):
    rng, _, logits = make_problem((0.5, 0.5))
    for array in (rng.normal(size=logits.shape), np.ones(logits.shape)):
        teacher = evaluate_teacher(logits, **{output_name: array})
        assert teacher.weight == 0
        assert np.array_equal(compute_pseudo_logits(logits, [teacher]), logits)


def test_features_that_only_encode_words_get_no_weight():
    rng = np.random.default_rng(0)
    token_ids = rng.integers(40, size=(TEXT_COUNT, 6))
    logits = rng.normal(size=(40, 2))[token_ids].sum(1) + rng.normal(size=(TEXT_COUNT, 2))
    outputs = TeacherOutputs(features=rng.normal(size=(40, 16))[token_ids].sum(1))
    assert TeacherEvaluator(logits, token_ids.tolist()).evaluate_teacher("teacher", outputs).weight == 0


def test_meaningless_descriptions_get_no_weight_but_their_features_do():
    rng, classes, logits = make_problem((0.5, 0.5))
    teacher = evaluate_teacher(logits, scores=rng.normal(size=logits.shape), features=classes)
    assert (teacher.weight, teacher.score_weight) == (1, 0)


def test_score_teacher_with_a_constant_answer_bias_still_helps():
    rng, classes, logits = make_problem((0.5, 0.5))
    scores = 3 * classes + rng.normal(size=classes.shape) + [20, 0]
    pseudo_logits = compute_pseudo_logits(logits, [evaluate_teacher(logits, scores=scores)])
    assert compute_accuracy(pseudo_logits, classes) > 0.96


def test_weak_score_teacher_does_not_replace_the_classifier():
    rng, classes, logits = make_problem((0.5, 0.5))
    logits += classes
    answers = np.where(rng.random((TEXT_COUNT, 1)) < 0.7, classes, 1 - classes)
    pseudo_logits = compute_pseudo_logits(logits, [evaluate_teacher(logits, scores=answers)])
    assert compute_accuracy(pseudo_logits, classes) > compute_accuracy(logits, classes) - 0.01


def test_mixture_logits_match_scikit_learn():
    _, _, points = make_problem((0.3, 0.7))
    mixture = GaussianMixture(2, covariance_type="tied", tol=1e-9, max_iter=1000, random_state=0).fit(points)
    expected = mixture.predict_proba(points)
    np.testing.assert_allclose(softmax(compute_mixture_logits(points, expected), 1), expected, atol=0.01)


def test_calibration_recovers_scale_and_prior():
    _, _, scores = make_problem((0.2, 0.3, 0.5))
    assert fit_score_scale(scores, softmax(2.5 * scores + [1, 0, 0], 1)) == pytest.approx(2.5, abs=0.1)
    aligned_logits = align_logits_to_prior(scores, np.array([0.7, 0.3, 0.0]))
    assert softmax(aligned_logits, 1).mean(0) == pytest.approx([0.7, 0.3, 0.0], abs=1e-3)


def test_balanced_labeled_rows_correct_a_bias_without_imposing_their_proportions():
    rng, classes, logits = make_problem((0.15, 0.85), offset=0.5)
    logits = 1.5 * (logits + classes)
    labels = {int(index): label for label in (0, 1) for index in np.flatnonzero(classes[:, label])[:40]}
    corrected_logits = correct_with_labels(logits, [], [rng.normal(size=(TEXT_COUNT, 8))], labels)
    assert compute_accuracy(corrected_logits, classes) > compute_accuracy(logits, classes) + 0.01


def test_labeled_rows_use_features_that_the_classifier_ignores():
    rng, classes, _ = make_problem((0.5, 0.5))
    labels = dict(enumerate(classes.argmax(1)[:40]))
    features = classes + rng.normal(0, 0.2, classes.shape)
    corrected_logits = correct_with_labels(rng.normal(size=classes.shape), [], [features], labels)
    assert compute_accuracy(corrected_logits, classes) > 0.95


def test_tfidf_features_allow_texts_with_no_shared_token():
    assert compute_tfidf_features([[], [1], [2]]).shape == (3, 1)


def test_features_that_match_tfidf_get_a_low_weight_with_several_classes():
    rng = np.random.default_rng(0)
    token_id_lists = rng.integers(15, size=(TEXT_COUNT, 4)).tolist()
    features = compute_tfidf_features(token_id_lists)
    for class_count, expected_weight in [(2, 0.0), (5, 0.35)]:
        logits = features @ rng.normal(size=(features.shape[1], class_count))
        teacher = TeacherEvaluator(logits, token_id_lists).evaluate_teacher(
            "teacher", TeacherOutputs(features=features)
        )
        assert teacher.weight == expected_weight
