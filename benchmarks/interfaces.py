"""Times one job through the library, the server on loopback and the command line, on one input and on many.

The library and the server are timed after a warm-up. The command's time includes its imports and loading.
"""

import argparse
import json
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from urllib.request import Request, urlopen

from harness import (
    CLASSIFIER_MODEL,
    REGRAFT_COMMAND,
    Timer,
    add_models_argument,
    add_subcommand,
    create_work_directory,
    get_model_flags,
    read_prompts,
    run_in_subprocess,
    run_server,
    run_subcommand,
    sample_texts,
)

from regraft import Classifier, ProxyModel
from regraft.data.writer import write_table

WARMUP_TEXTS = ["Hi"]
REQUEST_TIMEOUT = 3600

type Batches = list[list[str]]


def time_batches(process_texts: Callable[[list[str]], object], batches: Batches, warm_up: bool = True) -> list[float]:
    """Return the seconds of `process_texts` on each batch."""
    if warm_up:
        process_texts(WARMUP_TEXTS)
    seconds = []
    for texts in batches:
        with Timer() as timer:
            process_texts(texts)
        seconds.append(timer.seconds)
    return seconds


def time_library_prediction(classifier: str, batches: Batches) -> list[float]:
    return time_batches(Classifier.from_pretrained(classifier, device="cpu").predict, batches)


def time_library_generation(models: Sequence[str], token_count: int, batches: Batches) -> list[float]:
    model = ProxyModel.from_pretrained(*models, device="cpu")
    return time_batches(partial(model.generate, max_new_tokens=token_count), batches)


def time_server(
    flags: list[str], path: str, create_body: Callable[[list[str]], dict[str, object]], batches: Batches
) -> list[float]:
    with run_server(*REGRAFT_COMMAND, "serve", *flags) as (_, port):

        def post_texts(texts: list[str]) -> None:
            body = json.dumps(create_body(texts)).encode()
            request = Request(f"http://127.0.0.1:{port}{path}", body, {"Content-Type": "application/json"})
            with urlopen(request, timeout=REQUEST_TIMEOUT) as response:
                response.read()

        return time_batches(post_texts, batches)


def time_command(command_arguments: list[str], batches: Batches) -> list[float]:
    """Time a command that takes its input file after `command_arguments`."""

    def run_command(texts: list[str]) -> None:
        with create_work_directory() as directory:
            input_path = directory / "input.csv"
            write_table(input_path, lambda: ({"text": text} for text in texts))
            command = [*REGRAFT_COMMAND, *command_arguments, input_path, "--output", directory / "output.csv"]
            subprocess.run(command, check=True)

    return time_batches(run_command, batches, warm_up=False)


def print_times(batches: Batches, seconds_by_interface: dict[str, list[float]]) -> None:
    for index, texts in enumerate(batches):
        columns = [f"{interface} {seconds[index]:6.2f} s  " for interface, seconds in seconds_by_interface.items()]
        print(f"{len(texts):5} inputs  ", *columns)


def run_classify(arguments: argparse.Namespace) -> None:
    """Classify one text, and then --rows others."""
    texts = sample_texts(arguments.texts, 1 + arguments.rows)
    batches = [texts[:1], texts[1:]]
    flags = ["--classifier", arguments.classifier, "--device", "cpu"]
    seconds_by_interface = {
        "library": run_in_subprocess(time_library_prediction, arguments.classifier, batches),
        "server": time_server(flags, "/classify", lambda texts: {"input": texts}, batches),
        "command": time_command(["domain", "predict", *flags], batches),
    }
    print_times(batches, seconds_by_interface)


def run_generate(arguments: argparse.Namespace) -> None:
    """Continue one prompt, and then --rows others."""
    prompts = read_prompts(arguments.prompts)[-1 - arguments.rows :]
    batches = [prompts[:1], prompts[1:]]
    flags = get_model_flags(arguments.models)
    base, expert, anti_expert = arguments.models
    server_flags = get_model_flags([base, f"steered={expert}", anti_expert])
    body = {"model": "steered", "max_tokens": arguments.tokens, "temperature": 0}
    command_arguments = ["proxy", "generate", *flags, f"--max-new-tokens={arguments.tokens}", "--input"]
    seconds_by_interface = {
        "library": run_in_subprocess(time_library_generation, arguments.models, arguments.tokens, batches),
        "server": time_server(server_flags, "/v1/completions", lambda texts: body | {"prompt": texts}, batches),
        "command": time_command(command_arguments, batches),
    }
    print_times(batches, seconds_by_interface)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    classify = add_subcommand(subparsers, "classify", run_classify)
    classify.add_argument("texts")
    classify.add_argument("--classifier", default=CLASSIFIER_MODEL)
    classify.add_argument("--rows", type=int, default=400)
    generate = add_subcommand(subparsers, "generate", run_generate)
    generate.add_argument("prompts")
    add_models_argument(generate)
    generate.add_argument("--rows", type=int, default=16)
    generate.add_argument("--tokens", type=int, default=16, help="maximum new tokens for each prompt")
    run_subcommand(parser)


if __name__ == "__main__":
    main()
