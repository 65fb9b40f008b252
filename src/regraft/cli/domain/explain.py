"""`regraft domain explain`."""

from typing import Annotated

from typer import Argument, Option

from regraft.cli.domain.options import OverlayOptions, TextColumn, TextPairColumn
from regraft.cli.options import Device, Dtype, FileOptions, Html, Json, Overwrite
from regraft.cli.printing import print_json, print_report
from regraft.errors import RegraftError
lazy from regraft.domain.classifier.model import Classifier
lazy from regraft.domain.explanation import explain_overlay
lazy from regraft.report.words import describe_explanation, render_words_page
lazy from regraft.storage.outputs import OutputFile


def run(
    overlay_options: OverlayOptions,
    files: FileOptions,
    texts: Annotated[
        str | None, Argument(help="Domain texts, in whose sentences each word's effect is measured.")
    ] = None,
    top: Annotated[int, Option(help="The number of words to show.")] = 30,
    html: Html = None,
    text_column: TextColumn = None,
    text_pair_column: TextPairColumn = None,
    overwrite: Overwrite = False,
    dtype: Dtype = "auto",
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Show the predictions that an overlay changes, and the words whose deltas have the largest effect."""
    overlay = overlay_options.load_overlay()
    if overlay is None:
        raise RegraftError("domain explain requires --overlay.")
    source = files.to_source(texts, text=text_column, text_pair=text_pair_column) if texts else None
    inputs = [source, overlay_options.classifier, overlay_options.overlay]
    page_output = OutputFile(html, overwrite=overwrite, inputs=inputs) if html else None
    classifier = Classifier.from_pretrained(overlay_options.classifier, dtype, device)
    explanation = explain_overlay(classifier, overlay, source, top)
    if page_output:
        page_output.write_text(render_words_page(explanation))
    if as_json:
        print_json(explanation.to_dict())
    else:
        print_report(describe_explanation(explanation))
