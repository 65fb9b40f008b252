"""The published protocol: three classifiers, each with its own and with adapted embeddings, on each target domain."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from regraft.data.source import Source
from regraft.data.texts import read_texts
from regraft.distributed.collectives import map_across_ranks, wait_for_all_ranks
from regraft.domain.adapt import adapt
from regraft.domain.classifier.labels import get_distinct_labels, match_labels, normalize_label
from regraft.domain.classifier.model import Classifier
from regraft.domain.classifier.training import ClassifierTrainingConfig, train_classifier
from regraft.domain.evaluation import ClassifierEvaluation, EvaluationSummary, Outcome
from regraft.domain.metadata import EmbeddingMode
from regraft.domain.overlay.merge import create_replacement_overlay
from regraft.domain.overlay.model import Overlay
from regraft.domain.self_training.config import DEFAULT_TEACHER, AdaptConfig, Method
from regraft.domain.study_config import Domain, StudyConfig, StudyStage
from regraft.models.checkpoint import Checkpoint
from regraft.models.names import is_local_directory
from regraft.storage.hashing import hash_values
from regraft.storage.result_cache import ResultCache, open_result_cache
from regraft.storage.resumable import get_or_compute
from regraft.storage.seen_rows import SeenRows

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyResult:
    """`cells` is indexed by classifier, embeddings and domain, and `perplexity` by method and domain."""

    model: str
    domains: list[str]
    cells: dict[str, dict[str, dict[str, EvaluationSummary]]] = field(default_factory=dict)
    perplexity: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)

    def to_dict(self) -> dict[str, object]:
        """Return the JSON representation."""
        return {"model": self.model, "domains": self.domains, "cells": self.cells, "perplexity": self.perplexity}


class Study:
    """Runs a study. Classifiers, overlays and predictions are cached in `work_directory` under content hashes."""

    def __init__(
        self, config: StudyConfig, data_directory: Path, work_directory: Path, dtype: str = "auto", device: str = "auto"
    ) -> None:
        """Validate the training options and all data, because the run may take hours."""
        self.config = config
        self.work_directory = work_directory
        self.dtype = dtype
        self.device = device
        self.parent = Checkpoint(config.model)
        self.domains = config.find_domains(data_directory)
        self.source = Source(location=str(data_directory / config.source), limit=config.source_rows)

        ClassifierTrainingConfig(**self._get_options("source"))
        ClassifierTrainingConfig(**self._get_options("in-domain"))
        for method in config.methods:
            AdaptConfig.from_options(**self._get_options(method))
        source_classes = _read_class_names(self.source, "train")
        for domain in self.domains:
            test_labels = _read_class_names(domain.test, "test")
            match_labels(test_labels, source_classes, config.label_map)
            train_rows = _read_labeled_rows(domain.train, "train")
            match_labels(test_labels, get_distinct_labels(label for _, label in train_rows))
            train_texts = {text for text, _ in train_rows}
            overlap_count = sum(text in train_texts for text, _ in _read_labeled_rows(domain.test, "test"))
            if overlap_count:
                logger.warning("%d test rows of %s are also in its training split.", overlap_count, domain.name)

    @property
    def sources(self) -> list[Source]:
        """All data that the study reads."""
        return [self.source, *(split for domain in self.domains for split in (domain.train, domain.test))]

    def run(self) -> StudyResult:
        """Train and evaluate whatever is not cached, and return all cells."""
        result = StudyResult(self.config.model, [domain.name for domain in self.domains])
        source_classifiers = {
            "source": self._load_or_train_classifier("source", self.source, "trained"),
            "source, frozen embeddings": self._load_or_train_classifier("source", self.source, "frozen"),
        }
        with open_result_cache(self.work_directory / "predictions.sqlite") as result_cache:
            for domain in self.domains:
                logger.info("Domain: %s", domain.name)
                in_domain_classifier = self._load_or_train_classifier("in-domain", domain.train, "trained")
                for name, classifier in {"in-domain": in_domain_classifier, **source_classifiers}.items():
                    self._add_cells(result, name, classifier, domain, result_cache)
        return result

    def _add_cells(
        self, result: StudyResult, name: str, classifier: Classifier, domain: Domain, result_cache: ResultCache
    ) -> None:
        """Evaluate the classifier `name` on `domain`, with its own embeddings and with each method's."""
        is_in_domain = name == "in-domain"
        label_map = {} if is_in_domain else self.config.label_map
        baseline_outcomes = _get_outcomes(classifier, None, domain.test, label_map, result_cache)
        test_texts = [text for text, _ in _read_labeled_rows(domain.test, "test")]
        summaries = {"own": _summarize(classifier, None, baseline_outcomes, test_texts)}
        for method in self.config.methods:
            if method == "self-train" and is_in_domain:  # there is no domain shift to correct
                continue
            overlay = self._load_or_train_overlay(classifier, domain, method)
            adapted_outcomes = _get_outcomes(classifier, overlay, domain.test, label_map, result_cache)
            paired_outcomes = [
                adapted._replace(baseline_class=baseline.predicted_class)
                for adapted, baseline in zip(adapted_outcomes, baseline_outcomes, strict=True)
            ]
            summaries[method] = _summarize(classifier, overlay, paired_outcomes, test_texts)
            if overlay.perplexity:
                result.perplexity.setdefault(method, {})[domain.name] = overlay.perplexity
        for embeddings, summary in summaries.items():
            result.cells.setdefault(name, {}).setdefault(embeddings, {})[domain.name] = summary

    def _get_options(self, stage: StudyStage) -> dict[str, Any]:
        return {"dtype": self.dtype, "device": self.device} | self.config.training.get(stage, {})

    def _get_teacher_keys(self) -> list[str]:
        """Return the content hash of each local teacher, and the name of any other."""
        teacher = self.config.teacher or DEFAULT_TEACHER
        names = [teacher] if isinstance(teacher, str) else teacher
        return [Checkpoint(name).fingerprint if is_local_directory(name) else name for name in names]

    def _load_or_train_classifier(self, stage: StudyStage, data: Source, embeddings: EmbeddingMode) -> Classifier:
        options: dict[str, Any] = self._get_options(stage) | {"embeddings": embeddings}
        option_fields = ClassifierTrainingConfig(**options).get_cache_key_fields()
        cache_key = hash_values(self.parent.fingerprint, _read_labeled_rows(data, "train"), option_fields)
        directory = self.work_directory / f"classifier-{cache_key}"
        if not directory.exists():
            logger.info("Training the %s classifier with %s embeddings.", stage, embeddings)
            train_classifier(data, self.config.model, directory, **options)
        return Classifier.from_pretrained(directory, self.dtype, self.device)

    def _load_or_train_overlay(self, classifier: Classifier, domain: Domain, method: Method) -> Overlay:
        options: dict[str, Any] = self._get_options(method) | {"method": method}
        texts = [text for text, _ in _read_labeled_rows(domain.train, "train")]
        key_parts = [self.parent.fingerprint, texts, AdaptConfig.from_options(**options).get_cache_key_fields()]
        if method == "self-train":
            key_parts += [classifier.fingerprint, self._get_teacher_keys()]
            options["teacher"] = self.config.teacher
        cache_key = hash_values(*key_parts)
        directory = self.work_directory / f"overlay-{cache_key}"
        if not directory.exists():
            logger.info("Training an overlay with method %s.", method)
            log_directory = directory.with_name(f"{directory.name}-logs")
            overlay = adapt(classifier, texts, model=self.config.model, logs=log_directory, **options)
            overlay.save_pretrained(directory)
            wait_for_all_ranks()  # only the main process writes
        return Overlay.from_pretrained(directory)


def _get_outcomes(
    classifier: Classifier, overlay: Overlay | None, data: Source, label_map: dict[str, str], result_cache: ResultCache
) -> list[Outcome]:
    """Return the cached or computed outcome of each test row. An MLM overlay replaces the embeddings, as published."""
    records = list(read_texts(data, "test", labeled=True))

    def compute_classes() -> list[list[int]]:
        applied_overlay = overlay
        if overlay and overlay.metadata.parent:
            applied_overlay = create_replacement_overlay(overlay, classifier.checkpoint)
        labels = get_distinct_labels(record.values[1] for record in records)
        class_indices = match_labels(labels, classifier.labels, label_map, check_unused=False)
        predicted_classes = map_across_ranks(
            lambda texts: classifier.logits(texts, applied_overlay).argmax(-1).tolist(),
            [record.values[0] for record in records],
        )
        true_classes = [class_indices[normalize_label(record.values[1])] for record in records]
        return [list(classes) for classes in zip(true_classes, predicted_classes, strict=True)]

    data_key = hash_values([record.values for record in records], label_map)
    cache_key = hash_values(classifier.fingerprint, overlay and overlay.fingerprint, data_key)
    return [Outcome(*classes) for classes in get_or_compute(result_cache, cache_key, compute_classes)]


def _summarize(
    classifier: Classifier, overlay: Overlay | None, outcomes: list[Outcome], texts: list[str]
) -> EvaluationSummary:
    """Return one cell. Like `evaluate_classifier`, it counts the test `texts` that were used in training."""
    seen = SeenRows(classifier.checkpoint.weights_fingerprint, *([overlay.fingerprint] if overlay else []))
    seen_label_count = sum(map(seen.has_labeled, texts))
    seen_row_count = sum(seen.has_labeled(text) or seen.has_unlabeled(text) for text in texts)
    return ClassifierEvaluation(classifier.labels, Counter(outcomes), seen_row_count, seen_label_count).summary()


def _read_labeled_rows(data: Source, split: str) -> list[list[str]]:
    return [record.values for record in read_texts(data, split, labeled=True)]


def _read_class_names(data: Source, split: str) -> list[str]:
    return get_distinct_labels(label for _, label in _read_labeled_rows(data, split))
