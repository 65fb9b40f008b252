"""Options that the domain commands share."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from regraft.cli.options import COLUMN_HELP
from regraft.errors import RegraftError
lazy from regraft.domain.overlay.merge import create_replacement_overlay
lazy from regraft.domain.overlay.model import Overlay
lazy from regraft.models.checkpoint import Checkpoint

ClassifierName = Annotated[str, Option("--classifier", help="A sequence classifier: a hub name or a directory.")]
BaselineName = Annotated[
    str | None, Option("--baseline", help="Another classifier to compare with, such as the one before adaptation.")
]
TextColumn = Annotated[str | None, Option(help=f"The text column, {COLUMN_HELP}")]
TextPairColumn = Annotated[str | None, Option(help="The second text of a sentence pair, such as an NLI hypothesis.")]
LabelColumn = Annotated[str | None, Option(help="The label column, in the syntax of --text-column.")]
LabelMap = Annotated[
    list[str] | None, Option(help="Maps the data's labels to the classifier's classes: bad=LABEL_0,good=LABEL_1.")
]


def parse_label_map(values: list[str] | None) -> dict[str, str]:
    """Parse the comma-separated LABEL=CLASS entries of each --label-map value."""
    label_map: dict[str, str] = {}
    for value in values or []:
        for entry in value.split(","):
            label, separator, class_name = entry.partition("=")
            if not separator:
                raise RegraftError(f"--label-map takes LABEL=CLASS entries, such as bad=LABEL_0, not {entry!r}.")
            if label_map.setdefault(label, class_name) != class_name:
                raise RegraftError(f"--label-map maps the label {label!r} to two classes.")
    return label_map


@dataclass
class OverlayOptions:
    """The options that select a classifier and its overlay."""

    classifier: ClassifierName
    overlay: Annotated[str | None, Option(help="An overlay: a directory or a hub name.")] = None
    replace_embeddings: Annotated[
        bool,
        Option("--replace-embeddings", help="Use the parent's embeddings plus an MLM overlay, as published."),
    ] = False

    def load_overlay(self) -> Overlay | None:
        """Load the overlay, or return None if --overlay is not given."""
        if self.overlay is None:
            if self.replace_embeddings:
                raise RegraftError("--replace-embeddings requires --overlay.")
            return None
        overlay = Overlay.from_pretrained(self.overlay)
        if self.replace_embeddings:
            return create_replacement_overlay(overlay, Checkpoint(self.classifier))
        return overlay
