"""What the benchmarks share: default models, input sampling, timers, memory probes and process isolation."""

import argparse
import multiprocessing
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self
from unittest.mock import patch
from urllib.request import urlopen

import psutil
import torch
import transformers

from regraft.data.columns import PROMPT
from regraft.data.reader import read_records
from regraft.data.texts import read_texts
from regraft.devices.capabilities import resolve_dtype
from regraft.kernels.cpu_linear import NativeLinear

BASE_MODEL = "HuggingFaceTB/SmolLM2-1.7B"
EXPERT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANTI_EXPERT_MODEL = "HuggingFaceTB/SmolLM2-135M"
PROXY_MODELS = (BASE_MODEL, EXPERT_MODEL, ANTI_EXPERT_MODEL)
TUNED_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # the base after real fine-tuning
CLASSIFIER_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

REGRAFT_COMMAND = (sys.executable, "-m", "regraft", "--quiet")
TESTS_DIRECTORY = Path(__file__).parents[1] / "tests"  # its `fixtures` package creates tiny random models

_CPU_FEATURES = ("amx_bf16", "avx512_bf16", "avx512_f", "avx2", "neon")
_SERVER_START_TIMEOUT = 600
_SERVER_STOP_TIMEOUT = 30


class Timer:
    """Measures the wall time of a `with` block, as `seconds`."""

    def __enter__(self) -> Self:
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start


class PeakMemory:
    """Measures how far resident memory rises above its level at the start of a `with` block, as `added_bytes`."""

    def __enter__(self) -> Self:
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        self._initial_bytes = psutil.Process().memory_info().rss
        return self

    def __exit__(self, *_: object) -> None:
        self.added_bytes = get_peak_memory() - self._initial_bytes


def get_peak_memory() -> int:
    """Return this process's peak resident bytes. It needs Linux."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def describe_machine() -> str:
    """Return the CPU, its best vector extension, the thread count and the library versions."""
    features = torch.cpu.get_capabilities()
    best_feature = next((name for name in _CPU_FEATURES if features.get(name)), "")
    return (
        f"{features.get('cpu_name')} ({best_feature}), {torch.get_num_threads()} of {os.cpu_count()} cores, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def measure_memory_bandwidth() -> float:
    """Return the bytes a second at which the CPU sums 1 GiB, in the best of five runs."""
    buffer = torch.ones(1 << 28)
    return buffer.nbytes / min(timeit.repeat(buffer.sum, number=1, repeat=5))


def measure_flops(dtype: str) -> float:
    """Return the FLOP/s of a 2,048-wide matrix product in `dtype` on the CPU, in the best of five runs."""
    size = 2048
    matrix = torch.randn(size, size, dtype=resolve_dtype(dtype, torch.device("cpu")))
    layer = NativeLinear(matrix, None, matrix.dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: layer(matrix), number=1, repeat=5))


def read_prompts(location: str) -> list[str]:
    """Return the prompts of a file or a hub data set."""
    return [record.values[0] for record in read_records(location, [PROMPT], "test")]


def sample_prompts(locations: Sequence[str], count: int) -> list[str]:
    """Return a random sample that takes one prompt from each file in turn. A larger `count` only extends it."""
    shuffled_lists = [random.Random(0).sample(prompts, len(prompts)) for prompts in map(read_prompts, locations)]
    prompts = [prompt for group in zip(*shuffled_lists, strict=False) for prompt in group]
    if len(prompts) < count:
        raise SystemExit(f"{count} prompts are needed, but an even sample of these files has only {len(prompts)}.")
    return prompts[:count]


def sample_texts(location: str, count: int) -> list[str]:
    """Return a seeded random sample of a classifier's input texts."""
    texts = [record.values[0] for record in read_texts(location, "train")]
    return random.Random(0).sample(texts, count)


def add_models_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--models BASE EXPERT ANTI_EXPERT`."""
    parser.add_argument("--models", nargs=3, default=PROXY_MODELS, metavar=("BASE", "EXPERT", "ANTI_EXPERT"))


def get_model_flags(models: Sequence[str]) -> list[str]:
    """Return regraft's command-line flags for a base, an expert and an anti-expert on the CPU."""
    base, expert, anti_expert = models
    return ["--base", base, "--expert", expert, "--anti-expert", anti_expert, "--device", "cpu"]


def add_subcommand(
    subparsers: argparse._SubParsersAction, name: str, run: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    """Add a subcommand whose help text is the docstring of `run`, and return its parser."""
    parser = subparsers.add_parser(name, help=run.__doc__.splitlines()[0], description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def run_subcommand(parser: argparse.ArgumentParser) -> None:
    """Parse the command line, print the machine's description and run the chosen subcommand."""
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(describe_machine())
    arguments.run(arguments)


def run_in_subprocess[**P, R](function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `function` in a new process, so that no heap, cache or weights of an earlier measurement affect it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args, **kwargs).result()


@contextmanager
def create_work_directory() -> Iterator[Path]:
    """Yield a temporary directory that also holds regraft's cache, so that no stored result is reused or left over."""
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, REGRAFT_CACHE=f"{directory}/cache"):
        yield Path(directory)


@contextmanager
def run_server(*command: str) -> Iterator[tuple[subprocess.Popen, int]]:
    """Start `command` on a free loopback port, wait until /health responds, and yield the process and the port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=sys.stderr) as process:
        try:
            deadline = time.monotonic() + _SERVER_START_TIMEOUT
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"The server did not start: {' '.join(command)}")
                time.sleep(0.5)
            yield process, port
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SERVER_STOP_TIMEOUT)
            process.kill()


def _is_healthy(port: int) -> bool:
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False
