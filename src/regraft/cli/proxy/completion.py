"""The input and output options of `generate` and `chat`."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from regraft.cli.options import FileOptions, Json, Overwrite
from regraft.cli.printing import print_json, print_text
from regraft.cli.proxy.options import PromptColumn, SamplingFlags
from regraft.engine.sampling_params import SamplingOptions, SamplingParams
from regraft.errors import RegraftError
lazy from regraft.data.source import Source
lazy from regraft.engine.config import EngineConfig
lazy from regraft.engine.outputs import Completion
lazy from regraft.engine.stream import CompletionStream
lazy from regraft.proxy.batch_inference import PromptTable, complete_table
lazy from regraft.proxy.ensemble import Ensemble
lazy from regraft.report.terminal import sanitize_text


@dataclass
class CompletionOptions:
    """The flags that say where prompts come from, how tokens are sampled, and where completions go."""

    sampling: SamplingFlags
    file_options: FileOptions
    input: Annotated[str | None, Option(help="A file of prompts, or a hub data set.")] = None
    output: Annotated[
        Path | None, Option(help="Write the input rows with their completions. An interrupted run resumes.")
    ] = None
    overwrite: Overwrite = False
    prompt_column: PromptColumn = None
    logprobs: Annotated[
        int | None, Option(metavar="N", help="Add log-probabilities, with N alternatives, to JSON and files.")
    ] = None
    as_json: Json = False

    @property
    def sampling_options(self) -> SamplingOptions:
        """The keyword options for `ProxyModel.stream`."""
        return {**self.sampling, "logprobs": self.logprobs}

    def check_arguments(self, prompt: str | None) -> None:
        """Raise if the flags are invalid, or conflict with the positional `prompt`."""
        if prompt is not None and self.input is not None:
            raise RegraftError("Give a prompt or --input, not both.")
        if self.output and self.input is None:
            raise RegraftError("--output requires --input. To save a single completion, redirect stdout.")
        SamplingParams(**self.sampling_options)

    def get_source(self) -> Source:
        """Return the table that --input names."""
        return self.file_options.to_source(self.input or "", prompt=self.prompt_column)

    def complete_file(self, table: PromptTable, ensemble: Ensemble, config: EngineConfig) -> None:
        """Write the completed rows to --output, or else to stdout as JSON Lines."""
        params = SamplingParams(**self.sampling_options)
        complete_table(
            table, ensemble, params, config, output=self.output, overwrite=self.overwrite, show_row=print_json
        )

    def print_stream(self, stream: CompletionStream) -> Completion:
        """Print the answer to stdout as it is generated, and any reasoning to stderr. Return the completion."""
        if self.as_json:
            print_json(stream.completion.to_dict())
            return stream.completion
        is_reasoning = False
        for output in stream.iter_outputs():
            if output.reasoning_content:
                print(sanitize_text(output.reasoning_content), end="", file=sys.stderr, flush=True)
                is_reasoning = True
            if is_reasoning and (output.text or output.finish_reason):
                print("\n", file=sys.stderr)
                is_reasoning = False
            print_text(output.text)
        print()
        return stream.completion
