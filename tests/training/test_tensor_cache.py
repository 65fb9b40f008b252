import pytest
import torch

from regraft.training.tensor_cache import TensorCache


@pytest.mark.parametrize("tensor", [torch.arange(6).view(2, 3).T.bfloat16(), torch.tensor(1.5), torch.empty(0, 4)])
def test_tensor_round_trips(tensor, tmp_path):
    TensorCache(tmp_path).put("key", tensor)
    torch.testing.assert_close(TensorCache(tmp_path).get("key"), tensor, atol=0, rtol=0)


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-1] + b"\x01", lambda data: data[:-4], lambda data: data.replace(b"[2,3]", b"[3,2]")],
    ids=["value", "truncated", "shape"],
)
def test_corrupt_entry_is_reported_as_miss(corrupt, tmp_path, caplog):
    cache = TensorCache(tmp_path)
    cache.put("key", torch.ones(2, 3))
    [path] = tmp_path.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert cache.get("key") is None
    assert "damaged" in caplog.text


def test_nothing_is_stored_past_size_limit(tmp_path):
    cache = TensorCache(tmp_path, max_bytes=8)
    for key in ("first", "second"):
        cache.put(key, torch.ones(2))
    assert cache.get("first").tolist() == [1, 1]
    assert cache.get("second") is None
