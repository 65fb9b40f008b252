"""Terminal reports of a classifier's evaluation and audit."""

from pathlib import Path

from rich.console import RenderableType

from regraft.domain.audit import Audit, AuditResult
from regraft.domain.evaluation import EvaluationSummary, Metrics
from regraft.report.terminal import create_table, sanitize_text

_MAX_CONFUSION_CLASSES = 20


def describe_metrics(summary: EvaluationSummary, has_baseline_classifier: bool = False) -> list[RenderableType]:
    """Return a table of accuracy and macro-F1, followed by the paired test if there is a baseline."""
    systems: dict[str, Metrics] = {"": summary}
    if "before" in summary:
        names = ["baseline", "classifier"] if has_baseline_classifier else ["without the overlay", "with the overlay"]
        systems = dict(zip(names, [summary["before"], summary], strict=True))
    table = create_table(f"{summary['rows']:,} rows", "accuracy", "95% interval", "macro-F1")
    for name, metrics in systems.items():
        interval = "{:.1%} to {:.1%}".format(*metrics["interval"])
        table.add_row(name, f"{metrics['accuracy']:.1%}", interval, f"{metrics['macro_f1']:.3f}")
    parts: list[RenderableType] = [table, ""]
    if "paired" in summary:
        paired = summary["paired"]
        subject = "The classifier" if has_baseline_classifier else "The overlay"
        test = "" if paired["p_value"] is None else f" (McNemar p = {paired['p_value']:.2g})"
        parts.append(f"{subject} corrects {paired['wins']:,} predictions and breaks {paired['losses']:,}{test}.\n")
    if summary["seen_rows"]:
        parts.append(
            f"The classifier or the overlay was trained on {summary['seen_rows']:,} of these rows, "
            "so the figures may not hold for new texts.\n"
        )
    return parts


def describe_confusion(summary: EvaluationSummary) -> RenderableType:
    """Return the confusion matrix as a table, or a notice if it has too many classes for a terminal."""
    if summary["confusion"] is None:
        return f"No confusion matrix is computed for {len(summary['labels']):,} classes."
    if len(summary["labels"]) > _MAX_CONFUSION_CLASSES:
        return f"The confusion matrix has more than {_MAX_CONFUSION_CLASSES} classes. Pass --json to print it."
    labels = [sanitize_text(label) for label in summary["labels"]]
    table = create_table("true \\ predicted", *labels)
    for label, row_counts in zip(labels, summary["confusion"], strict=True):
        table.add_row(label, *map(str, row_counts))
    return table


def describe_audit_sheet(audit: Audit, row_count: int, sheet_path: Path) -> str:
    """Return the number of disagreements and the next step."""
    if not row_count:
        return f"The predictions are equal on all {audit.text_count:,} texts, so the gain is 0. No sheet was written."
    return (
        f"{_describe_disagreements(audit.disagreement_count, audit.text_count)}\n"
        f"Wrote a random sample of {row_count:,} to {sheet_path}. Fill in its label column, then run this command "
        f"with --labeled {sheet_path} in place of --output."
    )


def describe_audit_result(result: AuditResult) -> str:
    """Return the gain with its interval, and whether the interval excludes 0."""
    lower, upper = result.interval
    if lower > 0:
        conclusion = "The adapted classifier is more accurate on these texts."
    elif upper < 0:
        conclusion = "The adapted classifier is less accurate on these texts."
    elif result.labeled_count < result.disagreement_count:
        conclusion = "The interval includes 0. A larger --count narrows it."
    else:
        conclusion = "Both are equally accurate on these texts."
    return (
        f"{_describe_disagreements(result.disagreement_count, result.text_count)}\n"
        f"Of {result.labeled_count:,} labelled texts, the adaptation corrects {result.wins:,} and breaks "
        f"{result.losses:,}.\n"
        f"Gain in accuracy: {100 * result.gain:+.1f} points (exact 95% interval: {100 * lower:+.1f} to "
        f"{100 * upper:+.1f}). {conclusion}"
    )


def _describe_disagreements(disagreement_count: int, text_count: int) -> str:
    fraction = disagreement_count / text_count
    return f"The predictions differ on {disagreement_count:,} of {text_count:,} texts ({fraction:.1%})."
