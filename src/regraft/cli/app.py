"""The `regraft` command."""

import logging
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated
lazy from importlib import metadata

import typer

from regraft.api_client import log_api_usage
from regraft.cli.groups import expand_option_groups
from regraft.cli.messages import StderrHandler, print_message
from regraft.distributed.env import is_main_process
from regraft.errors import RegraftError

_MODULE_NAMES = {"eval": "evaluate"}


def _create_group(package: str, commands: Iterable[str], help_text: str | None = None) -> typer.Typer:
    """Return a command group. Each command is the function `run` of the module of that name in `package`."""
    group = typer.Typer(
        help=help_text,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in commands:
        module_name = f"{package}.{_MODULE_NAMES.get(command, command)}"
        group.command(command)(expand_option_groups(import_module(module_name).run))
    return group


app = _create_group("regraft.cli", ["demo", "serve"])
app.add_typer(
    _create_group(
        "regraft.cli.proxy",
        ["generate", "chat", "train", "calibrate", "eval", "explain"],
        "Steer a large language model with a small tuned one.",
    ),
    name="proxy",
)
app.add_typer(
    _create_group(
        "regraft.cli.domain",
        ["train", "adapt", "predict", "eval", "audit", "explain", "merge", "study"],
        "Adapt a classifier to a new domain through its embeddings.",
    ),
    name="domain",
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(metadata.version("regraft"))
        raise typer.Exit


@app.callback()
def _configure_output(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors to stderr.")] = False,
) -> None:
    """Adapt a model without retraining it: train a small piece apart, graft it on."""
    if not is_main_process():
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        quiet = True
    os.environ.setdefault("TQDM_DELAY", "1e9" if quiet else "2")  # seconds before other libraries show a progress bar
    logger = logging.getLogger("regraft")
    logger.handlers = [StderrHandler()]
    logger.propagate = False
    logger.setLevel(logging.WARNING if quiet else logging.INFO)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. A user's error is printed without a traceback, and the exit status is 2."""
    try:
        with log_api_usage():
            app(arguments, prog_name="regraft")
    except (RegraftError, OSError) as error:
        print_message(f"Error: {error}")
        sys.exit(2)
