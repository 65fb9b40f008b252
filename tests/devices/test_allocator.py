"""The allocator is tuned only inside a scope, and heap fragmentation stays bounded there."""

from unittest.mock import Mock

import psutil
import pytest
import torch

from regraft import ProxyModel
from regraft.devices import allocator
from regraft.devices.allocator import HeapMonitor, is_allocated_by_mmap, retain_freed_memory

pytestmark = pytest.mark.skipif(allocator._GLIBC is None, reason="only glibc's allocator is tuned")

LARGE_BYTE_COUNT = 1000 << 20


def test_large_buffers_come_from_the_heap_only_inside_the_outermost_scope():
    assert is_allocated_by_mmap(LARGE_BYTE_COUNT)
    with pytest.raises(KeyboardInterrupt), retain_freed_memory():
        with retain_freed_memory():
            assert not is_allocated_by_mmap(LARGE_BYTE_COUNT)
        assert not is_allocated_by_mmap(LARGE_BYTE_COUNT)
        raise KeyboardInterrupt
    assert is_allocated_by_mmap(LARGE_BYTE_COUNT)


def test_thresholds_that_the_host_configured_are_kept(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000000")
    with retain_freed_memory():
        assert is_allocated_by_mmap(LARGE_BYTE_COUNT)


def test_loading_and_generating_never_call_mallopt(model_paths, monkeypatch):
    mallopt = Mock()
    monkeypatch.setattr(allocator._GLIBC, "mallopt", mallopt)
    ProxyModel.from_pretrained(model_paths[0], device="cpu").generate("a", max_new_tokens=2)
    mallopt.assert_not_called()


def test_heap_monitor_bounds_growth_from_buffers_of_increasing_size():
    process = psutil.Process()
    monitor = HeapMonitor()
    separators = []  # Never touched, so not resident. They keep the freed buffers from coalescing.
    resident_sizes = []
    with retain_freed_memory():
        for index in range(30):
            byte_count = process.memory_info().rss // 20 if index == 0 else len(separators[-1]) + (1 << 20)
            buffer = torch.ones(byte_count, dtype=torch.uint8)
            separators.append(torch.empty(byte_count, dtype=torch.uint8))
            del buffer
            monitor.trim_if_fragmented()
            resident_sizes.append(process.memory_info().rss)
        separators.clear()
    assert max(resident_sizes) < 1.9 * resident_sizes[0]
