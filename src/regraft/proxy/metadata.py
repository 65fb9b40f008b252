"""What an expert's directory records beside its weights."""

from pydantic import Field, JsonValue

from regraft.proxy.evaluation.answers import AnswerProtocol
from regraft.proxy.recipe import SavedRecipe
from regraft.storage.metadata import ArtifactMetadata

HELD_OUT_FILE = "held_out.jsonl"


class ExpertMetadata(ArtifactMetadata):
    """An expert's regraft.json. `parent` and `tuned_for` are references from `models.names.create_reference`."""

    FORMAT = "regraft-expert"
    VERSION = 2

    parent: str | None = Field(None, alias="parent")
    parent_fingerprint: str | None = Field(None, alias="parent_fingerprint")
    template: str | None = Field(None, alias="template")
    chat_template_kwargs: dict[str, JsonValue] | None = Field(None, alias="chat_template_kwargs")
    learned: AnswerProtocol | None = Field(None, alias="learned")
    alpha: float | None = Field(None, alias="alpha")
    plausibility: float | None = Field(None, alias="plausibility")
    tuned_for: str | None = Field(None, alias="tuned_for")  # the base of calibration or of training
    recipes: list[SavedRecipe] | None = Field(None, alias="recipes")  # one for each base
