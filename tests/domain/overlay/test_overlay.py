import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from fixtures.domain_task import TEST_TEXTS, TRAIN_TEXTS, load_weights, make_low_rank_overlay, train_tiny_classifier
from fixtures.tiny_encoders import (
    TRAINING_OPTIONS,
    compute_reference_logits,
    load_classifier,
    make_classifier,
    make_parent,
)

from regraft import Overlay, RegraftError, adapt, merge
from regraft.domain.classifier.parent import find_parent, load_language_model
from regraft.domain.overlay.merge import create_replacement_overlay
from regraft.models.checkpoint import Checkpoint
from regraft.models.fingerprint import fingerprint_tensors


def test_replacement_gives_parent_embeddings_plus_delta(trained_bert, mlm_overlay, tmp_path):
    unfrozen = train_tiny_classifier(tmp_path / "unfrozen", embeddings="trained")
    embeddings_name = "bert.embeddings.word_embeddings.weight"
    assert not load_weights(unfrozen.directory)[embeddings_name].equal(load_weights(unfrozen.parent)[embeddings_name])
    replacement = create_replacement_overlay(mlm_overlay, Checkpoint(unfrozen.directory))
    merge(unfrozen.directory, replacement, tmp_path / "replaced")
    merge(trained_bert.directory, mlm_overlay, tmp_path / "added")
    actual = load_weights(tmp_path / "replaced")
    for name, expected in load_weights(tmp_path / "added").items():
        if ".embeddings." in name:
            torch.testing.assert_close(actual[name], expected)


def test_each_text_can_have_its_own_overlay(trained_bert, mlm_overlay, tmp_path):
    classifier = trained_bert.classifier
    low_rank_overlay = make_low_rank_overlay(classifier)
    overlays = [None, mlm_overlay, low_rank_overlay, Overlay(low_rank_overlay.metadata)]
    actual = classifier.logits(TEST_TEXTS, [overlays[index % 4] for index in range(len(TEST_TEXTS))])
    for index, overlay in enumerate(overlays):
        np.testing.assert_allclose(actual[index::4], classifier.logits(TEST_TEXTS[index::4], overlay), atol=1e-4)
    merge(trained_bert.directory, low_rank_overlay, tmp_path / "merged")
    np.testing.assert_allclose(actual[2::4], compute_reference_logits(tmp_path / "merged", TEST_TEXTS[2::4]), atol=1e-4)


def test_weights_fingerprint_is_stable_and_independent_of_sharding(trained_bert, tmp_path):
    parent = Checkpoint(trained_bert.parent)
    load_language_model(parent, torch.device("cpu")).save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(Checkpoint(tmp_path).get_weight_files()) > 1
    assert Checkpoint(tmp_path).weights_fingerprint == parent.weights_fingerprint
    assert fingerprint_tensors([("a", torch.arange(6.0).view(2, 3))]) == "cfa2ecd591a3abe248a969404d40eab4"


def test_mlm_overlay_is_compatible_with_any_classifier_of_its_parent(trained_bert, mlm_overlay, tmp_path):
    sibling = load_classifier(make_classifier(tmp_path, trained_bert.parent))
    assert not np.array_equal(sibling.logits(TEST_TEXTS, mlm_overlay), sibling.logits(TEST_TEXTS))


@pytest.mark.parametrize(("model_type", "message"), [("bert", "unrelated"), ("distilbert", "architectures")])
def test_mlm_overlay_is_rejected_by_unrelated_classifier(model_type, message, mlm_overlay, tmp_path):
    directory = make_classifier(tmp_path / "classifier", make_parent(tmp_path / "parent", model_type, seed=1))
    with pytest.raises(RegraftError, match=message):
        load_classifier(directory).predict(TEST_TEXTS, mlm_overlay)


def test_overlay_is_rejected_on_fingerprint_mismatch(trained_bert, mlm_overlay, tmp_path):
    other_parent_metadata = mlm_overlay.metadata.model_copy(update={"parent_fingerprint": "other"})
    with pytest.raises(RegraftError, match="other weights"):
        trained_bert.classifier.predict(TEST_TEXTS, replace(mlm_overlay, metadata=other_parent_metadata))
    sibling = load_classifier(make_classifier(tmp_path, trained_bert.parent))
    with pytest.raises(RegraftError, match="weights or labels differ"):
        sibling.predict(TEST_TEXTS, make_low_rank_overlay(trained_bert.classifier))


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("overlay.safetensors", lambda content: content[:-9], "damaged"),
        ("overlay.safetensors", lambda content: content[:-1] + b"\x07", "damaged"),
        ("regraft.json", lambda content: json.dumps(json.loads(content) | {"version": 99}).encode(), "Upgrade"),
        ("regraft.json", lambda content: content[:20], "read .*regraft.json"),
    ],
)
def test_damaged_or_newer_overlay_is_rejected(file_name, corrupt, message, mlm_overlay, tmp_path):
    mlm_overlay.save_pretrained(tmp_path / "overlay")
    path = tmp_path / "overlay" / file_name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(RegraftError, match=message):
        Overlay.from_pretrained(path.parent)


def test_artifacts_store_no_absolute_path_and_can_move_with_their_parent(tmp_path, monkeypatch):
    directory = tmp_path / "private"
    trained = train_tiny_classifier(directory, epochs=1)
    options = TRAINING_OPTIONS | {"epochs": 1}
    adapt(trained.classifier, TRAIN_TEXTS, "mlm-overlay", **options).save_pretrained(directory / "runs" / "mlm")
    make_low_rank_overlay(trained.classifier).save_pretrained(directory / "bound")
    merge(trained.directory, Overlay.from_pretrained(directory / "bound"), directory / "runs" / "merged")
    for path in directory.rglob("*.*"):
        assert tmp_path.name.encode() not in path.read_bytes(), path

    moved_directory = shutil.move(directory, tmp_path / "moved")
    monkeypatch.setenv("REGRAFT_CACHE", str(tmp_path / "empty-cache"))
    merged = Checkpoint(moved_directory / "runs" / "merged")
    assert find_parent(merged, None).directory.samefile(moved_directory / "parent")
    overlay = Overlay.from_pretrained(moved_directory / "runs" / "mlm")
    assert create_replacement_overlay(overlay, merged).embedding_delta.values.any()


def test_merge_never_replaces_its_inputs(trained_bert, mlm_overlay, tmp_path):
    mlm_overlay.save_pretrained(tmp_path / "overlay")
    overlay = Overlay.from_pretrained(tmp_path / "overlay")
    for output in (tmp_path / "overlay", trained_bert.directory, trained_bert.parent):
        with pytest.raises(RegraftError, match="would replace the input"):
            merge(trained_bert.directory, overlay, output, overwrite=True)
    with pytest.raises(RegraftError, match="contains a model"):
        overlay.save_pretrained(trained_bert.directory, overwrite=True)
