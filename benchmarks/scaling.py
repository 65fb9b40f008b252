"""Measures how time and peak memory grow with the size of the input. Imports count in neither."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from harness import (
    TESTS_DIRECTORY,
    PeakMemory,
    Timer,
    add_models_argument,
    add_subcommand,
    create_work_directory,
    get_model_flags,
    run_in_subprocess,
    run_subcommand,
)

from regraft import ProxyModel
from regraft.cli.app import main as run_regraft
from regraft.data.writer import write_table
from regraft.devices.allocator import release_freed_memory

sys.path.append(str(TESTS_DIRECTORY))
from fixtures.tiny_encoders import CLASS_KEYWORDS, make_classifier, make_parent, make_rows
from fixtures.tiny_models import make_model

WARMUP_SIZE = 20

type Rows = list[dict[str, str]]


@dataclass(frozen=True)
class CommandCase:
    """A command, and an input whose size varies."""

    name: str
    size: int
    create_rows: Callable[[int], Rows]
    arguments: list[str]  # the input's path follows them
    input_name: str = "input.csv"
    output_name: str | None = None


def create_question_rows(row_count: int) -> Rows:
    return [{"question": f"What is {index} + 1?", "answer": str(index + 1)} for index in range(row_count)]


def create_class_rows(class_count: int) -> Rows:
    return [row | {"label": f"c{index // 2}"} for index, row in enumerate(make_rows(2 * class_count))]


def create_long_text_rows(character_count: int) -> Rows:
    return [{"text": "good " * (character_count // 5)}]


def create_long_cell_rows(character_count: int) -> Rows:
    return [{"text": "good", "note": "x" * character_count}]


def create_cases(directory: Path) -> list[CommandCase]:
    """Save tiny random models in `directory`, and return the cases that use them."""
    parent = make_parent(directory / "parent")
    classifier = make_classifier(directory / "classifier", parent, id2label=dict(enumerate(CLASS_KEYWORDS)))
    base = make_model(directory / "base")
    expert = make_model(directory / "expert", noise_std=0.03)
    proxy_flags = [*get_model_flags([base, expert, base]), "--max-new-tokens", "4"]
    predict = ["domain", "predict", "--classifier", classifier, "--device", "cpu"]
    domain_eval = ["domain", "eval", "--classifier", classifier, "--device", "cpu"]
    domain_train = ["domain", "train", "--model", parent, "--device", "cpu"]
    generate = ["proxy", "generate", *proxy_flags, "--input"]
    proxy_eval = ["proxy", "eval", *proxy_flags]
    proxy_train = ["proxy", "train", "--model", base, "--device", "cpu"]
    return [
        CommandCase("predict, CSV rows", 3000, make_rows, predict, output_name="output.csv"),
        CommandCase("predict, Excel rows", 1000, make_rows, predict, "input.xlsx", "output.xlsx"),
        CommandCase("predict, text characters", 100_000, create_long_text_rows, predict, output_name="output.csv"),
        CommandCase("predict, cell characters", 1_600_000, create_long_cell_rows, predict, output_name="output.jsonl"),
        CommandCase("domain eval, rows", 3000, make_rows, domain_eval, "input.parquet"),
        CommandCase("domain train, classes", 1000, create_class_rows, domain_train, output_name="output"),
        CommandCase("proxy generate, prompts", 200, create_question_rows, generate, "input.jsonl", "output.jsonl"),
        CommandCase("proxy eval, questions", 50, create_question_rows, proxy_eval, "input.jsonl"),
        CommandCase("proxy train, examples", 2000, create_question_rows, proxy_train, "input.jsonl", "output"),
    ]


def measure_command(case: CommandCase, size: int) -> str:
    """Run the command in this process on an input of `size`, and return its time and peak memory as text."""
    rows = case.create_rows(size)
    with create_work_directory() as directory, open(os.devnull, "w") as null_file:
        input_path = directory / case.input_name
        write_table(input_path, lambda: iter(rows))
        output_flags = ["--output", str(directory / case.output_name)] if case.output_name else []
        release_freed_memory()
        with PeakMemory() as memory, Timer() as timer, redirect_stdout(null_file):
            try:
                run_regraft(["--quiet", *case.arguments, str(input_path), *output_flags])
            except SystemExit as error:
                if error.code:
                    raise
    return f"{size:>12,}: {timer.seconds:5.1f} s {memory.added_bytes / 1e6:4.0f} MB"


def run_commands(arguments: argparse.Namespace) -> None:
    """Run commands at a typical input size and at ten times that.

    The models are tiny and random, so what grows is regraft's own work.
    """
    with create_work_directory() as directory:
        for case in create_cases(directory):
            measure_command(case, WARMUP_SIZE)
            size = max(WARMUP_SIZE, round(arguments.scale * case.size))
            print(f"{case.name:<26}", measure_command(case, size), measure_command(case, 10 * size))


def measure_prompt(models: Sequence[str], token_count: int) -> tuple[float, int]:
    """Return the seconds and the added peak bytes of one request."""
    model = ProxyModel.from_pretrained(*models, device="cpu")
    model.generate("Hi", max_new_tokens=2)
    prompt = " the" * token_count
    with PeakMemory() as memory, Timer() as timer:
        model.generate(prompt, max_new_tokens=2)
    return timer.seconds, memory.added_bytes


def run_prompt_length(arguments: argparse.Namespace) -> None:
    """Run one request for each prompt length, in a new process."""
    for token_count in arguments.lengths:
        seconds, added_bytes = run_in_subprocess(measure_prompt, arguments.models, token_count)
        kilobytes_per_token = added_bytes / token_count / 1e3
        print(
            f"{token_count:6} tokens: {seconds:5.1f} s {added_bytes / 1e6:5.0f} MB, {kilobytes_per_token:.0f} kB each"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    commands = add_subcommand(subparsers, "commands", run_commands)
    commands.add_argument("--scale", type=float, default=1.0, help="multiplies every input size")
    prompt_length = add_subcommand(subparsers, "prompt-length", run_prompt_length)
    add_models_argument(prompt_length)
    prompt_length.add_argument("--lengths", type=int, nargs="+", default=[1000, 2000, 4000])
    run_subcommand(parser)


if __name__ == "__main__":
    main()
