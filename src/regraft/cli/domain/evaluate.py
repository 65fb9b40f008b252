"""`regraft domain eval`."""

from typing import Annotated

from typer import Argument, Option

from regraft.cli.domain.options import (
    BaselineName,
    LabelColumn,
    LabelMap,
    OverlayOptions,
    TextColumn,
    TextPairColumn,
    parse_label_map,
)
from regraft.cli.options import Device, Dtype, FileOptions, Json, Quantize
from regraft.cli.printing import print_json, print_report
lazy from regraft.domain.classifier.model import Classifier
lazy from regraft.domain.evaluation import evaluate_classifier
lazy from regraft.report.classification import describe_confusion, describe_metrics


def run(
    overlay_options: OverlayOptions,
    files: FileOptions,
    data: Annotated[str, Argument(help="Labelled texts: a file, a corpus directory or a hub data set.")],
    baseline: BaselineName = None,
    exclude_seen: Annotated[
        bool, Option("--exclude-seen", help="Skip the rows that a classifier or the overlay was trained on.")
    ] = False,
    label_map: LabelMap = None,
    text_column: TextColumn = None,
    text_pair_column: TextPairColumn = None,
    label_column: LabelColumn = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
    quantize: Quantize = None,
    as_json: Json = False,
) -> None:
    """Measure a classifier's accuracy, with and without an overlay or against a baseline classifier."""
    parsed_label_map = parse_label_map(label_map)
    source = files.to_source(data, text=text_column, text_pair=text_pair_column, label=label_column)
    overlay = overlay_options.load_overlay()
    classifier = Classifier.from_pretrained(overlay_options.classifier, dtype, device, quantize)
    baseline_classifier = Classifier.from_pretrained(baseline, dtype, device, quantize) if baseline else None
    evaluation = evaluate_classifier(
        classifier, source, overlay, parsed_label_map, baseline=baseline_classifier, exclude_seen=exclude_seen
    )
    summary = evaluation.summary()
    if as_json:
        print_json(summary)
    else:
        print_report(*describe_metrics(summary, baseline is not None), describe_confusion(summary))
