"""`regraft domain audit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from regraft.cli.domain.options import (
    BaselineName,
    LabelMap,
    OverlayOptions,
    TextColumn,
    TextPairColumn,
    parse_label_map,
)
from regraft.cli.options import Device, Dtype, FileOptions, Json, Overwrite
from regraft.cli.printing import print_json, print_report
from regraft.errors import RegraftError
lazy from regraft.data.writer import TableOutput
lazy from regraft.domain.audit import audit_overlay, read_sheet
lazy from regraft.domain.classifier.model import Classifier
lazy from regraft.report.classification import describe_audit_result, describe_audit_sheet


def run(
    overlay_options: OverlayOptions,
    files: FileOptions,
    texts: Annotated[str, Argument(help="Unlabelled texts: a file, a corpus directory or a hub data set.")],
    output: Annotated[Path | None, Option(help="Write a sample of texts to label, as in to_label.csv.")] = None,
    count: Annotated[int, Option(min=1, help="The number of texts in the sample.")] = 50,
    seed: Annotated[int, Option(help="The seed of the sample.")] = 0,
    labeled: Annotated[str | None, Option(help="The sample with its labels filled in. Prints the gain.")] = None,
    baseline: BaselineName = None,
    label_map: LabelMap = None,
    text_column: TextColumn = None,
    text_pair_column: TextPairColumn = None,
    overwrite: Overwrite = False,
    dtype: Dtype = "auto",
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Measure an overlay's gain by labelling a sample of the predictions that it changes."""
    if (output is None) == (labeled is None):
        raise RegraftError("Pass either --output to write a sample, or --labeled to score a labelled one.")
    if overlay_options.overlay is None and baseline is None:
        raise RegraftError("domain audit requires --overlay or --baseline.")
    parsed_label_map = parse_label_map(label_map)
    source = files.to_source(texts, text=text_column, text_pair=text_pair_column)
    inputs = [source, overlay_options.classifier, overlay_options.overlay, baseline]
    sheet_output = TableOutput(output, overwrite=overwrite, inputs=inputs) if output else None
    if labeled is not None:
        read_sheet(labeled)  # report an unreadable sheet before any inference

    overlay = overlay_options.load_overlay()
    classifier = Classifier.from_pretrained(overlay_options.classifier, dtype, device)
    baseline_classifier = Classifier.from_pretrained(baseline, dtype, device) if baseline else None
    audit = audit_overlay(classifier, source, overlay, baseline=baseline_classifier, label_map=parsed_label_map)
    if sheet_output:
        rows = audit.create_sheet(count, seed)
        if rows:
            sheet_output.write_rows(lambda: rows)
        report = describe_audit_sheet(audit, len(rows), sheet_output.path)
        summary: dict[str, object] = {
            "output": str(output) if rows else None,
            "texts": audit.text_count,
            "disagreements": audit.disagreement_count,
            "rows": len(rows),
        }
    else:
        result = audit.estimate_gain(labeled or "")
        report = describe_audit_result(result)
        summary = result.to_dict()
    if as_json:
        print_json(summary)
    else:
        print_report(report)
