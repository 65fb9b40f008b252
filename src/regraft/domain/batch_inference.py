"""Runs a classifier over a file of any length, one chunk of rows at a time."""

from collections.abc import Iterator, Sequence
from functools import partial

from regraft.data.file_job import FileJob, ResultFactory
from regraft.data.reader import Record
from regraft.data.source import Source
from regraft.data.texts import read_texts
from regraft.distributed.collectives import map_across_ranks
from regraft.domain.classifier.model import TEXT_CHUNK_SIZE, Classifier
from regraft.domain.inputs import get_text_key
from regraft.domain.overlay.model import Overlay
from regraft.iterables import iter_chunks
from regraft.progress import track_progress
from regraft.storage.hashing import hash_values
from regraft.storage.resumable import get_or_compute

_MAX_CHUNK_PROBABILITIES = 1 << 20  # bounds the size of one cache entry if there are many classes


def predict_file(classifier: Classifier, overlay: Overlay | None, source: Source, job: FileJob) -> ResultFactory:
    """Classify `source` into the cache of `job`, which has scanned it. Return the argument for `job.finish`."""
    column_names = ["prediction", *(f"probability_{label}" for label in classifier.labels)]
    job.add_columns(column_names)
    model_key = hash_values(classifier.fingerprint, overlay and overlay.fingerprint)
    chunk_size = max(1, min(TEXT_CHUNK_SIZE, _MAX_CHUNK_PROBABILITIES // len(classifier.labels)))

    def iter_keyed_chunks() -> Iterator[tuple[str, list[Record]]]:
        for chunk in iter_chunks(read_texts(source, "test"), chunk_size):
            yield hash_values(model_key, [get_text_key(record.values[0]) for record in chunk]), chunk

    def compute_probabilities(records: Sequence[Record]) -> list[list[float]]:
        return classifier.predict_proba([record.values[0] for record in records], overlay).tolist()

    def create_fields(probabilities: list[float]) -> dict[str, object]:
        prediction = classifier.labels[probabilities.index(max(probabilities))]
        values = [prediction, *(float(f"{probability:.6g}") for probability in probabilities)]
        return dict(zip(column_names, values, strict=True))

    def iter_results() -> Iterator[tuple[Record, dict[str, object] | None]]:
        for cache_key, chunk in iter_keyed_chunks():
            chunk_probabilities = job.cache.get(cache_key)
            for index, record in enumerate(chunk):
                yield record, None if chunk_probabilities is None else create_fields(chunk_probabilities[index])

    with track_progress("Predicting", job.row_count) as progress:
        for cache_key, chunk in iter_keyed_chunks():
            get_or_compute(job.cache, cache_key, partial(map_across_ranks, compute_probabilities, chunk))
            progress.advance(len(chunk))
    return iter_results
