import shutil

import pytest

from regraft import train_expert


@pytest.fixture(scope="package")
def training_directory(model_paths, tmp_path_factory):
    """Holds an expert that always answers "So 2 it is.\\n#### 5", and the cache directory of its training."""
    directory = tmp_path_factory.mktemp("trained")
    rows = [{"question": f"What is {number}?", "answer": "So 2 it is.\n#### 5"} for number in range(44)]
    options = {"epochs": 10, "learning_rate": 0.02, "batch_tokens": 160, "validation": 8, "dtype": "float32"}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("REGRAFT_CACHE", str(directory / "cache"))
        train_expert(rows, model_paths[2], directory / "expert", shots=2, **options)
    return directory


@pytest.fixture
def expert(training_directory, tmp_path, isolated_cache):
    """A copy of the expert in another directory, on the machine that trained it."""
    shutil.copytree(training_directory / "cache", tmp_path / "cache", dirs_exist_ok=True)
    return shutil.copytree(training_directory / "expert", tmp_path / "moved" / "expert")


@pytest.fixture
def expert_flags(model_paths, expert):
    return ["--base", model_paths[0], "--expert", expert, "--dtype", "float32", "--max-new-tokens", 20]
