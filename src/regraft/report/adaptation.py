"""Formats the result of an adaptation for the terminal."""

from regraft.domain.self_training.report import SelfTrainingReport
from regraft.report.terminal import sanitize_text

_MAX_LISTED_CLASSES = 10


def describe_adaptation(report: SelfTrainingReport | None, perplexity: dict[str, float] | None) -> str:
    """Summarize self-training from its `report`, or else a language modeling method from its `perplexity`.

    The reason for a skipped adaptation is not repeated, because `adapt` has logged it.
    """
    if report is None:
        return "Held-out perplexity: {before:.2f} before, {after:.2f} after.".format(**perplexity or {})
    if report.declined:
        return "Not adapted: predictions are unchanged."
    class_prior = sorted((report.shares or {}).items(), key=lambda item: -item[1])[:_MAX_LISTED_CLASSES]
    formatted_prior = ", ".join(f"{name} {proportion:.0%}" for name, proportion in class_prior)
    lines = [f"Adapted to {report.texts:,} texts. Estimated class proportions: {formatted_prior}."]
    if report.teachers:
        formatted_weights = ", ".join(f"{name} {weight:.2f}" for name, weight in report.teachers.items())
        lines.append(f"Teacher weights: {formatted_weights}.")
    lines.append(
        f"Estimated gain in accuracy: {100 * report.estimated_gain:.1f} points. To measure it, run `regraft domain "
        "audit` or `regraft domain eval`."
    )
    return sanitize_text("\n".join(lines))
