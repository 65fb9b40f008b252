import json

from regraft.storage.result_cache import get_cache_directory
from regraft.storage.seen_rows import SeenRows, record_seen_rows


def get_record_paths():
    return sorted(get_cache_directory().rglob("*.json"))


def test_rows_match_in_any_case_spacing_and_normal_form():
    record_seen_rows("model", labeled=["Caf\u00e9  au lait"], unlabeled=["pool text"])
    seen_rows = SeenRows("model")
    assert seen_rows.has_labeled("CAFE\u0301 au lait\n")
    assert seen_rows.has_unlabeled("pool text")
    assert not seen_rows.has_labeled("pool text")
    assert not SeenRows("other model").has_labeled("Caf\u00e9  au lait")


def test_records_accumulate_and_are_inherited():
    record_seen_rows("parent", labeled=["first"], parents=["child"])
    record_seen_rows("child", labeled=["second"], parents=["parent"])
    record_seen_rows("child", labeled=["third"])
    assert all(map(SeenRows("child").has_labeled, ["first", "second", "third"]))


def test_records_hold_no_text_and_differ_between_artifacts():
    for fingerprint in ("first", "second"):
        record_seen_rows(fingerprint, labeled=["confidential"])
    first, second = (path.read_text() for path in get_record_paths())
    assert "confidential" not in first
    assert json.loads(first)["content"]["labeled"] != json.loads(second)["content"]["labeled"]


def test_damaged_record_is_reported(monkeypatch):
    warnings = []
    monkeypatch.setattr("regraft.storage.seen_rows.logger.warning", lambda *arguments: warnings.append(arguments))
    record_seen_rows("model", labeled=["text"])
    [path] = get_record_paths()
    path.write_text(path.read_text().replace('"parents": []', '"parents": ["x"]'))
    assert not SeenRows("model").has_labeled("text")
    assert "checksum mismatch" in str(warnings)
