"""The domain example of `regraft demo`."""

import logging
from importlib.resources import as_file, files

lazy from rich.console import RenderableType

from regraft.cli.proxy.options import EngineOptions
lazy from regraft import Classifier, adapt, evaluate_classifier, explain_overlay
lazy from regraft.data.texts import read_texts
lazy from regraft.report.adaptation import describe_adaptation
lazy from regraft.report.classification import describe_metrics
lazy from regraft.report.words import describe_explanation

logger = logging.getLogger(__name__)

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_ADAPTATION_ROW_COUNT = 300  # the sample is shuffled, and its other rows are the test split
_WORD_COUNT = 6


def run_demo(name: str, engine_options: EngineOptions) -> tuple[dict[str, object], list[RenderableType]]:
    """Adapt the classifier `name` on one split of the sample and score the other. Return the JSON and the report."""
    if name == CLASSIFIER:
        logger.warning("The first run downloads 0.3 GB: DistilBERT, fine-tuned on film reviews.")
    dtype = engine_options.to_config().dtype
    device = engine_options.get_classifier_device()
    classifier = Classifier.from_pretrained(name, dtype, device)
    with as_file(files("regraft") / "samples" / "dishwashers.csv") as sample_path:
        records = list(read_texts(sample_path, "train", labeled=True))
    texts = [record.values[0] for record in records[:_ADAPTATION_ROW_COUNT]]
    test_rows = [record.fields for record in records[_ADAPTATION_ROW_COUNT:]]

    overlay = adapt(classifier, texts, dtype=dtype, device=device)
    summary = evaluate_classifier(classifier, test_rows, overlay).summary()
    report = [
        f"\nThe classifier adapts to {len(texts)} dishwasher reviews without their labels, and is scored on "
        f"{len(test_rows)} others. The reviews are invented and model-labelled.",
        describe_adaptation(overlay.teaching, None),
        "",
        *describe_metrics(summary),
        describe_explanation(explain_overlay(classifier, overlay, texts, _WORD_COUNT)),
    ]
    return {"domain": summary}, report
