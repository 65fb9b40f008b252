import shutil

import numpy as np
import pytest
import torch
from fixtures.domain_task import MLM_METHODS, TEST_TEXTS, TRAIN_TEXTS, load_weights
from fixtures.tiny_encoders import (
    TRAINING_OPTIONS,
    UNSEEN_WORDS,
    VOCABULARY,
    compute_reference_logits,
    load_classifier,
    make_classifier,
)
from hypothesis import given
from hypothesis import strategies as st

from regraft import Overlay, RegraftError, adapt, merge
from regraft.domain.classifier.parent import load_language_model
from regraft.domain.mlm import mask_tokens, train_embeddings
from regraft.models.checkpoint import Checkpoint
from regraft.training.config import TrainingConfig

CPU = torch.device("cpu")


def train_on_parent(parent, method, work_directory, **options):
    """Return the language model after training, and the overlay."""
    checkpoint = Checkpoint(parent)
    model = load_language_model(checkpoint, CPU)
    config = TrainingConfig(**TRAINING_OPTIONS | options)
    overlay, _ = train_embeddings(checkpoint, model, TRAIN_TEXTS, method, config, work_directory, work_directory)
    return model, overlay


@pytest.fixture(scope="module")
def sparse_overlay(trained_bert, tmp_path_factory):
    _, overlay = train_on_parent(trained_bert.parent, "mlm-overlay", tmp_path_factory.mktemp("work"))
    return overlay


@pytest.mark.parametrize("method", MLM_METHODS)
def test_overlay_lowers_perplexity_and_round_trips(trained, method, tmp_path):
    classifier = trained.classifier
    baseline_logits = classifier.logits(TEST_TEXTS)
    overlay = adapt(classifier, TRAIN_TEXTS, method=method, validation=40, **TRAINING_OPTIONS)
    assert overlay.perplexity["after"] < 0.8 * overlay.perplexity["before"]
    adapted_logits = classifier.logits(TEST_TEXTS, overlay)
    assert abs(adapted_logits - baseline_logits).max() > 1e-3
    assert np.array_equal(classifier.logits(TEST_TEXTS), baseline_logits)

    overlay.save_pretrained(tmp_path / "overlay")
    loaded_overlay = Overlay.from_pretrained(tmp_path / "overlay")
    assert np.array_equal(classifier.logits(TEST_TEXTS, loaded_overlay), adapted_logits)
    merge(trained.directory, loaded_overlay, tmp_path / "merged")
    np.testing.assert_allclose(compute_reference_logits(tmp_path / "merged", TEST_TEXTS), adapted_logits, atol=1e-4)


@pytest.mark.parametrize("method", MLM_METHODS)
def test_training_changes_only_the_embedding_block(trained_bert, method, tmp_path):
    model, _ = train_on_parent(trained_bert.parent, method, tmp_path)
    before = load_weights(trained_bert.parent)
    after = model.state_dict()
    changed_names = {name for name in before.keys() & after.keys() if not before[name].equal(after[name])}
    assert all(".embeddings." in name for name in changed_names)
    assert bool(changed_names) == (method == "mlm-embeddings")


def test_weight_decay_shrinks_the_delta_and_not_the_embeddings(trained_bert, sparse_overlay, tmp_path):
    model, decayed = train_on_parent(trained_bert.parent, "mlm-overlay", tmp_path, weight_decay=100)
    assert 0 < decayed.embedding_delta.values.norm() < 0.3 * sparse_overlay.embedding_delta.values.norm()
    expected = load_weights(trained_bert.parent)["bert.embeddings.word_embeddings.weight"]
    assert model.get_input_embeddings().weight.equal(expected)


def test_unseen_tokens_have_no_delta(sparse_overlay):
    deltas = sparse_overlay.embedding_delta.lookup(torch.arange(len(VOCABULARY)))
    changed_words = {word for word, delta in zip(VOCABULARY, deltas, strict=True) if delta.any()}
    assert "good" in changed_words
    assert changed_words.isdisjoint(UNSEEN_WORDS)


def test_overlay_perplexity_equals_that_of_merged_embeddings(trained_bert, sparse_overlay, tmp_path):
    merged_directory = shutil.copytree(trained_bert.parent, tmp_path / "merged")
    model = load_language_model(Checkpoint(trained_bert.parent), CPU)
    model.get_input_embeddings().weight.data += sparse_overlay.embedding_delta.lookup(torch.arange(len(VOCABULARY)))
    model.save_pretrained(merged_directory)
    _, retrained = train_on_parent(merged_directory, "mlm-embeddings", tmp_path, epochs=1)
    assert retrained.perplexity["before"] == pytest.approx(sparse_overlay.perplexity["after"], rel=1e-4)


@given(st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=5))
def test_every_maskable_row_gets_a_target(maskable_rows):
    is_maskable = torch.tensor(maskable_rows)
    input_ids = torch.full(is_maskable.shape, 7)
    corrupted_ids, loss_mask = mask_tokens(input_ids, is_maskable, mask_token_id=4, vocab_size=40)
    assert loss_mask.any(1).equal(is_maskable.any(1))
    assert not (loss_mask & ~is_maskable).any()
    assert corrupted_ids[~loss_mask].equal(input_ids[~loss_mask])


def test_parent_with_a_language_head_is_required(trained_bert, tmp_path):
    classifier = load_classifier(make_classifier(tmp_path / "classifier", trained_bert.parent))
    headless_directory = shutil.copytree(trained_bert.parent, tmp_path / "headless")
    load_language_model(Checkpoint(trained_bert.parent), CPU).bert.save_pretrained(headless_directory)
    cases = [(None, "`model`"), (trained_bert.directory, "no trained language head"), (headless_directory, "lacks")]
    for model, message in cases:
        with pytest.raises(RegraftError, match=message):
            adapt(classifier, TRAIN_TEXTS, method="mlm-overlay", model=model)
