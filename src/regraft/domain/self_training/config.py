"""The options of `adapt` and `adapt_all`. Imports no torch, so the command line can read the fields."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, Self, Unpack

from pydantic import Field

from regraft.errors import RegraftError
from regraft.training.config import TrainingConfig, TrainingOptions

Method = Literal["self-train", "mlm-overlay", "mlm-embeddings"]

DEFAULT_TEACHER = "intfloat/e5-small-v2"
DEFAULT_TEACHER_MEGABYTES = 134
NO_TEACHER = "none"
MIN_TEXT_COUNT = 200
SELF_TRAINING_FIELDS = ("class_prior", "max_texts", "label_descriptions", "teacher_model", "feature_cache")
_MLM_OVERLAY_WEIGHT_DECAY = 0.1


class AdaptOptions(TrainingOptions, total=False):
    """The keyword arguments of `AdaptConfig`, which documents them."""

    class_prior: Mapping[str, float] | Sequence[float] | None
    label_map: Mapping[str, str]
    label_descriptions: Mapping[str, str]
    teacher_model: str | None
    max_texts: int
    feature_cache: str | os.PathLike[str] | None


class AdaptConfig(TrainingConfig):
    """Validated adaptation options. Each field's description is also the help text of its command-line flag."""

    method: Method = Field("self-train", description="Self-training, or one of the language modeling methods.")
    class_prior: dict[str, float] | tuple[float, ...] | None = Field(
        None, description="The class proportions of the texts, if they are known: negative=0.2,positive=0.8."
    )
    label_map: dict[str, str] = Field(default_factory=dict, description="Maps the data's labels to class names.")
    label_descriptions: dict[str, str] = Field(
        default_factory=dict, description="Tells the teachers what a class means: LABEL_0=negative. Repeatable."
    )
    teacher_model: str | None = Field(None, description="The model to request from a teacher URL that serves several.")
    max_texts: int = Field(5000, ge=MIN_TEXT_COUNT, description="Self-training samples this many of the texts.")
    feature_cache: str | os.PathLike[str] | None = Field(
        None, description="A file that keeps the classifier's and the teachers' outputs for later runs."
    )

    @classmethod
    def from_options(cls, method: Method = "self-train", **options: Unpack[AdaptOptions]) -> Self:
        """Validate `options`, and apply the defaults that depend on `method`."""
        if "train" in options:
            raise RegraftError("`train` is not a keyword. To train every weight, call adapt_all.")
        if method == "mlm-overlay":  # decay acts only on the delta there, so it keeps the overlay small
            options = {"weight_decay": _MLM_OVERLAY_WEIGHT_DECAY, **options}
        return cls(method=method, **options)

    def get_cache_key_fields(self) -> dict[str, object]:
        """Return the options that determine the trained weights."""
        return {name: value for name, value in super().get_cache_key_fields().items() if name != "feature_cache"}
