"""A sentence encoder as a teacher."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import torch
lazy from sentence_transformers import SentenceTransformer

from regraft.domain.teachers.base import (
    MAX_TEACHER_TOKENS,
    Precision,
    Teacher,
    TeacherOutputs,
    get_display_name,
    truncate_texts,
)
from regraft.domain.teachers.feature_cache import FeatureCache, FloatArray
from regraft.errors import RegraftError, wrap_read_errors
from regraft.kernels.cpu_linear import Int8Linear
from regraft.models.checkpoint import Checkpoint
from regraft.models.names import split_revision
from regraft.models.prepack import prepack_linear_layers
from regraft.storage.hashing import hash_values
from regraft.training.batching import make_sorted_batches

log = logging.getLogger(__name__)

_CLASS_TEMPLATE = "This is {}."
_E5_NAME = re.compile(r"\be5\b", re.IGNORECASE)
_E5_PROMPT = "query: "  # E5 models are trained with this prefix, but their configuration does not declare it
_RESERVED_TOKENS = 8  # for special tokens and the prompt
_MIN_INT8_SIMILARITY = 0.95
_INT8_PROBE_TEXTS = ["The delivery was late, and the box was damaged.", "What a wonderful match!", "Shares fell 3%."]


class EncoderTeacher(Teacher):
    """Gives each text's embedding as features, and its cosine similarity to each class description as scores."""

    def __init__(self, checkpoint: Checkpoint, precision: Precision) -> None:
        self.name = get_display_name(checkpoint)
        self._checkpoint = checkpoint
        self._precision = precision
        self._model = _load_sentence_transformer(checkpoint, precision)
        self._prompt = self._model.prompts.get("classification") or (_E5_PROMPT if _E5_NAME.search(self.name) else None)
        max_tokens = min(MAX_TEACHER_TOKENS, self._model.max_seq_length or MAX_TEACHER_TOKENS)
        self._max_text_tokens = max_tokens - _RESERVED_TOKENS
        if precision.int8:
            self._quantize_model()

    def compute_outputs(
        self, texts: Sequence[str], class_descriptions: Sequence[str], cache: FeatureCache
    ) -> TeacherOutputs:
        """Return unit-length embeddings, and their similarities to "This is {description}."."""
        model_key = hash_values("encoder", self._checkpoint.fingerprint, self._precision.cache_key, self._prompt)
        embeddings = cache.get_rows(model_key, texts, self.embed_texts, f"Embedding with {self.name}").astype(float)
        class_embeddings = self.embed_texts([_CLASS_TEMPLATE.format(text) for text in class_descriptions])
        return TeacherOutputs(scores=embeddings @ class_embeddings.T, features=embeddings)

    def embed_texts(self, texts: list[str]) -> FloatArray:
        """Return unit-length embeddings of shape [texts, dimensions]."""
        truncated_texts, token_counts = truncate_texts(texts, self._checkpoint.tokenizer, self._max_text_tokens)
        lengths = [token_count + _RESERVED_TOKENS for token_count in token_counts]
        embeddings: dict[int, FloatArray] = {}
        for batch in make_sorted_batches(range(len(texts)), lengths, self._precision.batch_tokens):
            batch_embeddings = self._model.encode(
                [truncated_texts[index] for index in batch],
                prompt=self._prompt,
                batch_size=len(batch),
                normalize_embeddings=True,
                show_progress_bar=False,
            )
            embeddings.update(zip(batch, batch_embeddings, strict=True))
        return np.stack([embeddings[index] for index in range(len(texts))])

    def _quantize_model(self) -> None:
        """Switch the linear layers to int8, unless that changes the embeddings of a few probe texts too much."""
        expected = self.embed_texts(_INT8_PROBE_TEXTS)
        try:
            prepack_linear_layers(self._model, torch.float32, Int8Linear)
            actual = self.embed_texts(_INT8_PROBE_TEXTS)
            # Some encoders map all texts near one direction, so compare the differences between texts.
            similarity = np.corrcoef((expected - expected.mean(0)).ravel(), (actual - actual.mean(0)).ravel())[0, 1]
            if not similarity >= _MIN_INT8_SIMILARITY:
                raise RegraftError(f"its int8 embeddings have correlation {similarity:.2f} with the float32 ones")
        except (RegraftError, RuntimeError, AttributeError, TypeError) as error:
            log.info("The teacher %s runs in float32: %s", self.name, error)
            self._model = _load_sentence_transformer(self._checkpoint, self._precision)


def _load_sentence_transformer(checkpoint: Checkpoint, precision: Precision) -> SentenceTransformer:
    checkpoint.download_weights()  # rejects pickled weights
    location = str(checkpoint.directory) if checkpoint.is_local else split_revision(checkpoint.name)[0]
    with wrap_read_errors(f"the sentence encoder {checkpoint.name}"), torch.random.fork_rng(devices=[]):
        model = SentenceTransformer(
            location,
            revision=None if checkpoint.is_local else checkpoint.directory.name,
            device=str(precision.device),
            trust_remote_code=False,
            use_kernels=False,
            model_kwargs={"dtype": precision.dtype, "use_safetensors": True, "attn_implementation": None},
        )
    return model.eval().requires_grad_(False)
