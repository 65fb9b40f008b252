"""The options that all training commands share. Imports no torch, so the command line can read the fields."""

from typing import Literal, TypedDict

from pydantic import Field

from regraft.config import BaseConfig

Tracker = Literal["tensorboard", "wandb"]


class TrainingOptions(TypedDict, total=False):
    """The keyword arguments of `TrainingConfig`, which documents them."""

    epochs: int | None
    learning_rate: float | None
    batch_tokens: int
    batch_rows: int | None
    accumulate: int | None
    warmup: float
    weight_decay: float
    validation: float | None
    seed: int
    gradient_checkpointing: bool
    tracker: Tracker | None
    dtype: str
    device: str


class TrainingConfig(BaseConfig):
    """Validated training options. Each field's description is also the help text of its command-line flag."""

    epochs: int | None = Field(None, ge=1, description="Passes over the data. By default 1, or up to 8 on small data.")
    learning_rate: float | None = Field(None, gt=0, description="Peak learning rate. By default, chosen for the model.")
    batch_tokens: int = Field(1024, ge=1, description="Maximum tokens in one forward pass, including padding.")
    batch_rows: int | None = Field(None, ge=1, description="Maximum rows in one forward pass.")
    accumulate: int | None = Field(None, ge=1, description="Forward passes in one optimizer step.")
    warmup: float = Field(0.06, ge=0, le=1, description="Fraction of the steps for linear learning-rate warmup.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW weight decay of the weight matrices.")
    validation: float | None = Field(
        None, ge=0, description="Fraction of the rows to hold out, or a row count if it is 1 or more."
    )
    seed: int = Field(0, description="Seed of the validation split, the batch order, dropout and masking.")
    gradient_checkpointing: bool = Field(
        False, description="Recompute activations in the backward pass to save memory."
    )
    tracker: Tracker | None = Field(None, description="Log metrics to TensorBoard, in OUTPUT-logs, or to W&B.")
    dtype: str = Field("auto", description="Compute dtype: auto, float32 or bfloat16.")
    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps.")

    def get_cache_key_fields(self) -> dict[str, object]:
        """Return the options that determine the trained weights. The others may change when a run resumes."""
        return self.model_dump(exclude={"gradient_checkpointing", "tracker", "device"})
