import json
import shutil
from collections import Counter

import pandas as pd
import pytest
from fixtures.domain_task import TEST_ROWS, TEST_TEXTS, TRAIN_ROWS, TRAIN_TEXTS, make_constant_overlay
from fixtures.tiny_encoders import TRAINING_OPTIONS, load_classifier

from regraft import RegraftError, evaluate_classifier, merge, train_classifier
from regraft.domain.evaluation import ClassifierEvaluation, Outcome
from regraft.storage.seen_rows import record_seen_rows


def test_summary_has_metrics_with_and_without_overlay(trained_bert, jsonl):
    rows = [TEST_ROWS[0] | {"label": "POSITIVE"}, *TEST_ROWS[1:]]
    overlay = make_constant_overlay(trained_bert.classifier)
    summary = evaluate_classifier(trained_bert.classifier, jsonl(rows), overlay).summary()
    assert summary["before"]["confusion"] == [[9, 0, 0], [0, 10, 0], [1, 0, 10]]
    assert summary["before"]["macro_f1"] == pytest.approx((18 / 19 + 1 + 20 / 21) / 3)
    assert summary["accuracy"] == 11 / 30
    assert summary["rows"] == 30
    assert summary["paired"] == {"wins": 1, "losses": 19, "p_value": pytest.approx(2 * 21 / 2**20)}


def test_training_rows_of_a_classifier_are_detected_after_merging(trained_bert, tmp_path):
    train_classifier(TRAIN_ROWS, trained_bert.parent, tmp_path / "classifier", **TRAINING_OPTIONS | {"epochs": 1})
    overlay = make_constant_overlay(load_classifier(tmp_path / "classifier"))
    unseen_rows = [row for row in TEST_ROWS if row["text"] not in TRAIN_TEXTS]
    record_seen_rows(overlay.fingerprint, unlabeled=[unseen_rows[0]["text"]])
    merge(tmp_path / "classifier", overlay, tmp_path / "merged")
    merged = load_classifier(tmp_path / "merged")
    rows = pd.DataFrame(TRAIN_ROWS[:5] + unseen_rows)

    summary = evaluate_classifier(merged, rows, baseline=trained_bert.classifier).summary()
    assert (summary["seen_rows"], summary["seen_labels"], summary["paired"]["p_value"]) == (6, 5, None)
    summary = evaluate_classifier(merged, rows, baseline=trained_bert.classifier, exclude_seen=True).summary()
    assert (summary["rows"], summary["seen_rows"]) == (len(unseen_rows) - 1, 0)
    assert summary["paired"]["p_value"] < 0.001
    with pytest.raises(RegraftError, match="leaves none"):
        evaluate_classifier(merged, TRAIN_ROWS, exclude_seen=True)


@pytest.mark.parametrize("role", ["labeled", "unlabeled"])
def test_eval_command_prints_no_significance_for_rows_of_the_overlay(role, trained_bert, cli, jsonl, tmp_path):
    overlay = make_constant_overlay(trained_bert.classifier)
    overlay.save_pretrained(tmp_path / "overlay")
    model_flags = ["--classifier", trained_bert.directory, "--overlay", tmp_path / "overlay"]
    command = ["domain", "eval", jsonl(TEST_ROWS), *model_flags]
    assert "p = " in cli(*command).out
    record_seen_rows(overlay.fingerprint, **{role: TEST_TEXTS})
    result = cli(*command)
    assert "p = " not in result.out
    assert "trained on 30 of these rows" in result.out
    assert "--exclude-seen" in result.err


@pytest.mark.parametrize(
    ("baseline_labels", "label_map", "expected_accuracy"),
    [
        (["POSITIVE", "neutral", "negative"], "neutral=neutral", 1 / 3),
        (["LABEL_0", "LABEL_1", "LABEL_2"], "negative=LABEL_0,neutral=LABEL_1,positive=LABEL_2", 1),
    ],
)
def test_baseline_classes_are_matched_by_name(
    baseline_labels, label_map, expected_accuracy, trained_bert, cli, jsonl, tmp_path
):
    config_path = shutil.copytree(trained_bert.directory, tmp_path / "baseline") / "config.json"
    config = json.loads(config_path.read_text()) | {"id2label": dict(enumerate(baseline_labels))}
    config_path.write_text(json.dumps(config))
    model_flags = ["--classifier", trained_bert.directory, "--baseline", config_path.parent]
    summary = cli("domain", "eval", jsonl(TEST_ROWS), *model_flags, "--label-map", label_map, "--json").json()
    assert summary["accuracy"] == 1
    assert summary["before"]["accuracy"] == expected_accuracy
    assert summary["paired"]["wins"] == round(30 * (1 - expected_accuracy))


def test_summary_of_many_classes_has_no_confusion_matrix():
    labels = [f"class{index}" for index in range(10_000)]
    summary = ClassifierEvaluation(labels, Counter([Outcome(0, 0), Outcome(9_999, 1)])).summary()
    assert (summary["accuracy"], summary["confusion"]) == (0.5, None)
