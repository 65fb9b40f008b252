"""The options of `evaluate` and `calibrate`. Imports no torch, so the command line can read the fields."""

from collections.abc import Callable, Sequence
from typing import Literal, TypedDict

from pydantic import Field

from regraft.config import BaseConfig
from regraft.proxy.evaluation.answers import AnswerProtocol

MetricName = Literal["number", "exact", "chrf", "loss"]
# Scores one completion against its references. Higher is better, and a system's score is the mean.
MetricFunction = Callable[[str, list[str]], float]
CalibrationObjective = Literal["likelihood", "accuracy"]


class EvalTaskOptions(TypedDict, total=False):
    """The keyword arguments of `EvalTaskConfig`, which documents them."""

    protocol: AnswerProtocol | None
    metric: MetricName | MetricFunction | None
    max_new_tokens: int | None


class EvalTaskConfig(BaseConfig):
    """How prompts are rendered and completions are scored."""

    protocol: AnswerProtocol | None = Field(
        None, description="Expect a worked solution, or only the final answer. By default, as the expert was trained."
    )
    metric: MetricName | MetricFunction | None = Field(
        None, description="number, exact, chrf or loss; in Python also a function. By default, chosen from the answers."
    )
    max_new_tokens: int | None = Field(
        None, ge=1, description="By default 320 for worked numbers, 10 for final ones, else by the answers' length."
    )


class EvalOptions(EvalTaskOptions, total=False):
    """The keyword arguments of `EvalConfig`, which documents them."""

    shots: int | None
    plausibility: float | None


class EvalConfig(EvalTaskConfig):
    """Validated options of `evaluate`."""

    shots: int | None = Field(
        None,
        ge=0,
        description="Also evaluate the base with this many examples in its prompt. By default, as many as the "
        "expert's recipe has. With 0, the proxy gets none either.",
    )
    plausibility: float | None = Field(
        None, ge=0, le=1, description="Mask tokens whose base probability is below this fraction of the base's highest."
    )


class CalibrationOptions(EvalTaskOptions, total=False):
    """The keyword arguments of `CalibrationConfig`, which documents them."""

    by: CalibrationObjective
    alphas: Sequence[float]
    plausibilities: Sequence[float]
    shots: int | None
    limit: int | None


class CalibrationConfig(EvalTaskConfig):
    """Validated options of `calibrate`."""

    by: CalibrationObjective = Field(
        "likelihood",
        description="likelihood takes one pass; accuracy generates for each candidate and uses the metric.",
    )
    alphas: tuple[float, ...] = Field((), description="Try only the published formula with these values, as in 0.5,1.")
    plausibilities: tuple[float, ...] = Field(
        (),
        description="Try only the published formula with these thresholds, as in 0,0.1, by accuracy.",
    )
    shots: int | None = Field(
        None, ge=0, description="Few-shot examples to try in the base's prompt. By default 5, within 1,024 tokens."
    )
    limit: int | None = Field(None, ge=1, description="Use only the first N rows.")
