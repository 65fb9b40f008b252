import pytest

from regraft import RegraftError
from regraft.domain.classifier.labels import get_distinct_labels, match_labels, normalize_label


def test_distinct_labels_merge_variants_and_sort_integers_numerically():
    assert get_distinct_labels(["10", "2", "2.0", "b", "B ", "a"]) == ["a", "b", "2", "10"]


def test_labels_match_by_name():
    assert match_labels(["good", "BAD"], ["GOOD", "bad"]) == {"good": 0, "bad": 1}
    assert match_labels(["1"], ["LABEL_0", "LABEL_1"])["1"] == 1


@pytest.mark.parametrize("label_map", [{"up": "LABEL_1"}, {"LABEL_1": "up"}])
def test_label_map_works_in_either_direction(label_map):
    assert match_labels(["up"], ["LABEL_0", "LABEL_1"], label_map)["up"] == 1


@pytest.mark.parametrize(("labels", "class_names"), [(["good"], ["LABEL_0", "LABEL_1"]), (["0", "1"], ["good", "bad"])])
def test_labels_never_match_by_position(labels, class_names):
    with pytest.raises(RegraftError, match="`label_map`"):
        match_labels(labels, class_names)


def test_unicode_variants_are_one_class():
    assert get_distinct_labels(["cafe\u0301", "caf\u00e9", "CAF\u00c9", "\uff11", "1"]) == ["caf\u00e9", "1"]
    assert match_labels(["cafe\u0301"], ["tea", "caf\u00e9"])[normalize_label("cafe\u0301")] == 1


@pytest.mark.parametrize(
    ("labels", "class_names", "label_map"),
    [
        (["bad", "good"], ["bad", "good"], {"bda": "good"}),
        (["bad", "good"], ["bad", "good"], {"bad": "godo"}),
        (["0", "1"], ["LABEL_0", "LABEL_1"], {"0": "LABLE_1", "1": "LABEL_0"}),
        (["0", "1"], ["LABEL_0", "LABEL_1"], {"LABEL_0": "one"}),
        (["up"], ["bad", "good"], {"up": "bad", "UP": "good"}),
    ],
)
def test_misspelt_or_conflicting_label_map_is_rejected(labels, class_names, label_map):
    with pytest.raises(RegraftError, match="`label_map`"):
        match_labels(labels, class_names, label_map)


def test_complete_label_map_may_list_absent_labels():
    assert match_labels(["up"], ["bad", "good"], {"up": "good", "down": "bad"})["up"] == 1


def test_classes_that_differ_only_in_case_are_not_merged_silently():
    with pytest.raises(RegraftError, match="differ only in case"):
        match_labels(["a"], ["a", "A"])
