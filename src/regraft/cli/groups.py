"""Expands option groups into a command's flags, so that each list of options is written once."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import wraps
from types import NoneType, UnionType
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel
from typer import Context, Option

from regraft.cli.messages import register_command_flags

_CONTEXT_PARAMETER = "typer_context"


@dataclass(frozen=True, eq=False)
class ConfigFlags:
    """Derives one flag from each field of a config class, with the field's type, description and default.

    A command parameter annotated `Annotated[SomeOptions, ConfigFlags(SomeConfig)]` receives a dict of the options
    that the user passed, so the library's defaults apply to the rest.

    Attributes:
        config_class: The pydantic class. Its module must not import torch.
        include: If given, only these fields become flags.
        exclude: Fields that get no flag.
        flag_names: The flags of a field, in place of the one derived from its name.
        metavars: The placeholder for a field's value in the help text.
        types: The type to parse, for a field whose own type Typer doesn't support.
        converters: A function to apply to a field's parsed value.
    """

    config_class: type[BaseModel]
    include: Collection[str] | None = None
    exclude: Collection[str] = ()
    flag_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    metavars: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, object] = field(default_factory=dict)
    converters: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)

    def create_parameters(self) -> list[inspect.Parameter]:
        """Return a Typer parameter for each selected field. None stands for a flag that was not passed."""
        names = self.config_class.model_fields if self.include is None else self.include
        return [self._create_parameter(name) for name in names if name not in self.exclude]

    def collect_options(self, **values: object) -> dict[str, object]:
        """Return the converted values of the flags that were passed."""
        options = {name: value for name, value in values.items() if value is not None}
        return options | {name: convert(options[name]) for name, convert in self.converters.items() if name in options}

    def _create_parameter(self, name: str) -> inspect.Parameter:
        field_info = self.config_class.model_fields[name]
        value_type = self.types.get(name) or _get_flag_type(field_info.annotation)
        flag = name.replace("_", "-")
        is_switch = value_type is bool and field_info.default is False
        default_flags = [f"--{flag}"] if is_switch or value_type is not bool else [f"--{flag}/--no-{flag}"]
        help_text = field_info.description or ""
        if isinstance(field_info.default, str | int | float) and not is_switch:
            help_text += f"  [default: {field_info.default}]"
        flags = self.flag_names.get(name, default_flags)
        option = Option(*flags, help=help_text, metavar=self.metavars.get(name), show_default=False)
        annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _get_flag_type(annotation: Any) -> Any:
    """Remove None and constraints from a field's type. A sequence becomes a list, which is a repeatable flag."""
    origin = get_origin(annotation)
    if isinstance(annotation, TypeAliasType):
        return _get_flag_type(annotation.__value__)
    if origin is Annotated:
        return _get_flag_type(get_args(annotation)[0])
    if origin in (Union, UnionType):
        alternatives = [_get_flag_type(member) for member in get_args(annotation) if member is not NoneType]
        return next((member for member in alternatives if get_origin(member) is list), alternatives[0])
    if origin in (list, tuple, Sequence):
        return list[_get_flag_type(get_args(annotation)[0])]  # type: ignore[misc]
    return annotation


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with each option group replaced by its flags, for Typer to inspect.

    A group is a parameter annotated with `ConfigFlags`, or with a dataclass whose fields are flags or further groups.
    """
    parameters, call_command = _flatten_parameters(command)

    @wraps(command)
    def run_command(**values: Any) -> None:
        register_command_flags(values.pop(_CONTEXT_PARAMETER).command.params)
        call_command(values)

    parameters.append(inspect.Parameter(_CONTEXT_PARAMETER, inspect.Parameter.KEYWORD_ONLY, annotation=Context))
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


type _Builder = Callable[[Mapping[str, object]], object]


def _flatten_parameters(function: Callable[..., object]) -> tuple[list[inspect.Parameter], _Builder]:
    """Return the flags of `function`, its own first, and a function that calls it with their parsed values."""
    direct_parameters = []
    group_parameters = []
    group_builders: dict[str, _Builder] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        group = _flatten_group(parameter.annotation)
        if group is None:
            direct_parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
        else:
            group_parameters += group[0]
            group_builders[name] = group[1]

    def call_function(values: Mapping[str, object]) -> object:
        arguments = {parameter.name: values[parameter.name] for parameter in direct_parameters}
        return function(**arguments, **{name: build(values) for name, build in group_builders.items()})

    return direct_parameters + group_parameters, call_function


def _flatten_group(annotation: Any) -> tuple[list[inspect.Parameter], _Builder] | None:
    if isinstance(annotation, type) and is_dataclass(annotation):
        return _flatten_parameters(annotation)
    config_flags = next((item for item in get_args(annotation) if isinstance(item, ConfigFlags)), None)
    if config_flags is None:
        return None
    parameters = config_flags.create_parameters()
    names = [parameter.name for parameter in parameters]
    return parameters, lambda values: config_flags.collect_options(**{name: values[name] for name in names})


def get_explicit_options(group: Any) -> dict[str, Any]:
    """Return the fields of a dataclass group that are not None. The library has the defaults for the rest."""
    values = {group_field.name: getattr(group, group_field.name) for group_field in fields(group)}
    return {name: value for name, value in values.items() if value is not None}
