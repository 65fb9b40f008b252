"""The terminal report of a calibration."""

from rich.console import RenderableType

from regraft.proxy.evaluation.calibration import Calibration
from regraft.proxy.evaluation.recipe_search import Candidate
from regraft.report.evaluation import format_score, format_weights, get_metric_heading
from regraft.report.terminal import create_table


def describe_calibration(result: Calibration, is_saved: bool) -> list[RenderableType]:
    """Return the table of candidates, or of trials if no recipe was fitted, and the outcome."""
    heading = get_metric_heading(result.metric)
    flags = " ".join(f"--alpha {alpha:g}" for alpha in result.best.alpha)
    if result.best.plausibility:
        flags += f" --plausibility {result.best.plausibility:g}"
    if result.winner:
        table = create_table("recipe", "shots", "base", "expert", "anti-expert", heading, "")
        for candidate in result.candidates:
            weights = [f"{weight:.2f}" if weight else "" for weight in candidate.weights]
            name = candidate.name.replace("_few_shot", "").replace("_", " ")
            is_best = candidate is result.winner and not result.is_tie
            value = format_score(candidate.value, result.metric)
            table.add_row(name, str(candidate.shots or ""), *weights, value, "best" if is_best else "")
        outcome = _describe_winner(result, result.winner)
        outcome += f"\nThe published formula is best at {flags}: {format_score(result.best.value, result.metric)}."
    else:
        table = create_table("alpha", "plausibility", heading, "")
        for trial in result.trials:
            is_best = trial is result.best and not result.is_tie
            value = format_score(trial.value, result.metric)
            table.add_row(format_weights(trial.alpha), f"{trial.plausibility or 0:g}", value, "best" if is_best else "")
        outcome = f"Best on {result.rows:,} rows: {flags}."
    if result.is_tie:
        return [table, f"\nEvery candidate ties on {result.rows:,} rows, so the result is not saved."]
    return [table, f"\n{outcome}", "It is now the expert's default." if is_saved else "The result is not saved."]


def _describe_winner(result: Calibration, winner: Candidate) -> str:
    shots = f" with {winner.shots} examples in the base's prompt" if winner.shots else ""
    if winner.model_count > 1:
        text = f"Best on {result.rows:,} rows: the weights {format_weights(winner.weights)}{shots}."
    elif winner.weights[0]:
        text = f"Plain prompting wins on {result.rows:,} rows{shots}. The expert adds nothing, and is not run."
    else:
        text = f"The expert alone wins on {result.rows:,} rows. The base adds nothing, and is not run."
    if winner.shots and result.zero_shot_winner:
        text += f"\nWithout those examples, the weights are {format_weights(result.zero_shot_winner.weights)}."
    return text
