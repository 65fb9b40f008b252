"""`regraft domain adapt`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from regraft.cli.domain.options import (
    ClassifierName,
    LabelColumn,
    LabelMap,
    TextColumn,
    TextPairColumn,
    parse_label_map,
)
from regraft.cli.groups import ConfigFlags
from regraft.cli.options import TRAINING_FLAG_NAMES, FileOptions, Json, Overwrite
from regraft.cli.printing import print_json, print_report
from regraft.domain.self_training.config import (
    DEFAULT_TEACHER,
    DEFAULT_TEACHER_MEGABYTES,
    AdaptConfig,
    AdaptOptions,
    Method,
)
from regraft.errors import RegraftError
lazy from regraft.domain.adapt import adapt, adapt_all
lazy from regraft.domain.classifier.loading import list_model_inputs
lazy from regraft.domain.classifier.model import Classifier
lazy from regraft.domain.inputs import iter_texts
lazy from regraft.domain.self_training.report import SelfTrainingReport
lazy from regraft.report.adaptation import describe_adaptation
lazy from regraft.storage.outputs import OutputDirectory

_TEACHER_HELP = (
    "A sentence encoder, an NLI model, a language model, an OpenAI-compatible URL, or none. Repeatable. Texts leave "
    f"this machine only for a URL.  [default: {DEFAULT_TEACHER}, a download of {DEFAULT_TEACHER_MEGABYTES} MB]"
)


def parse_class_prior(value: str) -> dict[str, float] | list[float]:
    """Parse comma-separated proportions, each with a class name or all without."""
    entries = [entry.rpartition("=") for entry in value.split(",")]
    names = [name.strip() for name, _, _ in entries]
    try:
        proportions = [float(number.strip().removesuffix("%")) for _, _, number in entries]
    except ValueError:
        proportions = []
    has_invalid_names = any(names) and (not all(names) or len(set(names)) < len(names))
    if not proportions or has_invalid_names:
        raise RegraftError("--class-prior takes one proportion for each class, as in negative=0.2,positive=0.8.")
    return dict(zip(names, proportions, strict=True)) if any(names) else proportions


def parse_label_descriptions(values: list[str]) -> dict[str, str]:
    """Parse the NAME=TEXT value of each --label-description."""
    descriptions = {}
    for value in values:
        name, separator, description = value.partition("=")
        if not separator:
            raise RegraftError(f"--label-description takes NAME=TEXT, such as LABEL_0=negative, not {value!r}.")
        descriptions[name] = description
    return descriptions


_ADAPT_FLAGS = ConfigFlags(
    AdaptConfig,
    exclude=("method", "label_map"),
    flag_names={**TRAINING_FLAG_NAMES, "label_descriptions": ("--label-description",)},
    metavars={"label_descriptions": "NAME=TEXT"},
    types={"class_prior": str, "label_descriptions": list[str], "feature_cache": Path},
    converters={"class_prior": parse_class_prior, "label_descriptions": parse_label_descriptions},
)


def run(
    options: Annotated[AdaptOptions, _ADAPT_FLAGS],
    files: FileOptions,
    texts: Annotated[str, Argument(help="Texts of the new domain. No labels are read.")],
    classifier: ClassifierName,
    output: Annotated[Path, Option(help="The overlay's directory. An interrupted run resumes.")],
    teacher: Annotated[list[str] | None, Option(help=_TEACHER_HELP, metavar="MODEL|URL|none")] = None,
    labeled: Annotated[str | None, Option(help="A file with some labeled texts of the new domain.")] = None,
    method: Annotated[Method, Option(help="Self-training, or a language modeling method.")] = "self-train",
    train: Annotated[
        Literal["overlay", "all"], Option(help="With all, every weight is trained, and the output is a classifier.")
    ] = "overlay",
    model: Annotated[str | None, Option(help="For an MLM method: the classifier's parent, if it records none.")] = None,
    label_map: LabelMap = None,
    text_column: TextColumn = None,
    text_pair_column: TextPairColumn = None,
    label_column: LabelColumn = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Adapt a classifier to unlabeled texts."""
    options["label_map"] = parse_label_map(label_map)
    config = AdaptConfig.from_options(method, **options)
    if train == "all" and method != "self-train":
        raise RegraftError(f"--train all applies to self-train only, not to {method}.")
    source = files.to_source(texts, text=text_column, text_pair=text_pair_column)
    labeled_source = None
    if labeled:
        labeled_files = FileOptions(encoding=files.encoding)
        labeled_source = labeled_files.to_source(
            labeled, text=text_column, text_pair=text_pair_column, label=label_column
        )
    teachers = teacher or None

    inputs = [source, labeled_source, classifier, model, config.feature_cache, *(teachers or [])]
    report: SelfTrainingReport | None
    perplexity = None
    with OutputDirectory(output, overwrite=overwrite, inputs=inputs) as output_directory:
        if train == "overlay" and (output_directory.path / "config.json").exists():
            raise RegraftError(f"{output} contains a whole model, which an overlay cannot replace.")
        loaded_texts = list(iter_texts(source))
        loaded_classifier = Classifier.from_pretrained(classifier, config.dtype, config.device)
        output_directory.add_inputs(list_model_inputs(loaded_classifier.checkpoint))
        if train == "all":
            report = adapt_all(
                loaded_classifier,
                loaded_texts,
                output,
                teacher=teachers,
                labeled=labeled_source,
                overwrite=overwrite,
                **options,
            )
        else:
            overlay = adapt(
                loaded_classifier,
                loaded_texts,
                method,
                teacher=teachers,
                labeled=labeled_source,
                model=model,
                logs=output_directory.log_directory,
                **options,
            )
            overlay.publish(output_directory)
            report = overlay.teaching
            perplexity = overlay.perplexity

    if as_json:
        details = report.to_dict() if report else {"perplexity": perplexity}
        print_json({"output": str(output), "method": method, "texts": len(loaded_texts), **details})
    elif report and report.declined:
        print_report(describe_adaptation(report, perplexity))
    else:
        flag = "--classifier" if train == "all" else "--overlay"
        print_report(describe_adaptation(report, perplexity), f"Saved. Use it with {flag} {output}")
