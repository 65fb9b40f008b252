"""The terminal report and the HTML page of an evaluation."""

from collections.abc import Sequence

from rich.console import RenderableType

from regraft.proxy.evaluation.evaluate import EvalSummary, Evaluation
from regraft.proxy.evaluation.metrics import CompletionMetric
from regraft.report.pages import render_page
from regraft.report.terminal import create_table, sanitize_text

_MAX_UNANSWERED_ROWS = 3  # listed for each system
_MAX_PAGE_EXAMPLES = 1000
_METRIC_HEADINGS = {"number": "accuracy", "exact": "accuracy", "chrf": "chrF", "loss": "loss per token"}
_SCORE_FORMATS = {"number": ".1%", "exact": ".1%", "chrf": ".1f", "loss": ".4f"}


def get_metric_heading(metric: str) -> str:
    """Return the column heading for a metric's name."""
    return _METRIC_HEADINGS.get(metric, metric)


def format_score(score: float, metric: str, sign: str = "") -> str:
    """Format a score with the metric's usual precision. `sign` is a format specifier's sign option."""
    return format(score, sign + _SCORE_FORMATS.get(metric, ".4g"))


def format_weights(weights: Sequence[float]) -> str:
    """Format weights or alphas as a comma-separated list."""
    return ", ".join(f"{weight:.3g}" for weight in weights)


def describe_evaluation(result: Evaluation) -> list[RenderableType]:
    """Return the settings, the table of scores, and notes on how to read it."""
    summary = result.summary()
    rows = _create_score_rows(result, summary)
    table = create_table(*rows["base"])
    for system, cells in rows.items():
        table.add_row(*cells.values(), style="bold" if system == "proxy" else None)
    parts: list[RenderableType] = [f"{_describe_settings(summary)}\n", table]
    parts += [f"\n{note}" for note in _create_notes(summary)]
    if result.metric.is_accuracy and any(summary["no_answer"].values()):
        parts.append("\nCompletions with no readable answer (--json and --output list all of them):")
        for system, unanswered_rows in summary["no_answer"].items():
            for row in unanswered_rows[:_MAX_UNANSWERED_ROWS]:
                parts.append(sanitize_text(f"  {system}, row {row['row']}: {row['completion'][:70]!r}"))
    return parts


def render_evaluation_page(result: Evaluation) -> str:
    """Return a self-contained HTML page with the scores, and every system's answers side by side."""
    summary = result.summary()
    score_rows = _create_score_rows(result, summary)
    examples = []
    for index, example in enumerate(result.examples[:_MAX_PAGE_EXAMPLES]):
        cells = []
        for predictions in result.predictions.values():
            prediction = predictions[index]
            if result.metric.is_accuracy:
                note = f"{'correct' if prediction.correct else 'wrong'}: {prediction.answer or 'no answer'}"[:80]
            else:
                note = format_score(prediction.score, summary["metric"])
            cells.append({"prediction": prediction, "note": note + (", truncated" if prediction.cut_off else "")})
        examples.append({"question": example.question, "references": result.get_references(index), "cells": cells})
    return render_page(
        "evaluation.html",
        settings=_describe_settings(summary),
        notes=_create_notes(summary),
        headings=list(score_rows["base"]),
        score_rows=score_rows,
        examples=examples,
        omitted_count=len(result.examples) - len(examples),
    )


def _create_score_rows(result: Evaluation, summary: EvalSummary) -> dict[str, dict[str, str]]:
    """Return each system's table cells by column heading."""
    metric = summary["metric"]
    rows = {}
    for system, score in summary["score"].items():
        low, high = summary["interval"][system]
        label = f"base, {summary['shots']}-shot" if system == "base_few_shot" else system.replace("_", "-")
        cells = {
            "system": label,
            get_metric_heading(metric): format_score(score, metric),
            "95% interval": f"{format_score(low, metric)} to {format_score(high, metric)}",
        }
        if summary["proxy_against"]:
            cells |= _create_comparison_cells(result, summary, system)
        if isinstance(result.metric, CompletionMetric):
            cells["no answer"] = str(len(summary["no_answer"][system]))
            cells["cut off"] = str(summary["cut_off"][system])
        rows[system] = cells
    return rows


def _create_comparison_cells(result: Evaluation, summary: EvalSummary, system: str) -> dict[str, str]:
    comparison = summary["proxy_against"].get(system)
    cells = {"proxy wins/loses": f"{comparison['wins']}/{comparison['losses']}" if comparison else ""}
    if not result.metric.is_accuracy:
        text = format_score(comparison["difference"], summary["metric"], "+") if comparison else ""
        if comparison and comparison["interval"]:
            low, high = (format_score(bound, summary["metric"], "+") for bound in comparison["interval"])
            text += f" ({low} to {high})"
        cells["proxy minus system"] = text
    if not summary["seen_rows"]:
        cells["p"] = f"{comparison['p_value']:.2g}" if comparison else ""
    return cells


def _describe_settings(summary: EvalSummary) -> str:
    text = f"{summary['rows']:,} rows, {summary['protocol']} answers"
    if summary["metric"] != "loss":
        text += f" of at most {summary['max_new_tokens']} tokens"
    text += f", metric {summary['metric']}."
    if summary["proxy_against"]:
        shots = f", and {summary['proxy_shots']} examples for its base" if summary["proxy_shots"] else ""
        text += f" The proxy has the weights {format_weights(summary['weights'])}{shots}."
    return text


def _create_notes(summary: EvalSummary) -> list[str]:
    notes = []
    if summary["seen_rows"]:
        notes.append(
            f"A model was trained on {summary['seen_rows']:,} of these {summary['rows']:,} rows. The scores are too "
            "high, so no significance is reported."
        )
    if summary["gap_closed"] is not None:
        note = f"The proxy closes {summary['gap_closed']:.0%} of the gap from base to reference"
        if summary["gap_closed_interval"]:
            low, high = summary["gap_closed_interval"]
            note += f" (95% interval {low:.0%} to {high:.0%})"
        elif not summary["seen_rows"]:
            note += " (that gap is itself within noise)"
        notes.append(f"{note}.")
    elif {"proxy", "reference"} <= summary["score"].keys():
        notes.append("The reference is no better than the base, so there is no gap to close.")
    return notes
