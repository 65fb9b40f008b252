"""Files and JSON keys of released versions stay readable and unchanged. See data/released/README.md."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from regraft import Classifier, Overlay, ProxyModel, calibrate

RELEASED_DIRECTORY = Path(__file__).parent / "data" / "released"
EXPECTED = json.loads((RELEASED_DIRECTORY / "expected.json").read_text())
JSON_KEYS = json.loads((RELEASED_DIRECTORY / "json_keys.json").read_text())
CPU_OPTIONS = {"dtype": "float32", "device": "cpu"}


@pytest.fixture(autouse=True)
def released_files(tmp_path, monkeypatch):
    directory = shutil.copytree(RELEASED_DIRECTORY, tmp_path / "released")
    for path in directory.rglob("*.json"):
        path.write_text(path.read_text().replace("/srv/regraft", directory.as_posix()))
    monkeypatch.chdir(directory)


def iter_key_paths(value, prefix=""):
    if isinstance(value, dict):
        for key, child in value.items():
            yield prefix + key
            yield from iter_key_paths(child, f"{prefix}{key}.")
    elif isinstance(value, list):
        for child in value:
            yield from iter_key_paths(child, prefix)


@pytest.mark.parametrize("name", EXPECTED["probabilities"])
def test_released_classifier_and_overlays_give_recorded_probabilities(name):
    classifier = Classifier.from_pretrained("classifier-1", **CPU_OPTIONS)
    overlay = Overlay.from_pretrained(name) if name.startswith("overlay") else None
    actual = classifier.predict_proba(EXPECTED["texts"], overlay)
    np.testing.assert_allclose(actual, EXPECTED["probabilities"][name], atol=1e-5)


@pytest.mark.parametrize("name", ["overlay-1", "overlay-2", "overlay-2-mlm"])
def test_released_overlay_keeps_tensors_and_metadata_when_saved_again(name):
    Overlay.from_pretrained(name).save_pretrained("copy")
    original = json.loads(Path(name, "regraft.json").read_text())
    saved = json.loads(Path("copy", "regraft.json").read_text())
    assert saved["tensors_fingerprint"] == original["tensors_fingerprint"]
    assert set(iter_key_paths(original)) <= set(iter_key_paths(saved))


@pytest.mark.parametrize("name", EXPECTED["experts"])
def test_released_expert_gives_recorded_tokens_and_logprobs(name):
    model = ProxyModel.from_pretrained("base", name, **CPU_OPTIONS)
    messages = [{"role": "user", "content": "What is 7?"}]
    expected = EXPECTED["experts"][name]
    assert model.chat(messages, max_new_tokens=8).token_ids == expected["token_ids"]
    assert model.score(messages, "It is 7.").token_logprobs == pytest.approx(expected["token_logprobs"], abs=1e-4)


def test_released_expert_calibrates_on_its_held_out_file():
    assert calibrate(ProxyModel.from_pretrained("base", "expert-1", **CPU_OPTIONS)).rows == 4


@pytest.mark.parametrize("command", JSON_KEYS)
def test_json_output_keeps_released_keys(command, cli):
    output = cli(*shlex.split(command), "--json", "--dtype", "float32", "--device", "cpu").json()
    assert set(JSON_KEYS[command]) - set(iter_key_paths(output)) == set()
