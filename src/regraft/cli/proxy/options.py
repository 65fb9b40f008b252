"""Options that the proxy commands share."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from regraft.cli.groups import ConfigFlags
from regraft.cli.options import COLUMN_HELP, unescape_text
from regraft.engine.config import EngineConfig
from regraft.engine.sampling_params import SamplingOptions, SamplingParams
from regraft.errors import RegraftError, wrap_read_errors
lazy from regraft.devices.device_map import parse_device_map
lazy from regraft.models.names import add_revision
lazy from regraft.proxy.ensemble import Ensemble
lazy from regraft.proxy.model import ProxyModel
lazy from regraft.proxy.prompt_encoder import ROLES
lazy from regraft.proxy.runtime import ProxyRuntime
lazy from regraft.runners.remote.checkpoint import RemoteOptions

PromptColumn = Annotated[
    str | None, Option("--prompt-column", "--question-column", help=f"The prompt column, {COLUMN_HELP}")
]
AnswerColumn = Annotated[str | None, Option(help="The answer column, with the syntax of --prompt-column.")]
BaseModelName = Annotated[str | None, Option(help="If --base is a URL, the served model; by default its only one.")]
BaseTokenizer = Annotated[
    str | None, Option(help="If --base is a URL, its tokenizer; by default from the hub, or else the anti-expert's.")
]
BaseTopK = Annotated[
    int | None, Option(min=1, help="If --base is a URL, the candidates for each token; by default up to 100.")
]
AntiExperts = Annotated[list[str] | None, Option(help="The expert's untuned parent; by default the one it records.")]
Alphas = Annotated[
    list[float] | None, Option(help="Steering strength, once for each expert; by default as calibrated, or 1.")
]
TemplateOption = Annotated[
    str | None, Option(help=r"The prompt format of every model: auto, chat, plain, or one like 'Q: {prompt}\nA:'.")
]
ChatTemplateKwargs = Annotated[
    str | None, Option(metavar="JSON", help='Variables for the chat template, as in {"enable_thinking": false}.')
]
ToolsOption = Annotated[
    str | None, Option(metavar="FILE_OR_JSON", help="A list of function definitions, in OpenAI's format.")
]


def parse_json_option(value: str, name: str) -> Any:
    """Parse the value of the option `name`: JSON, or the path of a JSON file."""
    if not value.lstrip().startswith(("{", "[")):
        with wrap_read_errors(f"`{name}` as a JSON file"):
            return json.loads(Path(value).expanduser().read_bytes())
    try:
        return json.loads(value)
    except ValueError as error:
        raise RegraftError(f"`{name}` is not valid JSON: {error}.") from error


def parse_template_kwargs(value: str | None) -> dict[str, Any] | None:
    """Parse the value of --chat-template-kwargs."""
    if value is None:
        return None
    template_kwargs = parse_json_option(value, "chat_template_kwargs")
    if not isinstance(template_kwargs, dict):
        raise RegraftError('`chat_template_kwargs` must be a JSON object, as in {"enable_thinking": false}.')
    return template_kwargs


def parse_tools(value: str | None) -> list[dict[str, Any]] | None:
    """Parse the value of --tools. The prompt encoder validates the definitions."""
    return None if value is None else parse_json_option(value, "tools")


def _parse_logit_bias(entries: list[str]) -> dict[int, float]:
    logit_bias = {}
    for entry in entries:
        token_id, _, bias = entry.partition("=")
        try:
            logit_bias[int(token_id)] = float(bias)
        except ValueError:
            raise RegraftError(f"`logit_bias` can't be {entry!r}. Use TOKEN_ID=BIAS, as in 42=-100.") from None
    return logit_bias


SamplingFlags = Annotated[
    SamplingOptions,
    ConfigFlags(
        SamplingParams,
        exclude=("alpha", "logprobs"),  # `ModelOptions` and `CompletionOptions` have them
        flag_names={"choices": ["--choice"]},
        metavars={"logit_bias": "TOKEN_ID=BIAS", "json_schema": "FILE_OR_JSON"},
        types={"logit_bias": list[str], "json_schema": str, "choices": list[str]},
        converters={
            "stop": lambda texts: [unescape_text(text) for text in texts],
            "logit_bias": _parse_logit_bias,
            "json_schema": lambda value: parse_json_option(value, "json_schema"),
        },
    ),
]


@dataclass
class EngineOptions:
    """The flags derived from `EngineConfig`."""

    values: Annotated[dict[str, Any], ConfigFlags(EngineConfig)]

    def to_config(self) -> EngineConfig:
        """Return the validated configuration."""
        return EngineConfig(**self.values)

    def get_classifier_device(self) -> str:
        """Return the device for a classifier, which is the first device of the expert."""
        return str(parse_device_map(self.to_config().device, ROLES)["expert"][0])


@dataclass
class ModelOptions:
    """The flags that select the models, their weights and their prompt formats."""

    base: Annotated[str, Option(help="The large untuned model: a hub name, a directory or a server's URL.")]
    expert: Annotated[list[str] | None, Option(help="A small tuned model or PEFT adapter. May be repeated.")] = None
    anti_expert: AntiExperts = None
    alpha: Alphas = None
    template: TemplateOption = None
    chat_template_kwargs: ChatTemplateKwargs = None
    revision: Annotated[str | None, Option(help="The base's hub revision. Any model may be NAME@REVISION.")] = None
    base_model: BaseModelName = None
    base_tokenizer: BaseTokenizer = None
    base_top_k: BaseTopK = None

    def create_ensemble(self) -> Ensemble:
        """Resolve the models without loading their weights."""
        return Ensemble.from_names(
            add_revision(self.base, self.revision),
            self.expert,
            self.anti_expert,
            self.alpha or None,
            self.template and unescape_text(self.template),
            parse_template_kwargs(self.chat_template_kwargs),
            RemoteOptions(self.base_model, self.base_tokenizer, self.base_top_k),
        )


def load_model(ensemble: Ensemble, engine_options: EngineOptions) -> ProxyModel:
    """Load the weights of `ensemble` for a command that must start quickly."""
    return ProxyModel(ProxyRuntime.load(ensemble, engine_options.to_config(), defer_packing=True))
