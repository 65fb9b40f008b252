"""Self-training through `adapt`, `adapt_all` and the command line."""

import logging

import numpy as np
import pandas as pd
import pytest
import torch
from fixtures.target_domain import ADAPT_OPTIONS, CLASS_NAMES, OracleTeacher, make_target_rows, measure_gain
from fixtures.tiny_encoders import compute_reference_logits, load_classifier

from regraft import Classifier, Overlay, RegraftError, adapt, adapt_all, merge
from regraft.domain.self_training import pipeline
from regraft.domain.self_training.config import AdaptConfig, AdaptOptions
from regraft.domain.self_training.student import Student
from regraft.domain.teachers import loading
from regraft.domain.teachers.base import TeacherOutputs
from regraft.storage.seen_rows import SeenRows

TEXTS, LABELS = make_target_rows(450)
LONG_TEXTS, _ = make_target_rows(450, sentence_count=5)


@pytest.fixture
def classifier(trained_bert):
    return trained_bert.classifier


def test_overlay_gains_and_survives_saving_and_merging(trained, tmp_path):
    original_logits = trained.classifier.logits(TEXTS[:20])
    adapt(trained.classifier, TEXTS, teacher=OracleTeacher(), **ADAPT_OPTIONS).save_pretrained(tmp_path / "overlay")
    overlay = Overlay.from_pretrained(tmp_path / "overlay")
    assert overlay.teaching.declined is None
    assert overlay.teaching.teachers["oracle"] > 0.5
    assert measure_gain(trained.classifier, overlay) > 0.1
    assert np.array_equal(trained.classifier.logits(TEXTS[:20]), original_logits)
    overlay_bytes = sum(tensor.nbytes for tensor in overlay.tensors.values())
    assert overlay_bytes < 0.05 * (trained.directory / "model.safetensors").stat().st_size
    assert SeenRows(overlay.fingerprint).has_unlabeled(TEXTS[0])

    merge(trained.directory, overlay, tmp_path / "merged")
    expected = compute_reference_logits(tmp_path / "merged", TEXTS[:20])
    np.testing.assert_allclose(trained.classifier.logits(TEXTS[:20], overlay), expected, atol=1e-3)


def test_score_teacher_gains_and_noise_teacher_gets_no_weight(classifier):
    teachers = [OracleTeacher(has_features=False), OracleTeacher(noise_std=1000)]
    overlay = adapt(classifier, pd.DataFrame({"text": TEXTS}), teacher=teachers, **ADAPT_OPTIONS)
    assert overlay.teaching.teachers == {"oracle": 1.0, "oracle (2)": 0.0}
    assert measure_gain(classifier, overlay) > 0.1


def test_missing_default_teacher_falls_back_to_sentence_consistency(classifier, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(loading, "DEFAULT_TEACHER", "missing")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "missing").mkdir()
    overlay = adapt(classifier, LONG_TEXTS, **ADAPT_OPTIONS)
    assert "Continuing without the default teacher" in caplog.text
    assert overlay.teaching.by_sentences
    assert measure_gain(classifier, overlay, sentence_count=5) > 0.05
    with pytest.raises(RegraftError, match=r"config\.json"):
        adapt(classifier, LONG_TEXTS, teacher=tmp_path, **ADAPT_OPTIONS)


@pytest.mark.parametrize("class_weights", [(85, 8, 7), (8, 85, 7)])
def test_skewed_texts_gain(class_weights, classifier):
    texts, _ = make_target_rows(600, class_weights=class_weights)
    overlay = adapt(classifier, texts, teacher=OracleTeacher(0.01, has_features=False), **ADAPT_OPTIONS)
    assert measure_gain(classifier, overlay, class_weights=class_weights) > 0.05


def test_boilerplate_does_not_mislead_the_teacher(classifier):
    def add_boilerplate(text):
        return f"good w1\n{text}\nw2 w3"

    overlay = adapt(classifier, map(add_boilerplate, LONG_TEXTS), teacher="none", **ADAPT_OPTIONS)
    assert measure_gain(classifier, overlay, add_boilerplate, sentence_count=5) > 0.1


@pytest.mark.parametrize(
    ("texts", "teacher", "reason"),
    [
        (LONG_TEXTS[:150] * 3, "none", "150 distinct texts"),
        ([f"{text} good good good good good" for text in TEXTS], "none", "collapse"),
        (TEXTS, "none", "there is no teacher"),
        (TEXTS, OracleTeacher(noise_std=1000), "no teacher is informative"),
    ],
)
def test_skipped_adaptation_warns_once_and_changes_nothing(texts, teacher, reason, classifier, caplog):
    caplog.set_level(logging.INFO)
    overlay = adapt(classifier, texts, teacher=teacher, **ADAPT_OPTIONS)
    assert reason in overlay.teaching.declined
    assert caplog.text.count(reason) == 1
    assert not overlay.tensors


def test_teacher_that_agrees_with_the_classifier_is_skipped(classifier):
    class CopyTeacher(OracleTeacher):
        def compute_outputs(self, texts, class_descriptions, cache):
            return TeacherOutputs(scores=classifier.logits(texts))

    assert "may already fit" in adapt(classifier, TEXTS, teacher=CopyTeacher(), **ADAPT_OPTIONS).teaching.declined


def test_student_that_gains_nothing_is_discarded(classifier, monkeypatch):
    train_overlay = Student.train_overlay

    def train_damaged_overlay(*arguments):
        overlay = train_overlay(*arguments)
        overlay.bias_delta[0] += 99
        return overlay

    monkeypatch.setattr(Student, "train_overlay", train_damaged_overlay)
    overlay = adapt(classifier, TEXTS, teacher=OracleTeacher(), epochs=1, **ADAPT_OPTIONS)
    assert "after training" in overlay.teaching.declined
    assert not overlay.tensors


@pytest.mark.parametrize("text_count", [60, 450])
def test_labeled_rows_gain_without_a_teacher(text_count, classifier):
    labeled = pd.DataFrame({"text": TEXTS[:60], "label": LABELS[:60]})
    overlay = adapt(classifier, TEXTS[:text_count], teacher="none", labeled=labeled, **ADAPT_OPTIONS)
    assert measure_gain(classifier, overlay) > 0.05
    assert SeenRows(overlay.fingerprint).has_labeled(TEXTS[0])


def test_class_prior_and_descriptions_are_matched_by_name(classifier):
    teacher = OracleTeacher(has_features=False)
    texts, _ = make_target_rows(450, class_weights=(3, 2, 5))
    class_prior = {"Positive": 50, "negative": 30, "neutral": 20}
    options = ADAPT_OPTIONS | {"class_prior": class_prior, "label_descriptions": {"NEUTRAL": "so-so"}, "epochs": 1}
    overlay = adapt(classifier, texts, teacher=teacher, **options)
    assert overlay.teaching.shares == pytest.approx({"negative": 0.3, "neutral": 0.2, "positive": 0.5}, abs=0.01)
    assert teacher.class_descriptions == ["negative", "so-so", "positive"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_prior": {"positive": 1}}, "class_prior"),
        ({"class_prior": [1, 1, -1]}, "class_prior"),
        ({"class_prior": [0, 0, 0]}, "class_prior"),
        ({"label_descriptions": {"LABEL_0": "bad"}}, "LABEL_0"),
        ({"label_descriptions": {"neutral": " "}}, "empty description"),
        ({"teacher": ["none", "other"]}, "cannot be combined"),
        ({"teacher": 3}, "must be a model name"),
        ({"teacher": "none", "method": "mlm-overlay"}, "self-train only"),
        ({"labeled": [{"text": "w1", "label": name} for name in CLASS_NAMES]}, "another label"),
        ({"train": "all"}, "adapt_all"),
    ],
)
def test_invalid_options_are_rejected(options, message, classifier):
    with pytest.raises(RegraftError, match=message):
        adapt(classifier, TEXTS, **options)


@pytest.mark.parametrize(
    "outputs", [TeacherOutputs(), TeacherOutputs(np.zeros((3, 3))), TeacherOutputs(features=np.zeros(3))]
)
def test_malformed_teacher_outputs_are_rejected(outputs, classifier):
    teacher = OracleTeacher()
    teacher.compute_outputs = lambda *arguments: outputs
    with pytest.raises(RegraftError, match="oracle returned"):
        adapt(classifier, TEXTS, teacher=teacher, **ADAPT_OPTIONS)


def test_interrupted_run_resumes_from_cached_features(classifier, monkeypatch):
    options = ADAPT_OPTIONS | {"teacher": OracleTeacher(), "epochs": 1}
    rng_state = torch.get_rng_state()
    expected = adapt(classifier, TEXTS, **options)
    assert torch.equal(torch.get_rng_state(), rng_state)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "Student", interrupt)
        adapt(classifier, TEXTS, **options)
    monkeypatch.setattr(Classifier, "compute_features", lambda *arguments: pytest.fail("features were recomputed"))
    assert adapt(classifier, TEXTS, **options).fingerprint == expected.fingerprint


def test_adapt_all_trains_every_weight_or_copies_the_classifier(classifier, tmp_path):
    options = ADAPT_OPTIONS | {"teacher": OracleTeacher(), "learning_rate": 0.003}
    assert adapt_all(classifier, TEXTS, tmp_path / "all", **options).declined is None
    texts, labels = make_target_rows(300, seed=1)
    assert np.mean(np.array(load_classifier(tmp_path / "all").predict(texts)) == labels) > 0.8
    assert adapt_all(classifier, TEXTS[:9], tmp_path / "copy", **options).declined
    assert np.array_equal(load_classifier(tmp_path / "copy").logits(texts), classifier.logits(texts))


def test_options_match_config_fields():
    assert {*AdaptOptions.__optional_keys__, "method"} == set(AdaptConfig.model_fields)


def test_command_reports_gain_skip_and_errors(trained_bert, cli, jsonl, tmp_path):
    texts = jsonl([{"text": text} for text in LONG_TEXTS])
    labeled = jsonl([{"text": TEXTS[index], "label": LABELS[index].upper()} for index in range(12)], "labeled.jsonl")
    flags = ["--classifier", trained_bert.directory, "--teacher", "none", "--dtype", "float32", "--lr", 0.02]
    command = ["domain", "adapt", texts, *flags, "--feature-cache", tmp_path / "features.sqlite", "--output"]

    result = cli(*command, tmp_path / "overlay", "--labeled", labeled, "--max-texts", 400, "--json").json()
    assert (result["texts"], result["declined"], result["teachers"]) == (412, None, {"sentence-consistency": 1.0})
    description_flags = ["--label-description", "neutral=a, b"]
    assert "33%" in cli(*command, tmp_path / "even", "--class-prior", "1,1,1", *description_flags).out
    assert (tmp_path / "features.sqlite").exists()

    skipped = cli(*command, tmp_path / "all", "--train", "all", "--limit", 9)
    assert skipped.out == "Not adapted: predictions are unchanged.\n"
    assert skipped.err.count("9 distinct texts") == 1
    assert "--labeled" in skipped.err

    assert "one proportion" in cli(*command, tmp_path / "new", "--class-prior", "a=1,2", status=2).err
    assert "NAME=TEXT" in cli(*command, tmp_path / "new", "--label-description", "bad", status=2).err
    assert "--label-description names" in cli(*command, tmp_path / "new", "--label-description", "a=b", status=2).err
    assert "--overwrite" in cli(*command, tmp_path / "overlay", status=2).err
    assert "whole model" in cli(*command, tmp_path / "all", "--overwrite", status=2).err
