"""The options of `train_expert`. Imports no torch, so the command line can read the fields."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field, JsonValue

from regraft.proxy.evaluation.answers import AnswerProtocol
from regraft.training.config import TrainingConfig, TrainingOptions


class ExpertTrainingOptions(TrainingOptions, total=False):
    """The keyword arguments of `ExpertTrainingConfig`, which documents them."""

    learn: AnswerProtocol | None
    template: str | None
    chat_template_kwargs: Mapping[str, object] | None
    lora: int | None
    quantize: Literal["int8"] | None
    shots: int | None
    calibrate: bool
    save_shots: bool


class ExpertTrainingConfig(TrainingConfig):
    """Validated options for training an expert."""

    learn: AnswerProtocol | None = Field(
        None, description="Train on the whole answer, or on only the marked final answer. By default, as the data is."
    )
    template: str | None = Field(
        None, description=r"The prompt format: auto, chat, plain, or a format string such as 'Q: {prompt}\nA:'."
    )
    chat_template_kwargs: dict[str, JsonValue] | None = Field(
        None, description="Variables for the chat template, as a JSON object. The expert stores them as its defaults."
    )
    lora: int | None = Field(None, ge=1, description="Train a LoRA adapter of this rank instead of all weights.")
    quantize: Literal["int8"] | None = Field(None, description="Quantize the base: faster on a CPU, and less exact.")
    shots: int | None = Field(
        None, ge=0, description="Training rows to put in the base's prompt. By default 5, within 1,024 tokens."
    )
    calibrate: bool = Field(True, description="With a base, calibrate on the held-out rows after training.")
    save_shots: bool = Field(
        False, description="Store the recipe's few-shot examples, which are training rows, in the expert."
    )

    def get_cache_key_fields(self) -> dict[str, object]:
        """Return the options that determine the trained weights."""
        fields = super().get_cache_key_fields()
        return {name: value for name, value in fields.items() if name not in ("calibrate", "save_shots")}
