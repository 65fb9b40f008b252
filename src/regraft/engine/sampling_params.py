"""The parameters of one generation request."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Self, TypedDict

from pydantic import BaseModel, FailFast, Field, field_validator, model_validator

from regraft.config import BaseConfig
from regraft.errors import RegraftError

Alpha = float | Annotated[list[float], FailFast()]

# Keeps every product of a parameter and a logit within the range of float32.
MAX_MAGNITUDE = 1e6
_Bounded = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
_CONSTRAINT_NAMES = ("json_schema", "regex", "choices", "grammar")


class SamplingParams(BaseConfig):
    """How tokens are generated. The fields are the keyword options of `generate`, `chat` and `stream`."""

    max_new_tokens: int = Field(256, ge=0, description="Maximum number of tokens to generate.")
    min_new_tokens: int = Field(0, ge=0, description="Number of tokens before which end tokens are masked.")
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = Field((), description="Strings that end the text.")
    alpha: Alpha | None = Field(None, description="Steering strength for each expert; by default, the model's.")
    plausibility: float | None = Field(
        None, ge=0, le=1, description="Mask tokens whose base probability is below this fraction of the base's highest."
    )
    temperature: float = Field(0.0, ge=0, le=MAX_MAGNITUDE, description="Sampling temperature; 0 is greedy.")
    top_k: int | None = Field(None, ge=0, description="Sample among this many most likely tokens.")
    top_p: float = Field(1.0, ge=0, le=1, description="Sample among the fewest tokens with this total probability.")
    min_p: float = Field(0.0, ge=0, le=1, description="Mask tokens below this fraction of the highest probability.")
    repetition_penalty: float = Field(
        1.0, ge=1 / MAX_MAGNITUDE, le=MAX_MAGNITUDE, description="Scales down logits of prompt and output tokens."
    )
    presence_penalty: _Bounded = Field(0.0, description="Subtracted from the logit of each token in the output.")
    frequency_penalty: _Bounded = Field(0.0, description="Subtracted from a logit for each occurrence in the output.")
    logit_bias: Annotated[dict[int, _Bounded], FailFast()] | None = Field(
        None, description="Added to the logits of these token ids."
    )
    json_schema: dict[str, object] | None = Field(None, description="Generate JSON that is valid under this schema.")
    regex: str | None = Field(None, description="Generate a text that this regular expression matches entirely.")
    choices: Annotated[tuple[str, ...], FailFast()] | None = Field(
        None, min_length=1, description="Generate exactly one of these texts."
    )
    grammar: str | None = Field(None, description="Generate a text of this grammar, in llguidance's dialect of Lark.")
    seed: int | None = Field(None, description="Seed of the sampling noise; random by default.")
    logprobs: int | None = Field(None, ge=0, le=100, description="Return log-probabilities, with N alternatives.")
    draft: bool = Field(True, description="Let the expert draft tokens. It changes only the speed.")

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_stop(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop or ()

    @field_validator("json_schema", mode="before")
    @classmethod
    def _convert_model_class(cls, schema: object) -> object:
        return schema.model_json_schema() if isinstance(schema, type) and issubclass(schema, BaseModel) else schema

    @model_validator(mode="after")
    def _check_constraints(self) -> Self:
        names = [name for name in _CONSTRAINT_NAMES if getattr(self, name) is not None]
        if names and self.min_new_tokens:
            names.append("min_new_tokens")  # it could mask the end token where the grammar allows nothing else
        if len(names) > 1:
            raise RegraftError(f"`{names[0]}` and `{names[1]}` can't be combined. Give one of them.")
        return self

    @property
    def constraint_name(self) -> str | None:
        """The field that asks for structured output, if there is one."""
        return next((name for name in _CONSTRAINT_NAMES if getattr(self, name) is not None), None)


class SamplingOptions(TypedDict, total=False):
    """The fields of `SamplingParams`, as keyword arguments."""

    max_new_tokens: int
    min_new_tokens: int
    stop: str | Sequence[str] | None
    alpha: Alpha | None
    plausibility: float | None
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    json_schema: Mapping[str, object] | type[BaseModel] | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    seed: int | None
    logprobs: int | None
    draft: bool
