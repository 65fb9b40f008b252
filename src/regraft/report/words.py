"""Reports of the words and predictions that an overlay changes: terminal tables and an HTML page."""

import re
from dataclasses import replace

from rich.console import Group, RenderableType

from regraft.domain.explanation import ChangedWord, OverlayExplanation, PredictionChanges
from regraft.report.pages import render_page
from regraft.report.terminal import create_table, sanitize_text

_MIN_EFFECT = 0.005  # a smaller effect would be displayed as 0%
_NO_WORDS_MESSAGE = "No single word's embedding delta changes a class probability by 0.5% or more."


def describe_explanation(explanation: OverlayExplanation) -> RenderableType:
    """Return the changed predictions, if texts were given, and the changed words."""
    if explanation.predictions is None:
        return _describe_words(explanation)
    return Group(*_describe_predictions(explanation.predictions), "", _describe_words(explanation))


def _describe_predictions(predictions: PredictionChanges) -> list[RenderableType]:
    heading = f"The overlay reclassifies {predictions.changed_count} of {predictions.sentence_count} sentences."
    if not predictions.examples:
        return [heading]
    table = create_table("sentence", "toward", "probability")
    for example in predictions.examples:
        probabilities = f"{example.before:.0%} to {example.after:.0%}"
        table.add_row(sanitize_text(example.text), sanitize_text(example.toward), probabilities)
    return [heading, table]


def _describe_words(explanation: OverlayExplanation) -> RenderableType:
    """Return a table of each word's target class, effect, new nearest words and best example. No column is empty."""
    words = _select_changed_words(explanation)
    if not words:
        return _NO_WORDS_MESSAGE
    optional_columns = {
        "new nearest words": [", ".join(word.new_neighbours) for word in words],
        "example": [_format_best_example(word) for word in words],
    }
    columns = {
        "word": [word.word for word in words],
        "toward": [word.toward for word in words],
        "effect": [f"{word.effect:+.0%}" for word in words],
        **{heading: cells for heading, cells in optional_columns.items() if any(cells)},
    }
    table = create_table(*columns)
    for column in table.columns[3:]:
        column.justify = "left"
    for cells in zip(*columns.values(), strict=True):
        table.add_row(*map(sanitize_text, cells))
    return table


def render_words_page(explanation: OverlayExplanation) -> str:
    """Return a self-contained HTML page with one table of words for each class."""
    result = replace(explanation, words=_select_changed_words(explanation))
    return render_page("words.html", result=result, no_words_message=_NO_WORDS_MESSAGE, split_on_word=_split_on_word)


def _select_changed_words(explanation: OverlayExplanation) -> list[ChangedWord]:
    """Return the words, and within each the examples, whose probability changes by at least `_MIN_EFFECT`."""
    changed_words = []
    for word in explanation.words:
        if word.effect >= _MIN_EFFECT:
            examples = [example for example in word.examples if example.after - example.before >= _MIN_EFFECT]
            changed_words.append(replace(word, examples=examples))
    return changed_words


def _format_best_example(word: ChangedWord) -> str:
    if not word.examples:
        return ""
    example = word.examples[0]
    return f"{example.text} ({example.before:.0%} to {example.after:.0%})"


def _split_on_word(text: str, word: str) -> list[str]:
    """Split `text` so that the parts at odd indices are the occurrences of `word`."""
    return re.split(rf"\b({re.escape(word)})\b", text, flags=re.IGNORECASE)
