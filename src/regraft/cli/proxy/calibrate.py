"""`regraft proxy calibrate`."""

from typing import Annotated

from typer import Argument, Option

from regraft.cli.groups import ConfigFlags
from regraft.cli.options import FileOptions, Json
from regraft.cli.printing import print_json, print_report
from regraft.cli.proxy.options import AnswerColumn, EngineOptions, ModelOptions, PromptColumn
from regraft.proxy.evaluation.config import CalibrationConfig, CalibrationOptions, MetricName
lazy from regraft.proxy.evaluation.calibration import calibrate
lazy from regraft.report.calibration import describe_calibration


def _split_values(text: str) -> list[str]:
    return text.replace(",", " ").split()


CalibrationFlags = Annotated[
    CalibrationOptions,
    ConfigFlags(
        CalibrationConfig,
        exclude=("limit",),  # `FileOptions` has it
        types={"metric": MetricName, "alphas": str, "plausibilities": str},
        converters={"alphas": _split_values, "plausibilities": _split_values},
    ),
]


def run(
    model_options: ModelOptions,
    options: CalibrationFlags,
    file_options: FileOptions,
    engine_options: EngineOptions,
    data: Annotated[
        str | None, Argument(help="Prompts with answers. By default, the rows that training held out on this machine.")
    ] = None,
    save: Annotated[bool, Option(help="Make the result the default of an expert that is a local directory.")] = True,
    save_shots: Annotated[
        bool, Option("--save-shots", help="Also store the few-shot examples, which are training rows, in the expert.")
    ] = False,
    prompt_column: PromptColumn = None,
    answer_column: AnswerColumn = None,
    as_json: Json = False,
) -> None:
    """Fit each model's weight on development data, and save the best recipe for the base."""
    ensemble = model_options.create_ensemble()
    source = file_options.to_source(data, prompt=prompt_column, answer=answer_column) if data else None
    options["limit"] = file_options.limit
    result = calibrate(ensemble, source, hardware=engine_options.to_config(), **options)
    can_save = save and not result.is_tie and all(expert.is_local for expert in ensemble.experts)
    is_saved = can_save and result.save(ensemble, save_shots=save_shots)
    if as_json:
        print_json({**result.to_dict(), "saved": is_saved})
    else:
        print_report(*describe_calibration(result, is_saved))
