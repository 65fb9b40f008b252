"""References between artifacts contain no absolute path, and resolve after the files have moved."""

import shutil

import pytest

from regraft.models.checkpoint import Checkpoint
from regraft.models.names import create_reference, resolve_reference


@pytest.fixture
def parent(model_paths, tmp_path):
    return Checkpoint(shutil.copytree(model_paths[0], tmp_path / "project" / "models" / "parent"))


@pytest.fixture
def reference(parent, tmp_path):
    return create_reference(parent.resolved_name, tmp_path / "project" / "expert", parent.weights_fingerprint)


def test_reference_resolves_after_moving_with_the_parent(reference, tmp_path):
    assert reference == "../models/parent"
    moved_directory = (tmp_path / "project").rename(tmp_path / "moved")
    assert resolve_reference(reference, moved_directory / "expert") == str(moved_directory / "models" / "parent")


def test_artifact_moved_alone_finds_its_parent_by_fingerprint(parent, reference, model_paths, tmp_path):
    artifact_directory = tmp_path / "elsewhere" / "expert"
    fingerprint = parent.weights_fingerprint
    assert resolve_reference(reference, artifact_directory, fingerprint) == parent.resolved_name
    shutil.copytree(model_paths[2], tmp_path / "elsewhere" / "models" / "parent")  # Other weights at the same path.
    assert Checkpoint.from_reference(reference, artifact_directory, fingerprint).resolved_name == parent.resolved_name


def test_released_absolute_path_resolves_unchanged_or_to_a_sibling_directory(parent, tmp_path):
    assert resolve_reference(parent.resolved_name, tmp_path / "expert") == parent.resolved_name
    artifact_directory = parent.directory.with_name("expert")
    actual = resolve_reference(str(tmp_path / "deleted" / "parent"), artifact_directory, parent.weights_fingerprint)
    assert actual == parent.resolved_name


def test_hub_name_is_stored_unchanged(tmp_path):
    assert create_reference("owner/model@v2", tmp_path) == "owner/model@v2"
    assert resolve_reference("owner/model@v2", tmp_path) == "owner/model@v2"


def test_reference_spells_out_neither_a_root_path_nor_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    assert create_reference("/private/client/parent", tmp_path / "expert") == "../parent"
    assert create_reference(str(tmp_path / "alice" / "client" / "parent"), tmp_path / "expert") == "../parent"


def test_unwritable_cache_directory_only_logs_a_warning(parent, tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_CACHE", str(parent.directory / "config.json"))
    assert create_reference(parent.resolved_name, tmp_path / "expert", "fingerprint") == "../project/models/parent"
