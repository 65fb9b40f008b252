import csv
from dataclasses import replace

import pytest
import torch
from fixtures.domain_task import TRAIN_ROWS, TRAIN_TEXTS, make_constant_overlay
from fixtures.tiny_encoders import compute_reference_logits, make_classifier, make_pair_classifier

from regraft.domain.self_training.report import SelfTrainingReport
from regraft.storage.seen_rows import record_seen_rows

TRAINING_FLAGS = ["--dtype", "float32", "--lr", 0.005, "--batch-tokens", 128, "--epochs", 3]


def test_train_adapt_eval_predict_and_merge(trained_bert, cli, jsonl, tmp_path):
    data = jsonl(
        [
            {"id": index, "Review": row["text"], "label": int(row["label"] == "neutral")}
            for index, row in enumerate(TRAIN_ROWS)
        ]
    )
    classifier_directory = tmp_path / "classifier"
    overlay_directory = tmp_path / "overlay"
    classifier_flags = ["--classifier", classifier_directory]
    overlay_flags = [*classifier_flags, "--overlay", overlay_directory]

    train_command = ["domain", "train", data, "--model", trained_bert.parent, *TRAINING_FLAGS]
    report = cli(*train_command, "--output", classifier_directory).out
    assert "2 classes: '0', '1'" in report
    assert "Accuracy on the held-out rows: 100.0%" in report
    adapt_command = ["domain", "adapt", data, *classifier_flags, "--method", "mlm-overlay", *TRAINING_FLAGS]
    perplexity = cli(*adapt_command, "--output", overlay_directory, "--json").json()["perplexity"]
    assert perplexity["after"] < perplexity["before"]
    assert cli("domain", "eval", data, *classifier_flags, "--json").json()["accuracy"] == 1
    assert cli("domain", "eval", data, *classifier_flags, "--label-map", "0=1,1=0", "--json").json()["accuracy"] == 0
    assert "--label-map" in cli("domain", "eval", data, *classifier_flags, "--label-map", "0=l,1=0", status=2).err
    assert "with the overlay" in cli("domain", "eval", data, *overlay_flags, "--replace-embeddings").out

    cli("domain", "predict", data, *overlay_flags, "--output", tmp_path / "output.csv", "--dtype", "float32")
    cli("domain", "merge", *overlay_flags, "--output", tmp_path / "merged")
    rows = list(csv.DictReader((tmp_path / "output.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert list(rows[0]) == ["id", "Review", "label", "prediction", "probability_0", "probability_1"]
    expected = torch.from_numpy(compute_reference_logits(tmp_path / "merged", TRAIN_TEXTS[:9])).softmax(-1)[:, 1]
    assert [float(row["probability_1"]) for row in rows[:9]] == pytest.approx(expected.tolist(), abs=1e-4)

    cli(*adapt_command, "--output", classifier_directory, "--overwrite", status=2)
    assert (classifier_directory / "model.safetensors").exists()


def test_predict_logs_a_file_notice_once_and_checks_output_before_loading(trained_bert, cli, tmp_path):
    data = tmp_path / "input.csv"
    data.write_text("Shop export\n\nid;text\n1;good w1\n2;bad w2\n")
    command = ["domain", "predict", data, "--classifier", trained_bert.directory, "--output", tmp_path / "output.csv"]
    assert cli(*command).err.count("title") == 1
    assert "Loading" not in cli(*command, status=2).err


@pytest.mark.parametrize(
    ("columns", "flags"),
    [(("premise", "hypothesis"), []), (("left", "right"), ["--text-column", "left", "--text-pair-column", "right"])],
)
def test_predict_encodes_two_columns_as_a_pair(columns, flags, trained_bert, cli, jsonl, tmp_path):
    directory = make_pair_classifier(tmp_path / "classifier", trained_bert.parent)
    pair = ("w1 good", "bad w2")
    data = jsonl([dict(zip(columns, pair, strict=True))])
    row = cli("domain", "predict", data, "--classifier", directory, "--dtype", "float32", *flags).json()
    expected = torch.from_numpy(compute_reference_logits(directory, [pair])).softmax(-1)[0, 1].item()
    assert row["probability_LABEL_1"] == pytest.approx(expected, abs=1e-5)


def test_predict_and_explain_never_replace_their_input(trained_bert, mlm_overlay, cli, jsonl, tmp_path):
    mlm_overlay.save_pretrained(tmp_path / "overlay")
    data = jsonl(TRAIN_ROWS[:3])
    flags = ["--classifier", trained_bert.directory, "--overlay", tmp_path / "overlay", "--output", data, "--overwrite"]
    for command in ("predict", "explain"):
        assert "would replace the input" in cli("domain", command, data, *flags, status=2).err


def test_predict_writes_a_probability_for_each_of_many_classes(trained_bert, cli, jsonl, tmp_path):
    directory = make_classifier(tmp_path / "classifier", trained_bert.parent, num_labels=10_000)
    row = cli("domain", "predict", jsonl(TRAIN_ROWS[:1]), "--classifier", directory).json()
    assert sum(row[f"probability_LABEL_{index}"] for index in range(10_000)) == pytest.approx(1, abs=1e-3)


def test_demo_scores_rows_that_it_did_not_adapt_on(trained_bert, cli, monkeypatch):
    def adapt_with_constant_overlay(classifier, texts, **options):
        overlay = make_constant_overlay(classifier)
        record_seen_rows(overlay.fingerprint, unlabeled=texts)
        metadata = overlay.metadata.model_copy(update={"teaching": SelfTrainingReport(texts=len(texts))})
        return replace(overlay, metadata=metadata)

    monkeypatch.setattr("regraft.cli.demo.domain.adapt", adapt_with_constant_overlay)
    summary = cli("demo", "--only", "domain", "--classifier", trained_bert.directory, "--json").json()["domain"]
    assert (summary["rows"], summary["seen_rows"]) == (200, 0)
    assert summary["paired"]["p_value"] is not None
