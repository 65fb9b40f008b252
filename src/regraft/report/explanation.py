"""Renders an `Explanation` for the terminal and as an HTML page."""

from rich.color import Color
from rich.console import RenderableType
from rich.style import Style
from rich.table import Table
from rich.text import Text

from regraft.proxy.explanation import Explanation, Position, TokenShift
from regraft.report.pages import render_page
from regraft.report.terminal import create_table, sanitize_text

# Blue and orange are distinguishable with any color vision deficiency.
_PROMOTED_RGB = (52, 168, 235)
_SUPPRESSED_RGB = (245, 140, 50)
_MIN_HIGHLIGHTED_SHIFT = 0.05
_MAX_TABLE_ROWS = 8


def format_explanation(explanation: Explanation) -> list[RenderableType]:
    """Return the terminal report: the highlighted completion, and the largest shifts."""
    text = Text()
    for position in explanation.positions:
        style = None
        if abs(position.shift) > _MIN_HIGHLIGHTED_SHIFT:
            background = Color.from_rgb(*_get_background_rgb(position))
            style = Style(color="black", bgcolor=background, underline=position.differs_from_base)
        text.append(sanitize_text(_get_display_text(position)), style)
    return [
        text,
        "\nBlue: steering raised the token's probability. Orange: it lowered it.\n",
        _create_shift_table(explanation),
        "",
        f"Most promoted: {_format_shifts(explanation.promoted)}",
        f"Most suppressed: {_format_shifts(explanation.suppressed)}",
    ]


def render_explanation_page(explanation: Explanation) -> str:
    """Return the explanation as a self-contained HTML page."""
    return render_page(
        "explanation.html",
        explanation=explanation,
        get_background_rgb=_get_background_rgb,
        get_display_text=_get_display_text,
        show_whitespace=_show_whitespace,
    )


def _create_shift_table(explanation: Explanation) -> Table:
    table = create_table("token", "shift", *(f"{label.replace('_', '-')} top token" for label in explanation.models))
    positions = sorted(explanation.positions, key=lambda position: -abs(position.shift))
    for position in positions[:_MAX_TABLE_ROWS]:
        top_tokens = [position.top_tokens[label][0] for label in explanation.models]
        cells = [f"{entry.token!r} {entry.probability:.0%}" for entry in top_tokens]
        table.add_row(repr(_get_display_text(position)), f"{position.shift:+.0%}", *cells)
    return table


def _format_shifts(shifts: list[TokenShift]) -> str:
    return ", ".join(f"{entry.token!r} {entry.shift:+.2f}" for entry in shifts)


def _get_display_text(position: Position) -> str:
    return " [end]" if position.is_end else position.text


def _show_whitespace(token: str) -> str:
    return token.replace("\n", "↵").replace("\t", "→").replace(" ", "·")


def _get_background_rgb(position: Position) -> list[int]:
    saturation = min(1.0, abs(position.shift) ** 0.7)
    full_rgb = _PROMOTED_RGB if position.shift > 0 else _SUPPRESSED_RGB
    return [round(255 + (channel - 255) * saturation) for channel in full_rgb]
