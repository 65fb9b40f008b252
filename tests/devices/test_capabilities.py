"""Device and dtype options, and free memory under cgroup limits and on a mocked GPU."""

from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch

from regraft import ProxyModel, RegraftError
from regraft.devices import capabilities
from regraft.devices.capabilities import get_free_memory, resolve_device, resolve_dtype
from regraft.models.checkpoint import Checkpoint

CPU = torch.device("cpu")


@pytest.mark.parametrize(("feature", "expected"), [("avx2", torch.float32), ("avx512_bf16", torch.bfloat16)])
def test_auto_dtype_is_bfloat16_only_with_native_support(feature, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    monkeypatch.setattr(capabilities, "has_fast_bf16", capabilities.has_fast_bf16.__wrapped__)
    assert resolve_dtype("auto", CPU) == expected


def test_dtype_is_a_documented_name_or_a_torch_dtype():
    assert resolve_dtype("float16", CPU) == resolve_dtype(torch.float16, CPU) == torch.float16
    for name in ("fp16", "bf16", "int3"):
        with pytest.raises(RegraftError, match=f"Unknown dtype '{name}'"):
            resolve_dtype(name, CPU)


@pytest.mark.parametrize("name", ["tpu", "cpu:", "cpu:1", "cpu:00", "cpu:-1", ""])
def test_unknown_device_is_refused(name):
    with pytest.raises(RegraftError, match="no device"):
        resolve_device(name)


def test_each_torchrun_rank_gets_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert resolve_device("cuda") == torch.device("cuda")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert resolve_device("cuda") == resolve_device("auto") == torch.device("cuda:2")
    assert resolve_device("cuda:1") == torch.device("cuda:1")


def test_free_gpu_memory_includes_cached_blocks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 700)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 250)
    assert get_free_memory(torch.device("cuda:0")) == 550


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, 9000),
        ("0::/", {"memory.max": 1000, "memory.current": 700, "memory.stat": "anon 1\ninactive_file 200"}, 500),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 1000, "job/memory.current": 600}, 400),
        (
            "5:cpu,cpuacct:/other\n4:memory:/docker/id",
            {
                "memory/memory.limit_in_bytes": 1000,
                "memory/memory.usage_in_bytes": 900,
                "memory/memory.stat": "total_active_file 50\ntotal_inactive_file 100",
            },
            250,
        ),
    ],
    ids=["unlimited", "v2", "v2 ancestor", "v1 container"],
)
def test_free_host_memory_respects_cgroup_limits(membership, files, expected, tmp_path, monkeypatch):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(capabilities, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(capabilities, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    assert get_free_memory(CPU) == expected


def test_insufficient_memory_is_reported_before_weights_load(model_paths, monkeypatch):
    monkeypatch.setattr(capabilities, "get_free_memory", lambda device: 1000)
    monkeypatch.setattr(Checkpoint, "load", Mock(side_effect=AssertionError("weights were loaded")))
    with pytest.raises(RegraftError, match="Not enough memory"):
        ProxyModel.from_pretrained(*model_paths)
