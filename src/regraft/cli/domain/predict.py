"""`regraft domain predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from regraft.cli.domain.options import OverlayOptions, TextColumn, TextPairColumn
from regraft.cli.options import Device, Dtype, FileOptions, Overwrite, Quantize
from regraft.cli.printing import print_json
lazy from regraft.data.file_job import open_file_job
lazy from regraft.data.texts import read_texts
lazy from regraft.domain.batch_inference import predict_file
lazy from regraft.domain.classifier.model import Classifier
lazy from regraft.domain.inputs import iter_checked_records


def run(
    overlay_options: OverlayOptions,
    files: FileOptions,
    texts: Annotated[str, Argument(help="A file, a corpus directory or a hub data set.")],
    output: Annotated[
        Path | None, Option(help="A file for the input rows with predictions appended. An interrupted run resumes.")
    ] = None,
    text_column: TextColumn = None,
    text_pair_column: TextPairColumn = None,
    overwrite: Overwrite = False,
    dtype: Dtype = "auto",
    device: Device = "auto",
    quantize: Quantize = None,
) -> None:
    """Classify every text in a file. Without --output, rows are written to stdout as JSON Lines."""
    source = files.to_source(texts, text=text_column, text_pair=text_pair_column)
    inputs = [source, overlay_options.classifier, overlay_options.overlay]
    with open_file_job(output, overwrite=overwrite, inputs=inputs) as job:
        for _ in iter_checked_records(job.scan(read_texts(source, "test"))):
            pass  # report an invalid row before the classifier is loaded
        overlay = overlay_options.load_overlay()
        classifier = Classifier.from_pretrained(overlay_options.classifier, dtype, device, quantize)
        job.finish(predict_file(classifier, overlay, source, job), print_json)
