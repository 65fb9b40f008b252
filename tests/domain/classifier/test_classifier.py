import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from fixtures.domain_task import TEST_ROWS, TEST_TEXTS, TRAIN_ROWS, make_low_rank_overlay
from fixtures.tiny_encoders import (
    TRAINING_OPTIONS,
    VOCABULARY,
    compute_reference_logits,
    load_classifier,
    make_classifier,
    make_pair_classifier,
    make_word_tokenizer,
)
from peft import LoraConfig, get_peft_model
from sklearn.metrics import get_scorer
from sklearn.model_selection import cross_val_score
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from regraft import RegraftError, Source, merge, train_classifier
from regraft.data.columns import TextPair

PAIRS = [("w1 good", "bad w2 w3"), ("plain", "w4"), ("w1 w2 w3 w4", "good")]
ENCODER_DECODER_CONFIGS = {
    "bart": {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "scale_embedding": True,
        "init_std": 0.1,
        "bos_token_id": 2,
    },
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0},
}


@pytest.fixture(scope="module")
def pair_classifier(trained_bert, tmp_path_factory):
    return load_classifier(make_pair_classifier(tmp_path_factory.mktemp("pair"), trained_bert.parent))


def copy_with_id2label(trained_bert, directory, id2label):
    config_path = shutil.copytree(trained_bert.directory, directory) / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"id2label": id2label}))
    return directory


def test_logits_match_transformers(trained):
    expected = compute_reference_logits(trained.directory, TEST_TEXTS)
    np.testing.assert_allclose(trained.classifier.logits(TEST_TEXTS), expected, atol=1e-4)


def test_long_text_gets_mean_logits_of_its_windows(trained):
    window_length = trained.classifier.window_tokenizer.max_content_tokens
    windows = ["w1 " * window_length, "w2 " * (window_length - 2) + "good good"]
    expected = compute_reference_logits(trained.directory, windows).mean(0)
    np.testing.assert_allclose(trained.classifier.logits("".join(windows)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [({"num_labels": 1}, "regression"), ({"problem_type": "multi_label_classification"}, "multi-label")],
)
def test_unsupported_head_is_rejected(config, message, trained_bert, tmp_path):
    with pytest.raises(RegraftError, match=message):
        load_classifier(make_classifier(tmp_path, trained_bert.parent, **config))


def test_language_model_is_rejected(trained_bert):
    with pytest.raises(RegraftError, match="not a sequence classifier"):
        load_classifier(trained_bert.parent)


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        Dataset.from_list,
        list,
        iter,
        lambda rows: pd.DataFrame(rows)["text"],
        lambda rows: pd.DataFrame(rows)[["text"]].to_numpy(),
        lambda rows: pd.DataFrame(rows).to_dict("list"),
        lambda rows: Source(table=[{"note": row["text"]} for row in rows], columns={"text": "note"}),
    ],
)
def test_predict_returns_one_label_for_each_table_row(convert, trained_bert):
    assert trained_bert.classifier.predict(convert(TEST_ROWS)) == [row["label"] for row in TEST_ROWS]


def test_predict_handles_single_empty_and_invalid_inputs(trained_bert):
    classifier = trained_bert.classifier
    assert classifier.predict(TEST_ROWS[2]) == classifier.predict(TEST_TEXTS[2]) == "positive"
    assert classifier.predict(pd.DataFrame({"text": []})) == classifier.predict([]) == []
    assert classifier.predict(Path(trained_bert.data_path)) == [row["label"] for row in TRAIN_ROWS]
    for texts in (None, [None], [("a", "b", "c")], {"text": ["a"], "id": [1, 2]}, pd.DataFrame({"text": ["a", None]})):
        with pytest.raises(RegraftError):
            classifier.predict(texts)


def test_sentence_pairs_match_transformers(pair_classifier):
    texts = [*PAIRS, "w1 good"]
    expected = compute_reference_logits(pair_classifier.checkpoint.directory, texts)
    np.testing.assert_allclose(pair_classifier.logits(texts), expected, atol=1e-4)
    np.testing.assert_allclose(pair_classifier.logits({"text": "plain", "text_pair": "w4"}), expected[1], atol=1e-4)
    dataframe = pd.DataFrame(PAIRS, columns=["premise", "hypothesis"])
    np.testing.assert_allclose(pair_classifier.logits(dataframe), expected[:3], atol=1e-4)


def test_long_pair_repeats_its_short_segment_in_every_window(pair_classifier):
    windows = [("w1 " * 20, "good bad"), ("w2 " * 20, "good bad")]
    expected = compute_reference_logits(pair_classifier.checkpoint.directory, windows).mean(0)
    np.testing.assert_allclose(pair_classifier.logits([("w1 " * 20 + "w2 " * 20, "good bad")])[0], expected, atol=1e-4)


@pytest.mark.parametrize(("first_length", "second_length"), [(1, 28), (1, 29), (29, 1), (15, 15), (100, 40), (3, 90)])
def test_pair_windows_fit_the_model_and_cover_both_segments(first_length, second_length, pair_classifier):
    pair = TextPair("w1 " * first_length, "w2 " * second_length)
    [encoded] = pair_classifier.window_tokenizer.encode([pair])
    [truncated] = pair_classifier.window_tokenizer.encode_truncated([pair], max_tokens=100)
    assert max(map(len, encoded.windows)) <= len(truncated) == 32
    for word, length in (("w1", first_length), ("w2", second_length)):
        assert sum(window.count(VOCABULARY.index(word)) for window in encoded.windows) >= length
        assert VOCABULARY.index(word) in truncated


@pytest.mark.parametrize("model_type", ENCODER_DECODER_CONFIGS)
def test_encoder_decoder_classifier_predicts_merges_and_trains(model_type, tmp_path):
    torch.manual_seed(0)
    token_ids = {"pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 0}
    config = AutoConfig.for_model(
        model_type, vocab_size=len(VOCABULARY), num_labels=3, **token_ids, **ENCODER_DECODER_CONFIGS[model_type]
    )
    directory = tmp_path / "classifier"
    AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    make_word_tokenizer("$A [SEP]", "$A [SEP] $B [SEP]").save_pretrained(directory)
    classifier = load_classifier(directory)
    texts = ["bad w0", "w1 [SEP] good", *PAIRS, "good"]  # with one and with two end-of-sequence tokens
    np.testing.assert_allclose(classifier.logits(texts), compute_reference_logits(directory, texts), atol=1e-4)

    overlay = make_low_rank_overlay(classifier)
    merge(directory, overlay, tmp_path / "merged")
    expected = compute_reference_logits(tmp_path / "merged", texts)
    np.testing.assert_allclose(classifier.logits(texts, overlay), expected, atol=1e-3)

    train_classifier(TRAIN_ROWS, directory, tmp_path / "trained", **TRAINING_OPTIONS)
    assert load_classifier(tmp_path / "trained").predict(TEST_TEXTS) == [row["label"] for row in TEST_ROWS]


def test_lora_classifier_matches_peft_and_merges(trained_bert, tmp_path):
    torch.manual_seed(0)
    parent = AutoModelForSequenceClassification.from_pretrained(trained_bert.parent, num_labels=3)
    lora_config = LoraConfig(
        task_type="SEQ_CLS", target_modules=["query", "value"], modules_to_save=["pooler"], init_lora_weights=False
    )
    peft_model = get_peft_model(parent, lora_config).eval()
    peft_model.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        expected = peft_model(
            **AutoTokenizer.from_pretrained(trained_bert.parent)("good w0", return_tensors="pt")
        ).logits
    classifier = load_classifier(tmp_path / "adapter")
    np.testing.assert_allclose(classifier.logits(["good w0"]), expected, atol=1e-4)

    overlay = make_low_rank_overlay(classifier)
    merge(tmp_path / "adapter", overlay, tmp_path / "merged")
    actual = load_classifier(tmp_path / "merged").logits(TEST_TEXTS)
    np.testing.assert_allclose(actual, classifier.logits(TEST_TEXTS, overlay), atol=1e-4)


@pytest.mark.parametrize("keys", [("1", "2", "3"), ("-1", "0", "1"), ("0", "2", "10")])
def test_id2label_keys_are_read_in_numeric_order(keys, trained_bert, tmp_path):
    id2label = dict(zip(keys, trained_bert.classifier.labels, strict=True))
    classifier = load_classifier(copy_with_id2label(trained_bert, tmp_path / "copy", dict(reversed(id2label.items()))))
    assert classifier.predict(TEST_TEXTS) == [row["label"] for row in TEST_ROWS]


def test_inverted_id2label_is_rejected(trained_bert, tmp_path):
    with pytest.raises(RegraftError):
        load_classifier(copy_with_id2label(trained_bert, tmp_path / "copy", {"a": 0, "b": 1, "c": 2}))


@pytest.mark.parametrize("class_names", [["a", "b", "c"], ["c", "a", "b"]])
def test_classifier_works_in_sklearn_scorers(class_names, trained_bert, tmp_path):
    classifier = load_classifier(copy_with_id2label(trained_bert, tmp_path / "copy", dict(enumerate(class_names))))
    true_classes = np.arange(len(TEST_TEXTS)) % 3
    true_classes[0] = 1
    labels = np.array(class_names)[true_classes]
    assert get_scorer("accuracy")(classifier, TEST_TEXTS, labels) == classifier.score(TEST_TEXTS, labels) == 29 / 30
    assert cross_val_score(classifier, pd.DataFrame(TEST_ROWS), labels, cv=3).mean() == pytest.approx(29 / 30)

    estimator = classifier if class_names == sorted(class_names) else classifier.to_sklearn()
    expected = np.log(classifier.predict_proba(TEST_TEXTS)[np.arange(len(TEST_TEXTS)), true_classes]).mean()
    assert get_scorer("neg_log_loss")(estimator, TEST_TEXTS, labels) == pytest.approx(expected, rel=1e-4)
    assert get_scorer("roc_auc_ovr")(estimator, TEST_TEXTS, labels) > 0.9
