"""Revisions, offline use and hub errors, against a cache directory that the tests build."""

import shutil
from unittest.mock import Mock

import pytest
import torch
from fixtures.checkpoints import CPU, assert_same_logits, save_adapter, update_json
from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from transformers import AutoModelForCausalLM

from regraft import RegraftError
from regraft.models import hub
from regraft.models.checkpoint import Checkpoint


@pytest.fixture
def cache_snapshot(tmp_path, monkeypatch):
    """Go offline. Return a function that caches a sharded model as transformers does: without its README.md."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository_directory = tmp_path / "hub" / "models--owner--model"

    def save_snapshot(source_directory, revision, commit_hash, uncached_file="README.md"):
        directory = repository_directory / "snapshots" / commit_hash
        model = AutoModelForCausalLM.from_pretrained(source_directory, use_kernels=False)
        model.save_pretrained(directory, max_shard_size="60KB")
        (repository_directory / "refs").mkdir(exist_ok=True)
        (repository_directory / "refs" / revision).write_text(commit_hash)
        file_names = [uncached_file, *(path.name for path in directory.iterdir())]
        entries = dict.fromkeys(file_names, TreeCacheEntry(size=1, blob_id="0" * 40))
        write_tree_cache(str(repository_directory), commit_hash, entries)
        return model

    return save_snapshot


def test_sharded_model_cached_by_transformers_loads_offline(cache_snapshot, model_paths):
    expected = cache_snapshot(model_paths[0], "main", "a" * 40)
    checkpoint = Checkpoint("owner/model")
    assert len(checkpoint.get_weight_files()) > 1
    assert checkpoint.weights_fingerprint == Checkpoint(model_paths[0]).weights_fingerprint
    assert_same_logits(checkpoint.load(torch.float32, CPU), expected)


def test_missing_shard_is_named(cache_snapshot, model_paths):
    cache_snapshot(model_paths[0], "main", "a" * 40)
    shard_path = Checkpoint("owner/model").get_weight_files()[-1]
    shard_path.unlink()
    with pytest.raises(RegraftError, match=f"lacks {shard_path.name}"):
        Checkpoint("owner/model").load(torch.float32, CPU)


def test_cached_snapshot_without_its_chat_template_is_refused(cache_snapshot, model_paths):
    cache_snapshot(model_paths[0], "main", "a" * 40, uncached_file="chat_template.jinja")
    with pytest.raises(RegraftError, match=r"missing \(chat_template\.jinja\)"):
        Checkpoint("owner/model")


def test_revision_selects_the_weights_and_is_kept_in_the_name(cache_snapshot, model_paths):
    cache_snapshot(model_paths[0], "main", "a" * 40)
    expected = cache_snapshot(model_paths[2], "v2", "b" * 40)
    for checkpoint in (Checkpoint("owner/model@v2"), Checkpoint("owner/model", revision="v2")):
        assert checkpoint.resolved_name == "owner/model@v2"
        assert_same_logits(checkpoint.load(torch.float32, CPU), expected)


def test_commit_hash_resolves_offline(cache_snapshot, model_paths):
    cache_snapshot(model_paths[0], "main", "a" * 40)
    assert Checkpoint("owner/model", revision="a" * 40).directory.name == "a" * 40


def test_adapter_uses_the_revision_in_its_config(cache_snapshot, model_paths, tmp_path):
    cache_snapshot(model_paths[0], "main", "a" * 40)
    expected = save_adapter(tmp_path / "adapter", cache_snapshot(model_paths[2], "v2", "b" * 40))
    update_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="owner/model", revision="v2")
    checkpoint = Checkpoint(tmp_path / "adapter")
    assert checkpoint.declared_parent == "owner/model@v2"
    assert_same_logits(checkpoint.load(torch.float32, CPU), expected)


def test_directory_name_may_contain_an_at_sign_but_takes_no_revision(model_paths, tmp_path):
    directory = shutil.copytree(model_paths[0], tmp_path / "model@step100")
    assert Checkpoint(directory).directory == directory
    with pytest.raises(RegraftError, match="`revision` applies to hub models only"):
        Checkpoint(directory, revision="main")


def test_conflicting_revisions_are_refused():
    with pytest.raises(RegraftError, match="only one revision"):
        Checkpoint("owner/model@v1", revision="v2")


@pytest.mark.parametrize(
    ("error_class", "message"),
    [
        (GatedRepoError, "is gated.*hf auth login"),
        (RepositoryNotFoundError, "not found.*hf auth login"),
        (RevisionNotFoundError, "no branch, tag or commit 'v2'"),
    ],
)
def test_hub_error_names_the_cause(error_class, message, monkeypatch):
    monkeypatch.setattr(hub, "snapshot_download", Mock(side_effect=error_class("denied", response=Mock(headers={}))))
    with pytest.raises(RegraftError, match=message):
        Checkpoint("owner/model@v2")
