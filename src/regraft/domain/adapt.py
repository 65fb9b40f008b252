"""`adapt` and `adapt_all`: train an overlay, or a whole classifier, on unlabeled texts of a new domain."""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Unpack

from regraft.data.source import DataInput
from regraft.distributed.collectives import wait_for_all_ranks
from regraft.domain.classifier.loading import list_model_inputs, publish_classifier
from regraft.domain.classifier.model import Classifier
from regraft.domain.classifier.parent import find_parent, load_language_model
from regraft.domain.inputs import TextsInput, iter_texts
from regraft.domain.mlm import train_embeddings
from regraft.domain.overlay.compatibility import create_parent_binding, sample_embedding_rows
from regraft.domain.overlay.model import Overlay
from regraft.domain.self_training.config import NO_TEACHER, SELF_TRAINING_FIELDS, AdaptOptions
from regraft.domain.self_training.config import AdaptConfig as AdaptConfig
from regraft.domain.self_training.config import Method as Method
from regraft.domain.self_training.dataset import TargetDataset, build_target_dataset
from regraft.domain.self_training.pipeline import SelfTrainingPipeline
from regraft.domain.self_training.report import SelfTrainingReport
from regraft.domain.teachers.base import Teacher
from regraft.errors import RegraftError
from regraft.models.names import NameOrPath
from regraft.storage.hashing import hash_values
from regraft.storage.outputs import OutputDirectory
from regraft.storage.result_cache import get_cache_directory
from regraft.storage.seen_rows import record_seen_rows
from regraft.training.trainer import resolve_training_device

log = logging.getLogger(__name__)

type TeachersInput = NameOrPath | Teacher | Sequence[NameOrPath | Teacher] | None


def adapt(
    classifier: Classifier,
    texts: TextsInput,
    method: Method = "self-train",
    *,
    teacher: TeachersInput = None,
    labeled: DataInput | None = None,
    model: NameOrPath | None = None,
    logs: NameOrPath = "regraft-logs",
    **options: Unpack[AdaptOptions],
) -> Overlay:
    """Train an overlay that adapts `classifier` to `texts`. After an interruption, the same call resumes.

    If self-training is unlikely to help, it logs a warning and returns an overlay that changes nothing, with the
    reason in `overlay.teaching.declined`.

    Args:
        classifier: The classifier to adapt. It is not modified.
        texts: Unlabeled texts of the new domain: strings, a table or a file.
        method: Self-training, or one of the language modeling methods.
        teacher: One or more of: a sentence encoder, an NLI model, a causal language model or expert, an
            OpenAI-compatible URL, or a `Teacher`. By default intfloat/e5-small-v2. "none" uses no second model.
        labeled: A table or file with some labeled texts of the new domain.
        model: For a language modeling method, the classifier's parent, if the classifier doesn't record it.
        logs: The directory for the logs of `tracker`.
        options: The fields of `AdaptConfig`.
    """
    config = AdaptConfig.from_options(method, **options)
    resolve_training_device(config)
    teachers = _list_teachers(teacher)
    if method != "self-train":
        passed_names = [name for name in SELF_TRAINING_FIELDS if name in config.model_fields_set]
        passed_names += [name for name, value in (("teacher", teacher), ("labeled", labeled)) if value is not None]
        if passed_names:
            raise RegraftError(f"`{passed_names[0]}` applies to self-train only, not to {method}.")
        return _train_language_model_overlay(classifier, _load_texts(texts), model, config, Path(logs))

    dataset = build_target_dataset(_load_texts(texts), labeled, classifier.labels, config)
    with _open_work_directory(classifier.fingerprint, dataset.texts, config) as work_directory:
        pipeline = SelfTrainingPipeline(classifier, dataset, teachers, config, work_directory, Path(logs))
        overlay = pipeline.train_overlay()
    assert overlay.teaching is not None
    if overlay.teaching.declined:
        _warn_about_skip(overlay.teaching)
    else:
        record_seen_rows(overlay.fingerprint, labeled=_list_labeled_texts(dataset), unlabeled=dataset.texts)
    return overlay


def adapt_all(
    classifier: Classifier,
    texts: TextsInput,
    output: NameOrPath,
    *,
    teacher: TeachersInput = None,
    labeled: DataInput | None = None,
    overwrite: bool = False,
    **options: Unpack[AdaptOptions],
) -> SelfTrainingReport:
    """Self-train every weight of `classifier`, and save the result in `output` as a transformers model.

    If adaptation is skipped, `output` is a copy of the classifier. The other arguments are those of `adapt`.
    """
    config = AdaptConfig.from_options(**options)
    if config.method != "self-train":
        raise RegraftError(f"Only self-train can train every weight, not {config.method}.")
    resolve_training_device(config)
    teachers = _list_teachers(teacher)
    inputs = [texts, labeled, config.feature_cache, *(teachers or []), *list_model_inputs(classifier.checkpoint)]
    with OutputDirectory(output, overwrite=overwrite, inputs=inputs) as output_directory:
        dataset = build_target_dataset(_load_texts(texts), labeled, classifier.labels, config)
        pipeline = SelfTrainingPipeline(
            classifier, dataset, teachers, config, output_directory.work_directory, output_directory.log_directory
        )
        trained_model, report = pipeline.train_classifier()
        if report.declined:
            _warn_about_skip(report)
            publish_classifier(trained_model, classifier.checkpoint, output_directory)
        else:
            publish_classifier(
                trained_model,
                classifier.checkpoint,
                output_directory,
                embeddings="trained",
                labeled_texts=_list_labeled_texts(dataset),
                unlabeled_texts=dataset.texts,
            )
    return report


def _train_language_model_overlay(
    classifier: Classifier, texts: list[str], parent_name: NameOrPath | None, config: AdaptConfig, log_directory: Path
) -> Overlay:
    device, _ = resolve_training_device(config)
    parent = find_parent(classifier.checkpoint, parent_name)
    language_model = load_language_model(parent, device)
    # An empty overlay shows before training whether the result would be compatible with the classifier.
    binding = create_parent_binding(parent, config.method)
    classifier.prepare_overlay(Overlay(binding, parent_sample=sample_embedding_rows(language_model)))
    with _open_work_directory(parent.fingerprint, texts, config) as work_directory:
        overlay, _ = train_embeddings(
            parent, language_model, texts, config.method, config, work_directory, log_directory
        )
    record_seen_rows(overlay.fingerprint, unlabeled=texts)
    return overlay


def _load_texts(texts: TextsInput) -> list[str]:
    if isinstance(texts, str) and not os.path.exists(os.path.expanduser(texts)):
        raise RegraftError("`texts` must be a list of texts, a table or an existing file, not one text.")
    loaded_texts = list(iter_texts(texts))
    if not any(text.strip() for text in loaded_texts):
        raise RegraftError("There is no text to adapt to.")
    return loaded_texts


def _list_teachers(teacher: TeachersInput) -> list[str | Teacher] | None:
    """Return the distinct teachers, or None for the default teacher."""
    if teacher is None:
        return None
    teachers: list[str | Teacher] = []
    for entry in teacher if isinstance(teacher, list | tuple) else [teacher]:
        if not isinstance(entry, str | os.PathLike | Teacher):
            raise RegraftError(f'`teacher` must be a model name, a URL, a Teacher or "none", not {entry!r}.')
        teachers.append(entry if isinstance(entry, Teacher) else os.fspath(entry))
    distinct_teachers = [entry for index, entry in enumerate(teachers) if entry not in teachers[:index]]
    if NO_TEACHER in distinct_teachers and len(distinct_teachers) > 1:
        raise RegraftError('`teacher="none"` cannot be combined with other teachers.')
    return distinct_teachers


def _list_labeled_texts(dataset: TargetDataset) -> list[str]:
    return [dataset.texts[index] for index in dataset.labels]


def _warn_about_skip(report: SelfTrainingReport) -> None:
    log.warning("Adaptation was skipped, and the result changes nothing: %s.", report.declined)


@contextmanager
def _open_work_directory(model_fingerprint: str, texts: list[str], config: AdaptConfig) -> Iterator[Path]:
    """Yield the directory for resumable state. It is removed on success only, so that the same call resumes."""
    directory = (
        get_cache_directory() / "unfinished" / hash_values(model_fingerprint, texts, config.get_cache_key_fields())
    )
    yield directory
    wait_for_all_ranks()
    shutil.rmtree(directory, ignore_errors=True)
