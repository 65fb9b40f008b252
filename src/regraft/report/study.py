"""Reports of a study: a terminal table, a Markdown table and an HTML page with a plot."""

import math
from statistics import mean

from rich.table import Table

from regraft.domain.study import StudyResult
from regraft.report.pages import render_page
from regraft.report.terminal import create_table, sanitize_text


def describe_study(result: StudyResult) -> Table:
    """Return the accuracies and perplexities as a terminal table."""
    header, *rows = _format_table_rows(result)
    table = create_table(*map(sanitize_text, header))
    for row in rows:
        table.add_row(*map(sanitize_text, row))
    return table


def render_study_markdown(result: StudyResult) -> str:
    """Return the accuracies and perplexities as a Markdown table."""
    header, *rows = _format_table_rows(result)
    separator = ["---"] * len(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, separator, *rows])


def render_study_page(result: StudyResult) -> str:
    """Return a self-contained HTML page that plots each accuracy with its 95% interval."""
    min_lower_bound = min(
        summary["interval"][0]
        for by_embeddings in result.cells.values()
        for by_domain in by_embeddings.values()
        for summary in by_domain.values()
    )
    ticks = [tenth / 10 for tenth in range(math.floor(min_lower_bound * 10), 11)]
    return render_page("study.html", result=result, table_rows=_format_table_rows(result), ticks=ticks)


def _format_table_rows(result: StudyResult) -> list[list[str]]:
    """Return a header, a row of accuracies for each classifier and embeddings, and perplexities for each method."""
    rows = [["classifier", "embeddings", *result.domains, "mean"]]
    for classifier, by_embeddings in result.cells.items():
        for embeddings, by_domain in by_embeddings.items():
            accuracies = [by_domain[domain]["accuracy"] for domain in result.domains]
            formatted_accuracies = [f"{accuracy:.3f}" for accuracy in [*accuracies, mean(accuracies)]]
            rows.append([classifier, embeddings, *formatted_accuracies])
    for method, perplexities in result.perplexity.items():
        changes = ["{before:.1f} to {after:.1f}".format(**perplexities[domain]) for domain in result.domains]
        rows.append(["perplexity", method, *changes, ""])
    return rows
