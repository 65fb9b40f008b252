"""Finds the classes in labelled data, and matches labels to a classifier's classes."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from regraft.data.normalization import normalize_text
from regraft.errors import RegraftError

_INTEGER = re.compile(r"[+-]?\d{1,100}(\.0*)?")
_MAX_LISTED_LABELS = 10


def normalize_label(label: object) -> str:
    """Return a key that ignores letter case, spacing and Unicode normal form, and is equal for `1` and `1.0`."""
    text = unicodedata.normalize("NFKC", normalize_text(unicodedata.normalize("NFKC", str(label))))
    if _INTEGER.fullmatch(text):
        return str(int(text.partition(".")[0]))
    return text


def get_distinct_labels(labels: Iterable[str]) -> list[str]:
    """Return the first variant of each label. Integers are sorted numerically, and other labels alphabetically."""
    first_variants: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        key = normalize_label(label)
        first_variants.setdefault(key, key if _INTEGER.fullmatch(key) else unicodedata.normalize("NFC", label.strip()))
    sorted_keys = sorted(first_variants, key=lambda key: (int(key) if _INTEGER.fullmatch(key) else 0, key))
    return [first_variants[key] for key in sorted_keys]


def format_labels(labels: Sequence[str]) -> str:
    """Return a quoted, comma-separated list of the first few labels, for a message."""
    listed = ", ".join(map(repr, labels[:_MAX_LISTED_LABELS]))
    omitted_count = len(labels) - _MAX_LISTED_LABELS
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed


def match_labels(
    labels: Sequence[str],
    class_names: Sequence[str],
    label_map: Mapping[str, str] | None = None,
    *,
    check_unused: bool = True,
) -> dict[str, int]:
    """Return a class index for each normalized label. Labels match by name, never by position.

    `label_map` maps labels of the data to class names. An entry that is written as class name to label also works.
    An entry for a label that is not in `labels` is taken for a misspelling, unless other entries cover all `labels`.
    Pass `check_unused=False` if `labels` may be a subset of those that `label_map` was written for.
    """
    class_indices = _index_classes(class_names)
    label_keys = {normalize_label(label) for label in labels}
    mapped_indices: dict[str, int] = {}
    unused_entries = []
    for source, target in (label_map or {}).items():
        entry = f"{source}={target}"
        source_key = normalize_label(source)
        target_key = normalize_label(target)
        if source_key in label_keys and target_key in class_indices:
            label_key, class_key = source_key, target_key
        elif target_key in label_keys and source_key in class_indices:
            label_key, class_key = target_key, source_key
        elif target_key in class_indices or (source_key in class_indices and source_key not in label_keys):
            unused_entries.append(entry)
            continue
        else:
            raise RegraftError(
                f"`label_map` has the entry {entry!r}, but {target!r} is not among the classes "
                f"{format_labels(class_names)}."
            )
        if mapped_indices.setdefault(label_key, class_indices[class_key]) != class_indices[class_key]:
            raise RegraftError(f"`label_map` maps the label {label_key!r} to two classes.")
    if check_unused and unused_entries and not label_keys <= mapped_indices.keys():
        raise RegraftError(
            f"`label_map` has the entry {unused_entries[0]!r}, but the data's labels are {format_labels(labels)}."
        )

    label_indices = class_indices | mapped_indices
    unknown_labels = [label for label in labels if normalize_label(label) not in label_indices]
    if unknown_labels:
        raise RegraftError(
            f"The labels {format_labels(unknown_labels)} are not among the classes {format_labels(class_names)}. "
            f"Map them with `label_map`, as in {unknown_labels[0]}={class_names[0]}."
        )
    return label_indices


def _index_classes(class_names: Sequence[str]) -> dict[str, int]:
    """Return the index of each normalized class name. The class `LABEL_3` also has the key `3`."""
    class_indices: dict[str, int] = {}
    for index, name in enumerate(class_names):
        first_index = class_indices.setdefault(normalize_label(name), index)
        if first_index != index:
            raise RegraftError(
                f"The classes {class_names[first_index]!a} and {name!a} differ only in case or normal form, so labels "
                "cannot be matched to them. Rename one in id2label in the classifier's config.json."
            )
    default_names = {str(index): index for index, name in enumerate(class_names) if name == f"LABEL_{index}"}
    return default_names | class_indices
