"""Caches one row of model outputs for each text, so that no model processes a text twice."""

import base64
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from regraft.domain.inputs import get_text_key
from regraft.iterables import iter_chunks
from regraft.progress import track_progress
from regraft.storage.hashing import hash_values
from regraft.storage.result_cache import ResultCache
from regraft.storage.resumable import fill_cache

type FloatArray = NDArray[np.floating]

_CHUNK_SIZE = 256  # texts; an interruption loses at most one chunk
_STORED_DTYPE = np.dtype("<f2")


class FeatureCache:
    """Stores per-text rows in float16, keyed by the content of the model and of the text."""

    def __init__(self, result_cache: ResultCache) -> None:
        self._result_cache = result_cache

    def get_rows(
        self,
        model_key: str,
        texts: Sequence[str],
        compute_rows: Callable[[list[str]], FloatArray],
        progress_label: str,
        chunk_size: int = _CHUNK_SIZE,
    ) -> FloatArray:
        """Return float16 rows of shape [texts, columns], and call `compute_rows` only for uncached texts.

        `model_key` is a hash of everything but the text that determines a row. Under torchrun, every rank makes the
        same call and computes a shard of the rows.
        """
        keys = [hash_values(model_key, get_text_key(text)) for text in texts]
        # Chunks of similar length need little padding.
        keyed_texts = sorted(dict(zip(keys, texts, strict=True)).items(), key=lambda item: (len(item[1]), item[0]))
        character_count = sum(len(text) for _, text in keyed_texts)
        with track_progress(progress_label, character_count) as progress_bar:

            def compute_entries(missing_items: Iterator[tuple[str, str]]) -> Iterator[tuple[str, str]]:
                for chunk in iter_chunks(missing_items, chunk_size):
                    rows = compute_rows([text for _, text in chunk])
                    for (key, text), row in zip(chunk, rows, strict=True):
                        yield key, _encode_row(row)
                        progress_bar.advance(len(text))
                    self._result_cache.commit()

            fill_cache(self._result_cache, keyed_texts, compute_entries, lambda text: progress_bar.advance(len(text)))
        return np.stack([_decode_row(self._result_cache.get(key)) for key in keys])


def _encode_row(row: FloatArray) -> str:
    max_value = np.finfo(_STORED_DTYPE).max
    return base64.b64encode(row.clip(-max_value, max_value).astype(_STORED_DTYPE).tobytes()).decode()


def _decode_row(encoded_row: str) -> FloatArray:
    return np.frombuffer(base64.b64decode(encoded_row), _STORED_DTYPE)
