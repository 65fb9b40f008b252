"""`regraft proxy explain`."""

from typing import Annotated

from typer import Argument, Option

from regraft.cli.options import Html, Json, Overwrite
from regraft.cli.printing import print_json, print_report
from regraft.cli.proxy.options import EngineOptions, ModelOptions, SamplingFlags, ToolsOption, load_model, parse_tools
from regraft.engine.sampling_params import SamplingParams
from regraft.errors import RegraftError
lazy from regraft.proxy.explanation import explain
lazy from regraft.report.explanation import format_explanation, render_explanation_page
lazy from regraft.storage.outputs import OutputFile


def run(
    model_options: ModelOptions,
    sampling: SamplingFlags,
    engine_options: EngineOptions,
    question: Annotated[str, Argument(help="A user message, rendered in each model's format as in chat.")],
    html: Html = None,
    raw: Annotated[bool, Option("--raw", help="Give every model the text unchanged, as in generate.")] = False,
    tools: ToolsOption = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Show how steering changed the probability of each token."""
    if not model_options.expert:
        raise RegraftError("There is nothing to explain without --expert.")
    SamplingParams(**sampling)  # invalid options and prompts fail before the weights load
    tool_definitions = parse_tools(tools)
    ensemble = model_options.create_ensemble()
    page_file = OutputFile(html, overwrite=overwrite, inputs=[tools, *ensemble.checkpoints]) if html else None
    prompt = question if raw else [{"role": "user", "content": question}]
    ensemble.encoder.encode(prompt, tools=tool_definitions)
    explanation = explain(load_model(ensemble, engine_options), prompt, tools=tool_definitions, **sampling)
    if page_file:
        page_file.write_text(render_explanation_page(explanation))
    if as_json:
        print_json(explanation.to_dict())
    else:
        print_report(*format_explanation(explanation))
