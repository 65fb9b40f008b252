"""How experts and anti-experts are resolved and checked."""

import shutil
from unittest.mock import Mock

import pytest
import torch
from fixtures.tiny_models import ReferenceDecoder, load_proxy_model, load_reference_model, make_model, make_tokenizer
from peft import LoraConfig, PeftModel, get_peft_model

from regraft import RegraftError
from regraft.devices import capabilities
from regraft.models.checkpoint import Checkpoint
from regraft.models.names import create_reference
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.metadata import ExpertMetadata


@pytest.fixture
def forbid_loading(monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", Mock(side_effect=AssertionError("weights were loaded")))


def save_adapter(directory, parent, is_trained):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=not is_trained)
    get_peft_model(load_reference_model(parent), config).save_pretrained(directory)
    return directory


def test_tokenizer_mismatch_names_tokens(model_paths, tmp_path, forbid_loading):
    expert = make_model(tmp_path, tokenizer=make_tokenizer(["zebra zoo zigzag puzzle jazz quiz fizzy waltz " * 3]))
    with pytest.raises(RegraftError, match=r"differ in \d+ tokens \(id 260 is '.+' and '.+'"):
        load_proxy_model(model_paths[0], expert, model_paths[2])


def test_parent_is_read_from_model_card(model_paths, tmp_path):
    with pytest.raises(RegraftError, match="`anti_expert`"):
        Ensemble.from_names(model_paths[0], model_paths[1])
    expert = shutil.copytree(model_paths[1], tmp_path / "expert")
    (expert / "README.md").write_text(f"---\nbase_model: {model_paths[2]}\n---\n")
    assert Ensemble.from_names(model_paths[0], expert).pairs[0].anti_expert.name == model_paths[2]


def test_expert_moved_with_its_parent_finds_it(model_paths, tmp_path):
    expert = shutil.copytree(model_paths[1], tmp_path / "old" / "expert")
    parent = Checkpoint(shutil.copytree(model_paths[2], tmp_path / "old" / "parent"))
    reference = create_reference(parent.resolved_name, expert)
    ExpertMetadata(parent=reference, parent_fingerprint=parent.weights_fingerprint).save(expert)
    new_directory = (tmp_path / "old").rename(tmp_path / "new")
    ensemble = Ensemble.from_names(model_paths[0], new_directory / "expert")
    assert ensemble.pairs[0].anti_expert.directory.samefile(new_directory / "parent")


def test_adapter_is_merged_into_given_anti_expert(model_paths, tmp_path):
    base, _, recorded_parent = model_paths
    adapter = save_adapter(tmp_path / "adapter", recorded_parent, is_trained=True)
    anti_expert = make_model(tmp_path / "anti", seed=5)
    expert_model = PeftModel.from_pretrained(load_reference_model(anti_expert), adapter)
    expected = ReferenceDecoder(base, expert_model, anti_expert).generate("Why?", 8)
    assert load_proxy_model(base, adapter, anti_expert).generate("Why?", max_new_tokens=8).token_ids == expected


def test_expert_equal_to_anti_expert_is_rejected(model_paths, tmp_path, forbid_loading):
    base, _, parent = model_paths
    copy = shutil.copytree(parent, tmp_path / "copy")
    for expert in (parent, copy, save_adapter(tmp_path / "adapter", parent, is_trained=False)):
        with pytest.raises(RegraftError, match="same weights and prompt"):
            load_proxy_model(base, expert, parent)


def test_equal_weights_may_steer_by_different_prompts(model_paths):
    base, _, parent = model_paths
    model = load_proxy_model(base, parent, parent, template={"expert": "Be kind. {prompt}"})
    assert model.score([{"role": "user", "content": "Hi"}], "a") != model.score(
        [{"role": "user", "content": "Hi"}], "a", alpha=0
    )
    with pytest.raises(RegraftError, match="same weights and prompt"):
        model.generate("Hi")


def test_insufficient_memory_is_reported_before_loading(model_paths, monkeypatch, forbid_loading):
    monkeypatch.setattr(capabilities, "get_free_memory", lambda device: 1000)
    with pytest.raises(RegraftError, match="Not enough memory"):
        load_proxy_model(*model_paths)
