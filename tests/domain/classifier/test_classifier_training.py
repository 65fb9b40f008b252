import shutil

import pandas as pd
import pytest
import torch
from fixtures.domain_task import TEST_ROWS, TEST_TEXTS, TRAIN_ROWS, load_weights
from fixtures.tiny_encoders import TRAINING_OPTIONS, load_classifier, make_pair_classifier

from regraft import RegraftError, train_classifier, train_expert
from regraft.domain.classifier.parent import find_parent
from regraft.domain.classifier.tokenization import WindowTokenizer
from regraft.domain.classifier.training import ClassifierTrainingConfig, ClassifierTrainingOptions

EMBEDDING_BLOCK_NAMES = ("embeddings.", "wte.", "wpe.")


def test_classifier_learns_with_frozen_embeddings(trained):
    before = load_weights(trained.parent)
    after = load_weights(trained.directory)
    unchanged_names = {name for name in before.keys() & after.keys() if before[name].equal(after[name])}
    assert unchanged_names == {name for name in after if any(part in name for part in EMBEDDING_BLOCK_NAMES)}
    assert trained.classifier.predict(TEST_TEXTS) == [row["label"] for row in TEST_ROWS]


def test_single_row_batches_accumulate_to_eight_rows(trained_bert, tmp_path):
    options = TRAINING_OPTIONS | {"batch_tokens": 1, "epochs": 1, "validation": 0}
    result = train_classifier(trained_bert.data_path, trained_bert.parent, tmp_path / "classifier", **options)
    assert result.steps == len(TRAIN_ROWS) // 8


def test_options_match_config_fields():
    assert ClassifierTrainingOptions.__optional_keys__ == ClassifierTrainingConfig.model_fields.keys()


def test_training_on_pairs_learns_which_segment_has_the_keyword(trained_bert, tmp_path):
    rows = []
    for index in range(160):
        segments = [f"good w{index % 12}", f"w{index // 14}"]
        premise, hypothesis = segments if index % 2 else reversed(segments)
        rows.append({"premise": premise, "hypothesis": hypothesis, "label": index % 2})
    initial_directory = make_pair_classifier(tmp_path / "initial", trained_bert.parent)
    rng_state = torch.get_rng_state()
    options = TRAINING_OPTIONS | {"epochs": 6}
    result = train_classifier(pd.DataFrame(rows), initial_directory, tmp_path / "output", **options)
    assert torch.get_rng_state().equal(rng_state)
    assert (result.labels, result.validation_accuracy) == (["0", "1"], 1)
    assert load_classifier(tmp_path / "output").predict([("good w1", "w2"), ("w2", "good w1")]) == ["1", "0"]


def test_very_long_text_is_trained_on_a_bounded_sample_of_windows(trained_bert, tmp_path, monkeypatch):
    batches = []
    collate = WindowTokenizer.collate

    def record_batch(window_tokenizer, windows):
        batches.append(collate(window_tokenizer, windows))
        return batches[-1]

    monkeypatch.setattr(WindowTokenizer, "collate", record_batch)
    rows = [*TRAIN_ROWS[:9], {"text": "w1 " * 30_000 + "good", "label": "positive"}]
    train_classifier(
        rows, trained_bert.parent, tmp_path / "output", **TRAINING_OPTIONS | {"epochs": 1, "validation": 0}
    )
    largest_batch = max((batch["input_ids"] for batch in batches), key=torch.numel)
    assert largest_batch.numel() <= 2048
    assert "good" in trained_bert.classifier.window_tokenizer.tokenizer.decode(largest_batch[-1])


@pytest.mark.parametrize("expert_options", [{}, {"lora": 2}])
def test_training_starts_from_a_trained_expert(expert_options, model_paths, tmp_path):
    options = {"dtype": "float32", "device": "cpu", "epochs": 1}
    questions = [{"question": f"What is {index}?", "answer": str(index)} for index in range(4)]
    train_expert(questions, model_paths[2], tmp_path / "expert", **options, **expert_options)
    train_classifier(TRAIN_ROWS[:12], tmp_path / "expert", tmp_path / "classifier", **options)
    classifier = load_classifier(tmp_path / "classifier")
    assert classifier.predict_proba(TEST_TEXTS).shape == (len(TEST_TEXTS), 3)
    assert find_parent(classifier.checkpoint, None).directory.samefile(tmp_path / "expert")


def test_overwrite_keeps_the_data_and_never_replaces_the_initial_model(trained_bert, tmp_path):
    output_directory = shutil.copytree(trained_bert.directory, tmp_path / "output")
    data_path = shutil.copy(trained_bert.data_path, output_directory)
    options = TRAINING_OPTIONS | {"epochs": 1, "overwrite": True}
    with pytest.raises(RegraftError, match="would replace the input"):
        train_classifier(data_path, output_directory, output_directory, **options)
    train_classifier(data_path, trained_bert.parent, output_directory, **options)
    assert (output_directory / "data.json").read_text() == trained_bert.data_path.read_text()


def test_narrow_model_gets_a_higher_learning_rate_and_more_steps(trained_bert, tmp_path):
    result = train_classifier(TRAIN_ROWS[:100], trained_bert.parent, tmp_path / "output", dtype="float32", device="cpu")
    assert (result.learning_rate, result.steps) == (4e-4, 8 * 6)  # 8 epochs of 95 rows, in batches of 16
