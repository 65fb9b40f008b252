"""`Overlay`: additive deltas to a classifier's embeddings and output layer, and their file format."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from regraft.distributed.env import is_main_process
from regraft.domain.metadata import OverlayMetadata
from regraft.domain.self_training.report import SelfTrainingReport
from regraft.errors import RegraftError, wrap_read_errors
from regraft.models import hub
from regraft.models.fingerprint import fingerprint_tensors
from regraft.models.names import NameOrPath
from regraft.storage.metadata import METADATA_FILE
from regraft.storage.outputs import OutputDirectory

TENSOR_FILE = "overlay.safetensors"
_BLOCK_KEY_PREFIX = "block."


@dataclass(frozen=True, eq=False)
class EmbeddingDelta:
    """A delta to the input embeddings: `values`, or `values @ basis` if it has low rank.

    It applies to the token ids in `ids`, or to the whole vocabulary if `ids` is None.
    """

    values: Tensor  # [rows, hidden or rank]
    ids: Tensor | None = None  # [rows], ascending
    basis: Tensor | None = None  # [rank, hidden]

    def lookup(self, token_ids: Tensor) -> Tensor:
        """Return the delta of each token, of shape [*token_ids.shape, hidden]. It is zero outside `ids`."""
        if self.ids is None:
            deltas = F.embedding(token_ids, self.values)
        else:
            row_indices = torch.searchsorted(self.ids, token_ids.contiguous()).clamp_(max=len(self.ids) - 1)
            has_delta = self.ids[row_indices] == token_ids
            deltas = F.embedding(row_indices, self.values) * has_delta[..., None]
        return deltas if self.basis is None else deltas @ self.basis


@dataclass(frozen=True, eq=False)
class Overlay:
    """Additive deltas that adapt a classifier to a domain. Each is optional. `adapt` creates an overlay."""

    metadata: OverlayMetadata
    embedding_delta: EmbeddingDelta | None = None
    block_deltas: dict[str, Tensor] = field(default_factory=dict)  # for the rest of the embedding block, by weight name
    bias_delta: Tensor | None = None  # for the output layer's bias, [classes]
    parent_sample: Tensor | None = None  # rows of the parent's input embeddings, which identify its descendants
    head_delta: Tensor | None = None  # for the output layer's weight, [classes, head features]
    directory: Path | None = None  # where it was loaded from

    @property
    def method(self) -> str:
        """The adaptation method that trained this overlay."""
        return self.metadata.method

    @property
    def perplexity(self) -> dict[str, float] | None:
        """For an MLM method, the validation perplexity under the keys `before` and `after`."""
        return self.metadata.perplexity

    @property
    def teaching(self) -> SelfTrainingReport | None:
        """For self-training, the report with the estimated gain or the reason why adaptation was skipped."""
        return self.metadata.teaching

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All tensors under their keys in the saved file."""
        tensors: dict[str, Tensor | None] = {}
        if self.embedding_delta:
            tensors["words.values"] = self.embedding_delta.values
            tensors["words.ids"] = self.embedding_delta.ids
            tensors["words.basis"] = self.embedding_delta.basis
        for name, delta in self.block_deltas.items():
            tensors[_BLOCK_KEY_PREFIX + name] = delta
        tensors["head.weight"] = self.head_delta
        tensors["head.bias"] = self.bias_delta
        tensors["parent.sample"] = self.parent_sample
        return {key: tensor.detach().contiguous() for key, tensor in tensors.items() if tensor is not None}

    @cached_property
    def fingerprint(self) -> str:
        """A content hash of the tensors."""
        return fingerprint_tensors(self.tensors.items())

    def to(self, device: torch.device) -> Overlay:
        """Return a copy whose tensors are detached and on `device`."""
        return self._from_tensors(self.metadata, {key: tensor.to(device) for key, tensor in self.tensors.items()})

    def save_pretrained(self, directory: NameOrPath, overwrite: bool = False) -> None:
        """Save the overlay atomically in `directory`. Under torchrun, only the main process writes."""
        if not is_main_process():
            return
        if any(Path(directory, name).expanduser().exists() for name in ("config.json", "adapter_config.json")):
            raise RegraftError(f"{directory} contains a model, which an overlay cannot replace.")
        self.publish(OutputDirectory(directory, overwrite=overwrite, inputs=()))

    def publish(self, output: OutputDirectory) -> None:
        """Save the overlay in an `output` that the caller has checked against its own inputs."""
        metadata = self.metadata.create_references(output.path)
        metadata = metadata.model_copy(update={"tensors_fingerprint": self.fingerprint})

        def write_files(staging_directory: Path) -> None:
            save_file(self.tensors, staging_directory / TENSOR_FILE)
            metadata.save(staging_directory)

        output.publish(write_files)

    @classmethod
    def from_pretrained(cls, name: NameOrPath) -> Overlay:
        """Load an overlay from a directory or a hub repository, and verify its checksum."""
        directory = hub.fetch_snapshot(str(name), [METADATA_FILE, TENSOR_FILE])
        if (directory / "config.json").exists():
            raise RegraftError(f"{name} is a whole model, not an overlay. Pass it as `classifier`.")
        for file_name in (METADATA_FILE, TENSOR_FILE):
            if not (directory / file_name).exists():
                raise RegraftError(f"{name} is not an overlay: it has no {file_name}.")
        metadata = OverlayMetadata.load(directory).resolve_references(directory)
        with wrap_read_errors(f"the overlay {name}, which is damaged"):
            tensors = {key: tensor.clone() for key, tensor in load_file(directory / TENSOR_FILE).items()}
        if fingerprint_tensors(tensors.items()) != metadata.tensors_fingerprint:
            raise RegraftError(f"The overlay {name} is damaged: its tensors do not match the recorded checksum.")
        return replace(cls._from_tensors(metadata, tensors), directory=directory.resolve())

    @classmethod
    def _from_tensors(cls, metadata: OverlayMetadata, tensors: dict[str, Tensor]) -> Overlay:
        embedding_delta = None
        if "words.values" in tensors:
            embedding_delta = EmbeddingDelta(
                tensors["words.values"], tensors.get("words.ids"), tensors.get("words.basis")
            )
        block_deltas = {
            key.removeprefix(_BLOCK_KEY_PREFIX): tensor
            for key, tensor in tensors.items()
            if key.startswith(_BLOCK_KEY_PREFIX)
        }
        return cls(
            metadata,
            embedding_delta,
            block_deltas,
            bias_delta=tensors.get("head.bias"),
            parent_sample=tensors.get("parent.sample"),
            head_delta=tensors.get("head.weight"),
        )
