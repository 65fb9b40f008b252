import csv
import random
from functools import cache

import numpy as np
import pandas as pd
import pytest
from fixtures.domain_task import TRAIN_ROWS, TRAIN_TEXTS, make_constant_overlay
from fixtures.tiny_encoders import load_classifier, make_pair_classifier

from regraft import Overlay, RegraftError, merge
from regraft.domain.audit import audit_overlay, compute_net_win_interval

# The classifier predicts each text's original label, and the overlay predicts "positive" for all. With "negative"
# relabelled as "positive", the overlay corrects 80 of the 240 texts and breaks the 80 neutral ones.
TRUE_LABELS = {row["text"]: "neutral" if row["label"] == "neutral" else "positive" for row in TRAIN_ROWS}


@pytest.fixture(scope="module")
def overlay(trained_bert):
    return make_constant_overlay(trained_bert.classifier)


@pytest.fixture(scope="module")
def audit(trained_bert, overlay):
    return audit_overlay(trained_bert.classifier, TRAIN_TEXTS, overlay)


def fill_labels(rows):
    return [row | {"label": TRUE_LABELS[row["text"]]} for row in rows]


@pytest.mark.parametrize(
    ("population_counts", "sample_size"),
    [
        ((140, 60, 0), 50),
        ((100, 100, 0), 50),
        ((196, 4, 0), 50),
        ((40, 20, 0), 50),
        ((7000, 3000, 0), 20),
        ((120, 50, 30), 50),
        ((100, 98, 2), 50),
        ((30, 10, 160), 20),
    ],
)
def test_interval_covers_the_true_gain_in_95_percent_of_simulations(population_counts, sample_size):
    win_count, loss_count, neither_count = population_counts
    compute_interval = cache(compute_net_win_interval)
    samples = np.random.default_rng(0).multivariate_hypergeometric(population_counts, sample_size, size=10_000)
    intervals = np.array(
        [
            compute_interval(wins, losses, sample_size, sum(population_counts), neither_count == 0)
            for wins, losses, _ in samples.tolist()
        ]
    )
    net_wins = win_count - loss_count
    coverage = np.mean((intervals[:, 0] <= net_wins) & (net_wins <= intervals[:, 1]))
    assert coverage >= 0.95


def test_interval_approaches_clopper_pearson_in_a_large_population():
    lower, upper = compute_net_win_interval(35, 15, 50, 10**6, is_binary=True)
    assert (lower / 10**6, upper / 10**6) == pytest.approx((2 * 0.5539 - 1, 2 * 0.8214 - 1), abs=1e-3)


def test_labelling_every_disagreement_gives_the_true_gain(audit):
    rows = [row | {"label": "positive" if "bad" in row["text"] else "other"} for row in audit.create_sheet(1000)]
    result = audit.estimate_gain(rows)
    assert (result.text_count, result.disagreement_count, result.wins, result.losses) == (240, 160, 80, 0)
    assert result.interval == (result.gain, result.gain) == (1 / 3, 1 / 3)


def test_sheet_is_blind_seeded_and_independent_of_row_order(audit, trained_bert, overlay):
    rows = audit.create_sheet(20)
    assert {(row["label"], row["choices"]) for row in rows} == {("", "negative | neutral | positive")}
    assert all(list(row) == ["id", "text", "label", "choices"] and "good" not in row["text"] for row in rows)
    assert rows != audit.create_sheet(20, seed=1)
    reordered = audit_overlay(trained_bert.classifier, pd.DataFrame(TRAIN_ROWS[::-1]), overlay)
    assert reordered.create_sheet(30)[:20] == rows


def test_sheet_survives_a_spreadsheet_round_trip(trained_bert, overlay, cli, tmp_path):
    overlay.save_pretrained(tmp_path / "overlay")
    sheet_path = tmp_path / "to_label.csv"
    model_flags = ["--classifier", trained_bert.directory, "--overlay", tmp_path / "overlay", "--dtype", "float32"]
    command = ["domain", "audit", trained_bert.data_path, *model_flags]
    assert "160 of 240" in cli(*command, "--output", sheet_path).out
    assert "no labels" in cli(*command, "--labeled", sheet_path, status=2).err
    rows = fill_labels(csv.DictReader(sheet_path.read_text(encoding="utf-8-sig").splitlines()))
    assert len(rows) == 50
    wins = sum(row["label"] == "positive" for row in rows[10:])

    for row in rows[:10]:
        row["label"] = " "
    for row in rows[10:]:
        row["label"] = f"{row['label'].upper()} "
    rows[10]["text"] = "caf\u00e9 #NAME?"
    rows[11]["id"] = ""
    random.Random(0).shuffle(rows)
    with sheet_path.open("w", encoding="cp1252", newline="") as file:
        writer = csv.DictWriter(file, ["label", "choices", "text", "id"], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)

    result = cli(*command, "--labeled", sheet_path, "--json").json()
    assert (result["labeled"], result["wins"], result["losses"]) == (40, wins, 40 - wins)
    assert result["gain"] == pytest.approx((2 * wins - 40) / 40 * 160 / 240)
    assert result["interval"][0] < 0 < result["interval"][1]
    assert "includes 0" in cli(*command, "--labeled", sheet_path).out
    assert "--overwrite" in cli(*command, "--output", sheet_path, status=2).err


def test_invalid_sheets_are_rejected(audit, trained_bert, overlay):
    rows = fill_labels(audit.create_sheet(1000))
    cases = [
        ([*rows, rows[0]], "duplicates"),
        ([rows[0], rows[1] | {"label": "postive"}], "row 2: .*'postive'"),
        (TRAIN_ROWS[:30], "not texts on which the predictions differ"),
    ]
    for sheet, message in cases:
        with pytest.raises(RegraftError, match=message):
            audit.estimate_gain(sheet)
    with pytest.raises(RegraftError, match="sampled for other texts"):
        audit_overlay(trained_bert.classifier, TRAIN_TEXTS[:100], overlay).estimate_gain(rows)


def test_audit_compares_two_classifiers(trained_bert, overlay, tmp_path):
    merge(trained_bert.directory, overlay, tmp_path / "merged")
    audit = audit_overlay(load_classifier(tmp_path / "merged"), TRAIN_TEXTS, baseline=trained_bert.classifier)
    result = audit.estimate_gain(fill_labels(audit.create_sheet(1000)))
    assert (result.wins, result.losses, result.gain) == (80, 80, 0)


def test_audit_of_an_empty_overlay_has_nothing_to_label(trained_bert, overlay):
    audit = audit_overlay(trained_bert.classifier, TRAIN_TEXTS[:9], Overlay(overlay.metadata))
    assert audit.create_sheet() == []
    assert audit.estimate_gain([]).interval == (0, 0)


def test_sheet_of_sentence_pairs_has_both_texts(trained_bert, tmp_path):
    config = {"id2label": {0: "yes", 1: "no"}}
    directory = make_pair_classifier(tmp_path / "classifier", trained_bert.parent, **config)
    classifier = load_classifier(directory)
    baseline = load_classifier(directory)
    baseline.labels = ["no", "yes"]
    audit = audit_overlay(classifier, [("w1", "good")], baseline=baseline)
    [row] = audit.create_sheet()
    assert (row["text"], row["text_pair"]) == ("w1", "good")
    assert audit.estimate_gain([row | {"id": "", "label": classifier.predict([("w1", "good")])[0]}]).gain == 1
