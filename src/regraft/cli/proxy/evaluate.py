"""`regraft proxy eval`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from regraft.cli.groups import ConfigFlags
from regraft.cli.options import FileOptions, Json, Overwrite
from regraft.cli.printing import print_json, print_report
from regraft.cli.proxy.options import AnswerColumn, EngineOptions, ModelOptions, PromptColumn
from regraft.errors import RegraftError
from regraft.proxy.evaluation.config import EvalConfig, EvalOptions, MetricName
lazy from regraft.data.writer import TableOutput
lazy from regraft.proxy.evaluation.evaluate import evaluate
lazy from regraft.report.evaluation import describe_evaluation, render_evaluation_page
lazy from regraft.storage.outputs import OutputFile


def run(
    model_options: ModelOptions,
    options: Annotated[EvalOptions, ConfigFlags(EvalConfig, types={"metric": MetricName})],
    file_options: FileOptions,
    engine_options: EngineOptions,
    data: Annotated[str, Argument(help="Prompts with reference answers: a file or a hub data set.")],
    reference: Annotated[str | None, Option(help="A fine-tuned large model, to measure the gap closed.")] = None,
    shots_from: Annotated[
        str | None, Option(help="A file of few-shot examples. By default, rows that training stored on this machine.")
    ] = None,
    output: Annotated[Path | None, Option(help="Write every prediction to this table file.")] = None,
    html: Annotated[Path | None, Option(help="Write an HTML page with every system's answers side by side.")] = None,
    prompt_column: PromptColumn = None,
    answer_column: AnswerColumn = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Score the base, the anti-expert, the expert and the proxy on the same rows."""
    if output and html and output.resolve() == html.resolve():
        raise RegraftError(f"`output` and `html` are both {output}. Give two different files.")
    source = file_options.to_source(data, prompt=prompt_column, answer=answer_column)
    shots_source = None
    if shots_from:
        shots_source = source.model_copy(update={"location": shots_from, "split": None, "limit": None})
    ensemble = model_options.create_ensemble()
    inputs = [source, shots_source, reference, *ensemble.checkpoints]
    with ExitStack() as stack:
        table = output and stack.enter_context(TableOutput(output, overwrite=overwrite, inputs=inputs))
        page = html and stack.enter_context(OutputFile(html, overwrite=overwrite, inputs=inputs))
        hardware = engine_options.to_config()
        result = evaluate(ensemble, source, reference=reference, shots_from=shots_source, hardware=hardware, **options)
        if table:
            table.write_rows(result.rows)
        if page:
            page.write_text(render_evaluation_page(result))
    if as_json:
        print_json(result.summary())
    else:
        print_report(*describe_evaluation(result))
