import json
import os
from types import SimpleNamespace

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import pytest
from fixtures.tiny_models import ReferenceDecoder, load_proxy_model, make_model, make_tokenizer
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def model_paths(tmp_path_factory):
    """A base, an expert with a chat template whose drafts are often accepted, and its anti-expert."""
    directory = tmp_path_factory.mktemp("models")
    return (
        make_model(directory / "base", noise_std=0.01),
        make_model(directory / "expert", noise_std=0.03, tokenizer=make_tokenizer(chat=True)),
        make_model(directory / "anti"),
    )


@pytest.fixture(scope="session")
def model(model_paths):
    return load_proxy_model(*model_paths)


@pytest.fixture(scope="session")
def reference_decoder(model_paths):
    return ReferenceDecoder(*model_paths)


@pytest.fixture(scope="session")
def flags(model_paths):
    base, expert, anti_expert = model_paths
    return ["--base", base, "--expert", expert, "--anti-expert", anti_expert, "--dtype", "float32", "--device", "cpu"]


@pytest.fixture
def cli(capsys):
    from regraft.cli.app import main  # here, so that the CUDA tests run without the server's dependencies

    def run_command(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == status, stderr
        return SimpleNamespace(out=stdout, err=stderr, json=lambda: json.loads(stdout))

    return run_command


@pytest.fixture
def jsonl(tmp_path):
    def write_rows(rows, name="data.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write_rows
