"""A table that compares several models' answers to one question."""

from collections.abc import Iterable
from dataclasses import dataclass

from rich import box
from rich.table import Table
from rich.text import Text

from regraft.report.terminal import sanitize_text


@dataclass
class Answer:
    """One column of the table. It is updated while the answer streams."""

    title: str
    text: str = ""
    token_count: int = 0
    tokens_per_second: float | None = None
    finish_reason: str | None = None

    def to_dict(self) -> dict[str, object]:
        """Return the JSON form."""
        return {
            "title": self.title,
            "text": self.text,
            "tokens": self.token_count,
            "tokens_per_second": self.tokens_per_second,
            "finish_reason": self.finish_reason,
        }


def create_comparison_table(question: str, answers: Iterable[Answer]) -> Table:
    """Return a table with one column for each answer, and its speed in the footer."""
    table = Table(title=Text(sanitize_text(question), style="bold"), box=box.ROUNDED, expand=True, show_footer=True)
    cells = []
    for answer in answers:
        footer = ""
        if answer.tokens_per_second:
            limit_note = " (the limit)" if answer.finish_reason == "length" else ""
            footer = f"{answer.token_count} tokens{limit_note}, {answer.tokens_per_second:.1f} a second"
        table.add_column(answer.title, footer=footer, ratio=1, overflow="fold")
        cells.append(Text(sanitize_text(answer.text.strip())))
    table.add_row(*cells)
    return table
