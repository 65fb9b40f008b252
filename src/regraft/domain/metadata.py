"""The regraft.json metadata of classifiers and overlays."""

from pathlib import Path
from typing import Literal, Self

from regraft.domain.self_training.report import SelfTrainingReport
from regraft.models.checkpoint import Checkpoint
from regraft.models.names import create_reference, resolve_reference
from regraft.storage.metadata import METADATA_FILE, ArtifactMetadata

EmbeddingMode = Literal["frozen", "trained"]


class ClassifierMetadata(ArtifactMetadata):
    """The origin of a classifier that regraft trained or merged."""

    FORMAT = "regraft-classifier"
    VERSION = 2  # version 1 stored `parent` as an absolute path

    parent: str | None = None  # the language model that it was fine-tuned from
    parent_fingerprint: str | None = None
    embeddings: EmbeddingMode | None = None

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Load the metadata of `checkpoint`. It is empty for any other artifact, such as a trained expert."""
        if checkpoint.read_json(METADATA_FILE).get("format", cls.FORMAT) != cls.FORMAT:
            return cls()
        return cls.load(checkpoint.directory)


class OverlayMetadata(ArtifactMetadata):
    """An overlay's method and binding: to one classifier, or to a parent and all classifiers fine-tuned from it."""

    FORMAT = "regraft-overlay"
    VERSION = 3  # version 2 stored absolute paths, and had no `teaching.teachers`

    method: str = ""
    tokenizer_fingerprint: str = ""
    architecture: str = ""
    classifier: str | None = None
    classifier_fingerprint: str | None = None
    parent: str | None = None
    parent_fingerprint: str | None = None
    perplexity: dict[str, float] | None = None  # on the validation split, under the keys `before` and `after`
    teaching: SelfTrainingReport | None = None
    tensors_fingerprint: str = ""

    def resolve_references(self, directory: Path) -> Self:
        """Return a copy whose model names are valid from any working directory. `directory` contains the overlay."""
        classifier = self.classifier and resolve_reference(self.classifier, directory)
        parent = self.parent and resolve_reference(self.parent, directory, self.parent_fingerprint)
        return self.model_copy(update={"classifier": classifier, "parent": parent})

    def create_references(self, directory: Path) -> Self:
        """Return a copy to save in `directory`, in which local models are named relative to it."""
        classifier = self.classifier and create_reference(self.classifier, directory)
        parent = self.parent and create_reference(self.parent, directory, self.parent_fingerprint)
        return self.model_copy(update={"classifier": classifier, "parent": parent})
