"""`Classifier`: a transformers sequence classifier that takes an overlay for each call or for each text."""

import logging
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import repeat
from typing import Literal, overload
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification

from regraft.attention.matmul import enable_matmul_attention
from regraft.devices.capabilities import require_memory, resolve_device, resolve_dtype, should_use_int8
from regraft.domain.classifier.cls_only import enable_cls_only_last_layer
from regraft.domain.classifier.estimator import FittedEstimator, SortedClassEstimator
from regraft.domain.classifier.head import append_head_features
from regraft.domain.classifier.inference import compute_text_logits, compute_window_logits
from regraft.domain.classifier.tokenization import EncodedText, WindowTokenizer
from regraft.domain.inputs import TextsInput, is_single_row, iter_texts
from regraft.domain.overlay.compatibility import check_compatibility, get_class_names
from regraft.domain.overlay.model import Overlay
from regraft.errors import RegraftError
from regraft.iterables import iter_chunks
from regraft.models.checkpoint import Checkpoint
from regraft.models.loader import load_inference_model
from regraft.models.names import NameOrPath
from regraft.storage.hashing import hash_values

logger = logging.getLogger(__name__)

type OverlayInput = Overlay | Sequence[Overlay | None] | None

TEXT_CHUNK_SIZE = 1024  # the number of texts that are tokenized and sorted by length together


class Classifier(FittedEstimator):
    """A single-label sequence classifier, loaded for inference. Its methods are thread-safe.

    `labels` lists the class names, in the order of the columns of `logits` and `predict_proba`.

    The `texts` argument of the prediction methods is one of:

    - One text: a str, or a dict such as `{"text": ..., "text_pair": ...}`. The result has no batch dimension.
    - An iterable of str, or of `(text, text_pair)` tuples for sentence pairs.
    - A table: a DataFrame, a `datasets.Dataset`, a list of dicts, a `Path` or a `Source`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        quantize: Literal["int8"] | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.labels = get_class_names(checkpoint)
        self.device = resolve_device(device)
        self.dtype = resolve_dtype(dtype, self.device)
        self.int8 = should_use_int8(quantize, self.device)

        model_class = AutoModelForSequenceClassification
        weight_bytes = checkpoint.estimate_weight_bytes(self.dtype, model_class, self.int8)
        require_memory(
            weight_bytes, [self.device], "the classifier's weights", "Set `dtype` to bfloat16, or use a smaller model."
        )
        self.model = load_inference_model(checkpoint, self.dtype, [self.device], model_class, self.int8)
        enable_matmul_attention(self.model, self.dtype)
        self.window_tokenizer = WindowTokenizer(self.model, checkpoint.tokenizer)
        enable_cls_only_last_layer(self.model, self.window_tokenizer)

        self._prepared_overlays: WeakKeyDictionary[Overlay, Overlay] = WeakKeyDictionary()
        self._lock = threading.Lock()  # overlays are applied through hooks on the shared model

    @classmethod
    def from_pretrained(
        cls,
        name: NameOrPath,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        quantize: Literal["int8"] | None = None,
        *,
        revision: str | None = None,
    ) -> Classifier:
        """Load a classifier or a LoRA adapter of one, from a directory or from `revision` of a hub repository.

        `quantize="int8"` runs its linear layers in 8 bits on a CPU, which is faster and slightly less accurate.
        """
        return cls(Checkpoint(name, revision=revision), dtype, device, quantize)

    @property
    def fingerprint(self) -> str:
        """A hash of everything that determines the logits: weights, configuration, tokenizer and precision."""
        return hash_values(self.checkpoint.fingerprint, str(self.dtype), self.int8)

    @overload
    def predict(self, texts: str | Mapping[str, str], overlay: OverlayInput = None) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def predict(self, texts: TextsInput, overlay: OverlayInput = None) -> list[str]: ...

    def predict(self, texts: TextsInput, overlay: OverlayInput = None) -> str | list[str]:
        """Return the most probable label of one text, or a list with one label for each text."""
        class_indices = self.logits(texts, overlay).argmax(-1)
        if class_indices.ndim == 0:
            return self.labels[class_indices.item()]
        return [self.labels[index] for index in class_indices]

    def predict_proba(self, texts: TextsInput, overlay: OverlayInput = None) -> NDArray[np.float32]:
        """Return class probabilities of shape [texts, classes], or [classes] for one text."""
        return torch.from_numpy(self.logits(texts, overlay)).softmax(-1).numpy()

    def logits(self, texts: TextsInput, overlay: OverlayInput = None) -> NDArray[np.float32]:
        """Return logits of shape [texts, classes], or [classes] for one text.

        A text that exceeds the model's input length gets the mean over its windows. `overlay` is one overlay for all
        texts, or a list with an overlay or None for each text.
        """
        if isinstance(texts, str) or is_single_row(texts):
            return self.logits([texts], overlay)[0]  # type: ignore[arg-type]
        all_texts: Iterable[str] = iter_texts(texts, "test")
        overlays: Iterable[Overlay | None]
        if isinstance(overlay, list | tuple):
            all_texts = list(all_texts)
            overlays = overlay
            if len(overlay) != len(all_texts):
                raise RegraftError(
                    f"`overlay` has {len(overlay)} entries for {len(all_texts)} texts. Pass one, or one for each."
                )
        else:
            overlays = repeat(overlay)  # type: ignore[arg-type]

        chunk_logits = [np.zeros((0, len(self.labels)), np.float32)]
        for chunk in iter_chunks(zip(all_texts, overlays, strict=False), TEXT_CHUNK_SIZE):
            chunk_texts = [text for text, _ in chunk]
            chunk_overlays = [None if entry is None else self.prepare_overlay(entry) for _, entry in chunk]
            with self._lock:
                logits = compute_text_logits(self.model, self.window_tokenizer, chunk_texts, chunk_overlays)
            chunk_logits.append(logits.numpy())
        return np.concatenate(chunk_logits)

    @cached_property
    def classes_(self) -> NDArray[np.str_]:
        """`labels` as an array, for scikit-learn."""
        if self.labels != sorted(self.labels):
            logger.warning(
                "The classes of %s are not in sorted order, which scikit-learn's probability metrics such as roc_auc "
                "and neg_log_loss assume. For those, score classifier.to_sklearn().",
                self.checkpoint.name,
            )
        return np.array(self.labels)

    def to_sklearn(self, overlay: Overlay | None = None) -> SortedClassEstimator:
        """Return a scikit-learn estimator with sorted classes that predicts with `overlay`."""
        return SortedClassEstimator(self.labels, partial(self.predict_proba, overlay=overlay))

    def encode(self, texts: TextsInput) -> list[EncodedText]:
        """Return the windows of each text, for `compute_window_logits`. One text gives a list of one."""
        batch = [texts] if isinstance(texts, str) else texts
        return self.window_tokenizer.encode(list(iter_texts(batch, "test")))

    def compute_window_logits(
        self, windows: Sequence[list[int]], overlays: Sequence[Overlay | None]
    ) -> NDArray[np.float32]:
        """Return logits of shape [windows, classes]. Each window has an overlay from `prepare_overlay`, or None."""
        with self._lock:
            return compute_window_logits(self.model, self.window_tokenizer, windows, overlays).numpy()

    def compute_features(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return each text's logits followed by the input of the output layer: [texts, classes + head features]."""
        if not texts:
            return np.zeros(0, np.float32)
        with self._lock, append_head_features(self.model):
            return compute_text_logits(self.model, self.window_tokenizer, texts, [None] * len(texts)).numpy()

    def prepare_overlay(self, overlay: Overlay) -> Overlay:
        """Return `overlay` on this classifier's device. Raise `RegraftError` if it was made for another model."""
        if not isinstance(overlay, Overlay):
            raise RegraftError(
                f"`overlay` must be an Overlay, not {type(overlay).__name__}. Load one with Overlay.from_pretrained."
            )
        if overlay not in self._prepared_overlays:
            check_compatibility(overlay, self.checkpoint, self.model)
            self._prepared_overlays[overlay] = overlay.to(self.device)
        return self._prepared_overlays[overlay]
