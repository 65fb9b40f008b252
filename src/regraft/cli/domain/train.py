"""`regraft domain train`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from regraft.cli.domain.options import LabelColumn, TextColumn, TextPairColumn
from regraft.cli.options import FileOptions, Json, Overwrite, TrainingFlags
from regraft.cli.printing import print_json, print_report
lazy from regraft.domain.classifier.labels import format_labels
lazy from regraft.domain.classifier.training import train_classifier
lazy from regraft.report.training import describe_training


def run(
    training_options: TrainingFlags,
    files: FileOptions,
    data: Annotated[str, Argument(help="Labelled texts: a file, a corpus directory or a hub data set.")],
    model: Annotated[str, Option(help="The pretrained model to fine-tune.")],
    output: Annotated[Path, Option(help="The directory for the classifier. An interrupted run resumes.")],
    embeddings: Annotated[
        Literal["frozen", "trained"], Option(help="Whether the embedding block is trained.")
    ] = "frozen",
    text_column: TextColumn = None,
    text_pair_column: TextPairColumn = None,
    label_column: LabelColumn = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Fine-tune a pretrained model into a classifier."""
    source = files.to_source(data, text=text_column, text_pair=text_pair_column, label=label_column)
    result = train_classifier(source, model, output, overwrite=overwrite, embeddings=embeddings, **training_options)
    if as_json:
        print_json({"output": str(output), **result.to_dict(), "labels": result.labels})
    else:
        classes = f"{len(result.labels):,} classes: {format_labels(result.labels)}."
        print_report(classes, describe_training(result), f"Saved. Use it with --classifier {output}")
