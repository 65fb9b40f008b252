import pytest

from regraft import RegraftError
from regraft.storage import result_cache
from regraft.storage.result_cache import open_result_cache
from regraft.storage.resumable import get_or_compute


def test_entries_are_committed_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(result_cache, "COMMIT_INTERVAL_SECONDS", 3600)
    with open_result_cache(tmp_path / "cache") as writer, open_result_cache(tmp_path / "cache") as reader:
        writer.put("a", [1])
        assert writer.get("a") == [1]
        assert reader.get("a") is None
        monkeypatch.setattr(result_cache, "COMMIT_INTERVAL_SECONDS", 0)
        writer.put("b", [2])
        assert [reader.get("a"), reader.get("b")] == [[1], [2]]


def test_corrupt_entry_is_reported_and_recomputed(tmp_path, caplog):
    path = tmp_path / "cache"
    with open_result_cache(path) as cache:
        cache.put("corrupt", "value 1")
        cache.put("intact", "value 2")
    path.write_bytes(path.read_bytes().replace(b"value 1", b"value 7"))
    with open_result_cache(path) as cache:
        assert get_or_compute(cache, "corrupt", lambda: "recomputed") == "recomputed"
        assert get_or_compute(cache, "intact", pytest.fail) == "value 2"
    assert "is damaged" in caplog.text


def test_corrupt_database_error_names_file_and_fix(tmp_path):
    (tmp_path / "results").write_bytes(b"not a database" * 100)
    with pytest.raises(RegraftError, match=r"results: .* delete it"), open_result_cache(tmp_path / "results"):
        pytest.fail("the cache opened")
