"""A base sharded across two gloo ranks on the loopback interface gives the results of one process."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from fixtures.checkpoints import CPU
from fixtures.tiny_models import PROMPTS, make_model

from regraft import ProxyModel, RegraftError
from regraft.models.checkpoint import Checkpoint

RANK_SCRIPT = """
import json, os, sys
from pathlib import Path
import torch
from regraft import ProxyModel
from regraft.cli.app import main
from regraft.models.checkpoint import Checkpoint

model_paths, tied_path, prompts, command = json.loads(sys.argv[1])
options = {"dtype": "float32", "device": "cpu", "tensor_parallel": True}
model = ProxyModel.from_pretrained(*model_paths, **options)
base = Checkpoint(model_paths[0]).load(torch.float32, torch.device("cpu"), tensor_parallel=True)
results = {
    "shard_shape": base.model.layers[0].mlp.up_proj.weight.to_local().shape,
    "greedy": [completion.token_ids for completion in model.generate(prompts, max_new_tokens=8)],
    "unseeded": model.generate(prompts[0], temperature=2.0, min_new_tokens=8, max_new_tokens=8).token_ids,
    "logprobs": ProxyModel.from_pretrained(tied_path, **options).score(prompts[0], " the lazy dog").token_logprobs,
}
Path(__file__).with_name(f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
main(command)
"""


def test_two_ranks_match_one_process(model_paths, reference_decoder, flags, jsonl, tmp_path):
    tied_path = make_model(tmp_path / "tied", "qwen2", tie_word_embeddings=True, vocab_size=301)
    input_path = jsonl([{"prompt": prompt} for prompt in PROMPTS])
    output_path = tmp_path / "output.jsonl"
    command = ["proxy", "generate", *flags, "--tensor-parallel", "--max-new-tokens", "8"]
    command += ["--input", str(input_path), "--output", str(output_path)]
    script_path = tmp_path / "script.py"
    script_path.write_text(RANK_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    process = subprocess.run(
        [*launcher, script_path, json.dumps([model_paths, tied_path, PROMPTS, command])],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert "without drafting" not in process.stderr  # The paged runner passed its check against the stock model.

    results = json.loads((tmp_path / "rank0.json").read_text())
    assert results == json.loads((tmp_path / "rank1.json").read_text())
    assert results["shard_shape"] == [32, 32]
    assert results["greedy"] == [reference_decoder.generate(prompt, 8) for prompt in PROMPTS]
    options = {"dtype": "float32", "device": "cpu"}
    expected_score = ProxyModel.from_pretrained(tied_path, **options).score(PROMPTS[0], " the lazy dog")
    assert results["logprobs"] == pytest.approx(expected_score.token_logprobs, abs=1e-4)
    expected_completions = ProxyModel.from_pretrained(*model_paths, **options).generate(PROMPTS, max_new_tokens=8)
    actual_texts = [json.loads(line)["completion"] for line in output_path.read_text().split("\n") if line]
    assert actual_texts == [completion.text for completion in expected_completions]


@pytest.mark.parametrize(
    ("model_type", "world_size", "device", "message"),
    [
        ("llama", 1, CPU, "torchrun"),
        ("gpt2", 2, CPU, "no tensor-parallel plan for gpt2"),
        ("llama", 4, CPU, "divides num_key_value_heads=2"),
        ("llama", 2, torch.device("cuda:7"), "not cuda:7"),
    ],
)
def test_unsupported_sharding_is_refused(model_type, world_size, device, message, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    with pytest.raises(RegraftError, match=message):
        Checkpoint(make_model(tmp_path, model_type)).load(torch.float32, device, tensor_parallel=True)
