from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
import typer
from pydantic import Field
from typer.testing import CliRunner

from regraft.cli.groups import ConfigFlags, expand_option_groups
from regraft.cli.messages import render_keywords
from regraft.cli.options import FileOptions, Overwrite
from regraft.config import BaseConfig


class ExampleConfig(BaseConfig):
    top_k: int = Field(5, description="Keep this many tokens.")
    mode: Literal["fast", "exact"] | None = None
    stop: tuple[str, ...] = ()
    verbose: bool = False
    cache: bool = True
    label_map: dict[str, str] = Field(default_factory=dict)


@dataclass
class ExampleGroup:
    options: Annotated[dict, ConfigFlags(ExampleConfig, exclude=["label_map"], converters={"stop": tuple})]
    overwrite: Overwrite = False


def invoke_command(*arguments):
    def run(group: ExampleGroup, files: FileOptions, text_column: str = "", expert: str = "") -> None:
        print(group.options)

    app = typer.Typer(rich_markup_mode=None)
    app.command()(expand_option_groups(run))
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_only_passed_flags_reach_command():
    assert invoke_command() == "{}\n"
    actual = invoke_command("--top-k", "0", "--mode", "fast", "--stop", "a", "--stop", "b", "--verbose", "--no-cache")
    assert actual == f"{ {'top_k': 0, 'mode': 'fast', 'stop': ('a', 'b'), 'verbose': True, 'cache': False} }\n"


def test_help_shows_description_and_default():
    help_text = " ".join(invoke_command("--help").split())
    assert "Keep this many tokens. [default: 5]" in help_text
    assert "--label-map" not in help_text


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Lower `top_k`.", "Lower --top-k."),
        ("`overwrite=True` or `header=False`", "--overwrite or --no-header"),
        ('`encoding="cp1252"`', "--encoding cp1252"),
        ('`columns["text"]`', "--text-column"),
        ("`experts`", "--expert"),
        ("`unknown` and `regraft serve`", "`unknown` and `regraft serve`"),
    ],
)
def test_keywords_are_rendered_as_flags(message, expected):
    invoke_command()
    assert render_keywords(message) == expected


def test_error_has_flags_and_no_escape_codes(cli, jsonl, tmp_path):
    path = jsonl([{"words": "a"}], "\x1b[31mred.jsonl")
    error_text = cli("domain", "train", path, "--model", tmp_path, "--output", tmp_path / "output", status=2).err
    assert "Use --text-column" in error_text
    assert "\x1b" not in error_text
    assert error_text.count("\n") == 1
