"""Options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from regraft.cli.groups import ConfigFlags, get_explicit_options
from regraft.training.config import TrainingConfig, TrainingOptions
lazy from regraft.data.source import Source

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output.")]
Html = Annotated[Path | None, Option("--html", "--output", help="Also write a self-contained HTML page.")]
Dtype = Annotated[str, Option(help="auto, float32, bfloat16 or float16.")]
Quantize = Annotated[Literal["int8"] | None, Option(help="Quantize the weights: faster on a CPU, and less exact.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]

TRAINING_FLAG_NAMES = {"learning_rate": ("--learning-rate", "--lr")}
TrainingFlags = Annotated[TrainingOptions, ConfigFlags(TrainingConfig, flag_names=TRAINING_FLAG_NAMES)]

COLUMN_HELP = "if it has no default name. a+b joins two columns; a.0.b selects a nested value."


def unescape_text(text: str) -> str:
    r"""Convert the two-character sequences \n, \t and \\, as a shell passes them, to single characters."""
    return "\\".join(part.replace("\\n", "\n").replace("\\t", "\t") for part in text.split("\\\\"))


@dataclass
class FileOptions:
    """The flags that say how to read an input table."""

    limit: Annotated[int | None, Option(help="Read only the first N rows.")] = None
    header: Annotated[bool, Option(help="With --no-header, the columns are named 1, 2, 3.")] = True
    encoding: Annotated[str | None, Option(help="The encoding of a text file.  [default: utf-8]")] = None
    sheet: Annotated[str | None, Option(help="The sheet of an Excel file.")] = None
    config: Annotated[str | None, Option(help="The configuration of a hub data set.")] = None
    split: Annotated[str | None, Option(help="The split of a hub data set.")] = None

    def to_source(self, location: str, **columns: str | None) -> Source:
        """Return the `Source` for `location`. `columns` gives each role's column, or None for its default."""
        selected_columns = {role: name for role, name in columns.items() if name}
        return Source(location=location, columns=selected_columns, **get_explicit_options(self))
