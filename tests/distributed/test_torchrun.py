"""Two gloo ranks on the loopback interface give the results of one process."""

import json
import random
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from fixtures.tiny_encoders import CLASS_KEYWORDS, UNSEEN_WORDS, make_parent, make_rows
from safetensors.torch import load_file

from regraft.distributed import collectives
from regraft.storage.result_cache import ResultCache

# One launch runs every command, since the imports take longer than the commands do.
RUN_COMMANDS = """
import json, sys
from regraft.cli.app import main
for command in json.loads(sys.argv[1]):
    try:
        main(command)
    except SystemExit as exit_request:
        if exit_request.code:
            raise
"""

# Rank 1 is killed after it commits its fourth result.
KILL_SECOND_RANK = """
import itertools, os, signal
from regraft.storage import result_cache
result_cache.COMMIT_INTERVAL_SECONDS = 0
original_put = result_cache.ResultCache.put
call_numbers = itertools.count(1)
def put_and_kill(*arguments):
    original_put(*arguments)
    if os.environ["RANK"] == "1" and next(call_numbers) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
result_cache.ResultCache.put = put_and_kill
"""

# Rank 0 has two batches, each of which uses one weight. Rank 1 has none, and no rank uses the third weight.
CHECK_UNEVEN_GRADIENTS = """
import os, torch
from regraft.training.data_parallel import GradientAccumulator
weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(3)]
loss_functions = [lambda: 2 * weights[0].sum(), lambda: 3 * weights[1].sum()]
GradientAccumulator(weights).accumulate(loss_functions if os.environ["RANK"] == "0" else [])
assert [weight.grad for weight in weights] == [2, 3, None]
"""


def run_two_ranks(script, commands, directory):
    script_path = directory / "script.py"
    script_path.write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    encoded_commands = json.dumps([list(map(str, command)) for command in commands])
    return subprocess.run([*launcher, script_path, encoded_commands], capture_output=True, text=True, timeout=300)


def create_target_rows(row_count):
    """Return texts of five sentences. Each has two unseen words of its class, and a keyword that is often wrong."""
    rng = random.Random(0)
    keywords = list(CLASS_KEYWORDS.values())

    def create_sentence(class_index):
        keyword = keywords[class_index] if rng.random() < 0.55 else rng.choice(keywords)
        return " ".join(["w0", *rng.choices(UNSEEN_WORDS[6 * class_index : 6 * class_index + 6], k=2), keyword])

    return [{"text": "\n".join(create_sentence(index % 3) for _ in range(5))} for index in range(row_count)]


def test_cpu_tensors_use_gloo_on_machine_with_gpus(monkeypatch):
    init_process_group = Mock()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "init_process_group", init_process_group)
    collectives.initialize_process_group()
    backends = torch.distributed.BackendConfig(init_process_group.call_args.args[0]).get_device_backend_map()
    assert backends == {"cpu": "gloo", "cuda": "nccl"}


def test_file_job_resumes_after_rank_is_killed(cli, flags, jsonl, tmp_path, monkeypatch):
    questions = jsonl([{"question": f"What is {index} and {index**3}?"} for index in range(21)])
    command = ["proxy", "chat", *flags, "--input", questions, "--max-new-tokens", 8, "--output"]
    expected_path = tmp_path / "expected.csv"
    resumed_path = tmp_path / "resumed.csv"
    cli(*command, expected_path)
    assert run_two_ranks(KILL_SECOND_RANK + RUN_COMMANDS, [[*command, resumed_path]], tmp_path).returncode
    assert not resumed_path.exists()
    original_put = ResultCache.put
    put_calls = []
    monkeypatch.setattr(ResultCache, "put", lambda *arguments: put_calls.append(original_put(*arguments)))
    cli(*command, resumed_path)
    assert 6 <= len(put_calls) <= 17
    assert resumed_path.read_bytes() == expected_path.read_bytes()


def test_two_ranks_match_one_process(cli, flags, model_paths, jsonl, tmp_path):
    rows = [{"question": f"What is {index} and {index**3}?", "answer": index % 3} for index in range(21)]
    questions = jsonl(rows, "questions.jsonl")
    texts = jsonl(make_rows(121), "texts.jsonl")
    target_texts = jsonl(create_target_rows(300), "target.jsonl")
    parent = make_parent(tmp_path / "parent", "modernbert")  # it has no dropout, which differs between ranks
    training = ["--dtype", "float32", "--batch-tokens", 100, "--lr", 0.003, "--validation", 5, "--epochs", 2, "--json"]

    def create_commands(directory):
        classifier = ["--classifier", directory / "classifier"]
        adapt = ["domain", "adapt", *classifier, *training]
        return [
            ["proxy", "chat", *flags, "--input", questions, "--output", directory / "chat.csv", "--max-new-tokens", 8],
            ["proxy", "eval", questions, *flags, "--protocol", "final", "--json"],
            ["proxy", "train", questions, "--model", model_paths[2], "--output", directory / "expert", *training],
            ["domain", "train", texts, "--model", parent, "--output", directory / "classifier", *training],
            ["domain", "eval", texts, *classifier, "--dtype", "float32", "--json"],
            ["domain", "predict", texts, *classifier, "--dtype", "float32", "--output", directory / "labels.json"],
            [*adapt, texts, "--output", directory / "mlm", "--method", "mlm-overlay"],
            [*adapt, target_texts, "--output", directory / "self_trained", "--teacher", "none"],
        ]

    def parse_reports(stdout):
        names = ["proxy_eval", "proxy_train", "domain_train", "domain_eval", "mlm", "self_training"]
        return dict(zip(names, [json.loads(line) for line in stdout.splitlines() if line.startswith("{")], strict=True))

    def read_predictions(directory):
        return [row["prediction"] for row in json.loads((directory / "labels.json").read_text())]

    single_directory = tmp_path / "single"
    parallel_directory = tmp_path / "parallel"
    process = run_two_ranks(CHECK_UNEVEN_GRADIENTS + RUN_COMMANDS, create_commands(parallel_directory), tmp_path)
    assert process.returncode == 0, process.stderr
    actual = parse_reports(process.stdout)
    (tmp_path / "cache").rename(tmp_path / "parallel_cache")
    expected = parse_reports("".join(cli(*command).out for command in create_commands(single_directory)))

    assert (parallel_directory / "chat.csv").read_bytes() == (single_directory / "chat.csv").read_bytes()
    for name in ("proxy_eval", "domain_eval"):
        assert actual[name] == expected[name]
    for name in ("proxy_train", "domain_train"):
        assert actual[name]["loss_after"] == pytest.approx(expected[name]["loss_after"], rel=1e-3)
    assert actual["mlm"]["perplexity"]["after"] < actual["mlm"]["perplexity"]["before"]
    assert actual["self_training"]["shares"] == pytest.approx(expected["self_training"]["shares"], abs=0.02)
    assert not actual["self_training"]["declined"]
    weights = [
        load_file(directory / "expert/model.safetensors") for directory in (parallel_directory, single_directory)
    ]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)
    assert read_predictions(parallel_directory) == read_predictions(single_directory)
    assert not list(parallel_directory.glob(".*"))
