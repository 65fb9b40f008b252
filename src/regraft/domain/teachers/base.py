"""The `Teacher` interface, and helpers that its implementations share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from regraft.domain.teachers.feature_cache import FeatureCache, FloatArray
from regraft.models.checkpoint import Checkpoint, Tokenizer

MAX_TEACHER_TOKENS = 512
_MAX_CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True)
class TeacherOutputs:
    """A teacher's outputs for a list of texts. At least one of the two arrays is present.

    Attributes:
        scores: [texts, classes], higher for a more probable class. Their scale and class offsets are arbitrary.
        features: [texts, dimensions], in which texts of one class are near each other.
    """

    scores: FloatArray | None = None
    features: FloatArray | None = None


class Teacher(ABC):
    """A source of class scores or features for unlabeled texts. Pass an instance to `adapt` as `teacher`.

    Attributes:
        name: Identifies the teacher in reports, which are stored in the overlay.
    """

    name: str

    @abstractmethod
    def compute_outputs(
        self, texts: Sequence[str], class_descriptions: Sequence[str], cache: FeatureCache
    ) -> TeacherOutputs:
        """Return outputs for `texts`, with one column of scores for each of `class_descriptions`.

        Work that goes through `cache.get_rows` is resumable, and is divided among the ranks of a torchrun job.
        """


@dataclass(frozen=True)
class Precision:
    """Where and how a local teacher model runs."""

    device: torch.device
    dtype: torch.dtype
    int8: bool = False

    @property
    def cache_key(self) -> str:
        """The part of a cache key that stands for the arithmetic."""
        return f"{self.dtype}/{self.int8}"

    @property
    def batch_tokens(self) -> int:
        """The number of tokens in one forward pass, including padding."""
        return 1024 if self.device.type == "cpu" else 16384


def get_display_name(checkpoint: Checkpoint) -> str:
    """Return the hub name, or the last component of a local path, so that no overlay stores an absolute path."""
    return checkpoint.directory.resolve().name if checkpoint.is_local else checkpoint.name


def truncate_texts(texts: Sequence[str], tokenizer: Tokenizer, max_tokens: int) -> tuple[list[str], list[int]]:
    """Remove the middle of each text that exceeds `max_tokens`. Return the texts and their token counts."""
    half_tokens = max(1, max_tokens // 2)
    shortened_texts = [truncate_characters(text, max_tokens * _MAX_CHARACTERS_PER_TOKEN) for text in texts]
    token_id_lists = tokenizer(shortened_texts, add_special_tokens=False, verbose=False)["input_ids"]
    truncated_texts = []
    token_counts = []
    for text, token_ids in zip(shortened_texts, token_id_lists, strict=True):
        if len(token_ids) > 2 * half_tokens:
            text = f"{tokenizer.decode(token_ids[:half_tokens])} {tokenizer.decode(token_ids[-half_tokens:])}"
        truncated_texts.append(text)
        token_counts.append(min(len(token_ids), 2 * half_tokens))
    return truncated_texts, token_counts


def truncate_characters(text: str, max_characters: int) -> str:
    """Remove the middle of `text` if it exceeds `max_characters`."""
    if len(text) <= max_characters:
        return str(text)
    half_characters = max_characters // 2
    return f"{text[:half_characters]} {text[-half_characters:]}"


def format_instruction(text: str, class_descriptions: Sequence[str]) -> str:
    """Return the prompt that asks a language model for the class of `text`. Its prefix is the same for all texts."""
    class_list = "\n".join(f"- {description}" for description in class_descriptions)
    return (
        f"Classify the text into exactly one of these classes:\n{class_list}\n\n"
        f"Text: {text}\n\nAnswer with the class only."
    )
