"""Measures the quality of steered answers on E2E, NL2Bash and GSM8K, with regraft's default commands.

    python benchmarks/proxy_quality.py DATA_DIRECTORY --work-directory runs/quality --quantize int8

DATA_DIRECTORY holds TASK/train.jsonl and TASK/test.jsonl, with the fields "question" and "answer". Nothing is chosen on
the test rows, and no answer is executed. Each finished step is saved in the work directory, and training and evaluation
resume by themselves, so the same command continues an interrupted run. The time of a resumed training run covers only
its last part, and peak memory is the host's, not a GPU's.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from regraft import EngineConfig, Source, evaluate
from regraft.proxy.ensemble import Ensemble
from regraft.storage.atomic import write_text
from regraft.storage.hashing import hash_file, hash_values

TASK_METRICS = {"e2e": "chrf", "nl2bash": "chrf", "gsm8k": "number"}
TASK_SHOTS = {"e2e": 5, "nl2bash": 5, "gsm8k": 3}

type Result = dict[str, Any]


class TaskBenchmark:
    """The training and evaluation steps of one task, each cached under a hash of its inputs."""

    def __init__(self, task: str, arguments: argparse.Namespace) -> None:
        self.task = task
        self.arguments = arguments
        self.train_path = arguments.data_directory / task / "train.jsonl"
        self.test_path = arguments.data_directory / task / "test.jsonl"
        self.directory = arguments.work_directory / task

    def train(self, model: str, *flags: object, row_count: int | None = None) -> Result:
        """Run `regraft proxy train` in a new process. Return its JSON, with its time and peak memory."""
        row_count = row_count or self.arguments.train_rows
        flags = ("--model", model, *flags, *(("--limit", row_count) if row_count else ()))
        key = hash_values(hash_file(self.train_path), flags)
        output = self.directory / f"model-{key}"
        command = [sys.executable, "-m", "regraft", "proxy", "train", self.train_path, "--output", output, *flags]

        def run_command() -> Result:
            start_time = time.perf_counter()
            with subprocess.Popen([*map(str, command), "--overwrite", "--json"], stdout=subprocess.PIPE) as process:
                stdout = process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"Training failed: {' '.join(map(str, command))}")
            peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            return json.loads(stdout) | {"seconds": time.perf_counter() - start_time, "peak_bytes": peak_bytes}

        return self._get_or_run(f"train-{key}", run_command) | {"output": str(output)}

    def train_with_base(self, base: str, row_count: int | None = None) -> Result:
        """Train and calibrate an expert as `regraft proxy train --base` does by default."""
        quantize_flags = ("--quantize", self.arguments.quantize) if self.arguments.quantize else ()
        return self.train(self.arguments.model, "--base", base, *quantize_flags, row_count=row_count)

    def evaluate(self, base: str, expert: Result, alpha: float | None = None, **options: Any) -> Result:
        """Return the summary of `evaluate` on the test rows."""
        options = {"metric": TASK_METRICS[self.task], "shots": TASK_SHOTS[self.task]} | options
        options["max_new_tokens"] = self.arguments.max_new_tokens
        source = Source(location=str(self.test_path), limit=self.arguments.test_rows)
        hardware = EngineConfig(quantize=self.arguments.quantize)
        key = hash_values(
            hash_file(self.test_path), source.limit, base, expert["output"], alpha, hardware.quantize, options
        )

        def run_evaluation() -> Result:
            ensemble = Ensemble.from_names(base, expert["output"], alpha=alpha)
            return dict(evaluate(ensemble, source, hardware=hardware, **options).summary())

        return self._get_or_run(f"eval-{key}", run_evaluation)

    def _get_or_run(self, name: str, run_step: Callable[[], Result]) -> Result:
        path = self.directory / f"{name}.json"
        if not path.exists():
            write_text(path, json.dumps(run_step(), indent=2))
        return json.loads(path.read_text(encoding="utf-8"))


def print_table(title: str, headings: list[str], rows: list[list[object]]) -> None:
    """Print a Markdown table."""
    print(f"\n### {title}\n")
    for cells in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def format_score(summary: Result, system: str) -> str:
    """Format a system's score with its 95% interval."""
    scale = 100 if "accuracy" in summary else 1
    score, low, high = (scale * value for value in (summary["score"][system], *summary["interval"][system]))
    return f"{score:.1f} ({low:.1f} to {high:.1f})"


def format_comparison(summary: Result, system: str) -> str:
    """Format the paired comparison of the proxy with `system`."""
    comparison = summary["proxy_against"][system]
    if comparison["p_value"] is None:
        return f"not tested: {summary['seen_rows']} test prompts are in the training data"
    if "accuracy" in summary:
        return f"{comparison['wins']} wins, {comparison['losses']} losses, p = {comparison['p_value']:.2g}"
    low, high = comparison["interval"]
    return f"{comparison['difference']:+.1f} ({low:+.1f} to {high:+.1f}), p = {comparison['p_value']:.2g}"


def report_scores(benchmark: TaskBenchmark) -> None:
    """Compare the default proxy with prompting, with the small model alone, and with the published formula."""
    base = benchmark.arguments.base
    expert = benchmark.train_with_base(base)
    # An expert trained against a base is weak alone, so the baselines use a conventionally fine-tuned one.
    plain_expert = benchmark.train(benchmark.arguments.model)
    default = benchmark.evaluate(base, expert)
    published = benchmark.evaluate(base, plain_expert, alpha=1.0, shots=0)
    zero_shot = benchmark.evaluate(base, expert, shots=0)
    uncalibrated = benchmark.evaluate(base, expert, alpha=1.0, shots=0)
    # A reference is loaded like a base, so with `quantize` this copy of the plain expert is quantized.
    against_plain = benchmark.evaluate(base, expert, reference=plain_expert["output"])
    rows: list[list[object]] = [
        [label, format_score(summary, system), format_comparison(summary, system) if is_compared else ""]
        for label, summary, system, is_compared in [
            ("base", default, "base", True),
            (f"base, {default['shots']}-shot", default, "base_few_shot", True),
            ("the proxy's expert alone", default, "expert", True),
            ("plain expert alone", published, "expert", False),
            ("plain expert alone, at the base's precision", against_plain, "reference", True),
            ("plain expert, alpha = 1 (as published)", published, "proxy", False),
            ("the proxy's expert, alpha = 1", uncalibrated, "proxy", False),
            (f"proxy without examples, weights {zero_shot['weights']}", zero_shot, "proxy", False),
            (f"proxy, {default['proxy_shots']} examples, weights {default['weights']}", default, "proxy", False),
        ]
    ]
    title = f"{benchmark.task}: {expert['train_rows']:,} training rows, {default['rows']:,} test rows"
    print_table(title, ["system", f"{default['metric']} (95% interval)", "the proxy against it"], rows)


def report_learning_curve(benchmark: TaskBenchmark) -> None:
    """Report the loss on the test references against the number of training rows."""
    base = benchmark.arguments.base
    rows: list[list[object]] = []
    for row_count in [*benchmark.arguments.curve_rows, None]:
        expert = benchmark.train_with_base(base, row_count)
        losses = benchmark.evaluate(base, expert, metric="loss")["score"]
        rows.append([expert["train_rows"], *(f"{losses[system]:.3f}" for system in ("base_few_shot", "proxy"))])
    print_table(f"{benchmark.task}: loss per test token", ["training rows", "few-shot base", "proxy"], rows)


def report_ceiling(benchmark: TaskBenchmark) -> None:
    """Compare the proxy with a LoRA adapter of the base, trained on the same rows."""
    base = benchmark.arguments.ceiling_base or benchmark.arguments.base
    expert = benchmark.train_with_base(base)
    adapter = benchmark.train(base, "--lora", benchmark.arguments.lora_rank)
    summary = benchmark.evaluate(base, expert, reference=adapter["output"])
    rows: list[list[object]] = [["base", format_score(summary, "base"), "", ""]]
    for label, system, run in [("proxy", "proxy", expert), ("LoRA of the base", "reference", adapter)]:
        rows.append(
            [label, format_score(summary, system), f"{run['seconds']:,.0f} s", f"{run['peak_bytes'] / 1e9:.1f} GB"]
        )
    print_table(
        f"{benchmark.task}: against a LoRA of {base}", ["system", summary["metric"], "training", "memory"], rows
    )
    if summary["gap_closed"] is None:
        print("\nThe LoRA is no better than the base.")
        return
    interval = summary["gap_closed_interval"]
    bounds = f"95% interval {interval[0]:.0%} to {interval[1]:.0%}" if interval else "no interval"
    print(f"\nThe proxy closes {summary['gap_closed']:.0%} of the gap ({bounds}).")


def main() -> None:
    """Run the benchmark and print its tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--work-directory", type=Path, required=True)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-1.7B")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="the parent of the experts")
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--tasks", nargs="+", choices=TASK_METRICS, default=list(TASK_METRICS))
    parser.add_argument("--train-rows", type=int, help="by default, all")
    parser.add_argument("--test-rows", type=int, default=200)
    parser.add_argument("--curve-rows", type=int, nargs="*", default=[250, 1000], help="smaller training sets")
    parser.add_argument("--max-new-tokens", type=int)
    parser.add_argument("--ceiling-task", choices=TASK_METRICS, default="e2e")
    parser.add_argument("--ceiling-base", help="a smaller base for the LoRA comparison; by default, --base")
    parser.add_argument("--lora-rank", type=int, default=16)
    arguments = parser.parse_args()
    for task in arguments.tasks:
        benchmark = TaskBenchmark(task, arguments)
        report_scores(benchmark)
        if TASK_METRICS[task] == "chrf":
            report_learning_curve(benchmark)
        if task == arguments.ceiling_task:
            report_ceiling(benchmark)


if __name__ == "__main__":
    main()
