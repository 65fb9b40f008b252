"""Validates and gathers the inputs of self-training: texts, labeled rows, a class prior and class descriptions."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from regraft.data.normalization import normalize_text
from regraft.data.source import DataInput
from regraft.data.texts import read_texts
from regraft.domain.classifier.labels import format_labels, get_distinct_labels, match_labels, normalize_label
from regraft.domain.inputs import iter_checked_records
from regraft.domain.self_training.config import AdaptConfig
from regraft.domain.teachers.feature_cache import FloatArray
from regraft.errors import RegraftError, add_error_location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TargetDataset:
    """The texts of the new domain, and what the user knows about them.

    Attributes:
        texts: The distinct texts, including those of the labeled rows.
        class_descriptions: What the teachers are told about each class, in the classifier's order.
        class_prior: The proportion of each class, if the user gave it.
        labels: The class index of each labeled text, by its index in `texts`.
    """

    texts: list[str]
    class_descriptions: list[str]
    class_prior: FloatArray | None = None
    labels: dict[int, int] = field(default_factory=dict)


def build_target_dataset(
    texts: Sequence[str], labeled: DataInput | None, class_names: Sequence[str], config: AdaptConfig
) -> TargetDataset:
    """Sample at most `config.max_texts` distinct texts, and add the `labeled` rows."""
    texts = _sample_distinct_texts(texts, config.max_texts, config.seed)
    records = [] if labeled is None else list(iter_checked_records(read_texts(labeled, "train", labeled=True)))
    label_names = get_distinct_labels(record.values[1] for record in records)
    class_indices = match_labels(label_names, class_names, config.label_map, check_unused=False)
    text_indices = {normalize_text(text): index for index, text in enumerate(texts)}
    labels: dict[int, int] = {}
    for record in records:
        text, label = record.values
        text_index = text_indices.setdefault(normalize_text(text), len(texts))
        if text_index == len(texts):
            texts.append(text)
        class_index = class_indices[normalize_label(label)]
        if labels.setdefault(text_index, class_index) != class_index:
            with add_error_location(record.location):
                raise RegraftError("an earlier row gives this text another label.")
    class_prior = None
    if config.class_prior is not None:
        class_prior = _parse_class_prior(config.class_prior, class_names, config.label_map)
    return TargetDataset(texts, _get_class_descriptions(class_names, config), class_prior, labels)


def _sample_distinct_texts(texts: Sequence[str], max_count: int, seed: int) -> list[str]:
    """Duplicates are removed, because a leave-one-out prediction would see a text's own label through its copy."""
    distinct_texts = list({normalize_text(text): text for text in texts if text.strip()}.values())
    if len(distinct_texts) <= max_count:
        return distinct_texts
    log.info("Using a sample of %d of the %d distinct texts. See `max_texts`.", max_count, len(distinct_texts))
    return random.Random(seed).sample(distinct_texts, max_count)


def _parse_class_prior(
    class_prior: Mapping[str, float] | Sequence[float], class_names: Sequence[str], label_map: Mapping[str, str]
) -> FloatArray:
    if isinstance(class_prior, Mapping):
        class_indices = match_labels(list(class_prior), class_names, label_map, check_unused=False)
        values = {class_indices[normalize_label(name)]: value for name, value in class_prior.items()}
    else:
        values = dict(enumerate(class_prior))
    proportions = np.array([values.get(index, -1) for index in range(len(class_names))], float)
    if len(class_prior) != len(class_names) or proportions.min() < 0 or not 0 < proportions.sum() < np.inf:
        example = ",".join(f"{name}={1 / len(class_names):.2g}" for name in class_names[:10])
        raise RegraftError(f"`class_prior` needs a proportion of 0 or more for each class, as in {example}.")
    return proportions / proportions.sum()


def _get_class_descriptions(class_names: Sequence[str], config: AdaptConfig) -> list[str]:
    """Return the user's description of each class, or else its name with spaces for underscores."""
    class_indices = match_labels([], class_names, config.label_map, check_unused=False)
    descriptions = [name.replace("_", " ").strip() or name for name in class_names]
    for name, description in config.label_descriptions.items():
        class_index = class_indices.get(normalize_label(name))
        if class_index is None:
            raise RegraftError(
                f"`label_descriptions` names {name!r}, but the classes are {format_labels(class_names)}."
            )
        if not description.strip():
            raise RegraftError(f"`label_descriptions` has an empty description for {name!r}.")
        descriptions[class_index] = description.strip()
    return descriptions
