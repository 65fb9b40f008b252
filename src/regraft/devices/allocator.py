"""Controls glibc's allocator and oneDNN's caches. Without glibc, the allocator functions do nothing.

By default glibc returns each large temporary to the kernel, and the next layer page-faults it in again. That can cost
more than the arithmetic on it.
"""

import ctypes
import mmap
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_DYNAMIC_MMAP_THRESHOLD = 32 << 20  # glibc's DEFAULT_MMAP_THRESHOLD_MAX
_RETAINED_MMAP_THRESHOLD = 1 << 30
_MAX_TRIM_THRESHOLD = 2**31 - 1
_IS_MMAPPED_FLAG = 0x2
_MAX_HEAP_GROWTH = 1.5


def _load_glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    process = ctypes.CDLL(None)
    glibc = ctypes.CDLL("libc.so.6")
    if ctypes.cast(process.malloc, ctypes.c_void_p).value != ctypes.cast(glibc.malloc, ctypes.c_void_p).value:
        return None  # Another allocator, such as jemalloc, is preloaded.
    glibc.malloc.restype = ctypes.c_void_p
    glibc.malloc.argtypes = [ctypes.c_size_t]
    glibc.free.argtypes = [ctypes.c_void_p]
    glibc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return glibc


_GLIBC = _load_glibc()
_retention_lock = threading.Lock()
_retention_count = 0


def is_allocated_by_mmap(byte_count: int) -> bool:
    """Allocate and free `byte_count` bytes without touching them, and return whether glibc used mmap."""
    if _GLIBC is None:
        return False
    address = _GLIBC.malloc(byte_count)
    if not address:
        return False
    chunk_header = ctypes.c_size_t.from_address(address - ctypes.sizeof(ctypes.c_size_t)).value
    _GLIBC.free(address)
    return bool(chunk_header & _IS_MMAPPED_FLAG)


def warm_up_allocator() -> None:
    """Make glibc reuse freed buffers of up to 32 MiB, without changing a malloc setting.

    glibc raises its dynamic mmap threshold to the size of any larger buffer that is freed, up to 32 MiB. Freeing one
    such buffer now has the effect that the first tensor of that size would have later.
    """
    is_allocated_by_mmap(_MAX_DYNAMIC_MMAP_THRESHOLD - 2 * mmap.PAGESIZE)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc reuse freed buffers of up to 1 GiB inside the block. It may be nested and used by several threads.

    glibc cannot report its thresholds. They are therefore changed only if probing finds them at the values where its
    dynamic adjustment ends, and those values are restored on exit. The settings of a host that chose others are kept.
    """
    global _retention_count
    with _retention_lock:
        is_retaining = _retention_count > 0 or _has_default_thresholds()
        if is_retaining:
            _retention_count += 1
            _set_thresholds(_RETAINED_MMAP_THRESHOLD, _MAX_TRIM_THRESHOLD)
    try:
        yield
    finally:
        with _retention_lock:
            if is_retaining:
                _retention_count -= 1
            if is_retaining and _retention_count == 0:
                _set_thresholds(_MAX_DYNAMIC_MMAP_THRESHOLD, 2 * _MAX_DYNAMIC_MMAP_THRESHOLD)
                release_freed_memory()


def _has_default_thresholds() -> bool:
    has_malloc_variable = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if has_malloc_variable or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return False
    warm_up_allocator()
    is_threshold_lower = is_allocated_by_mmap(_MAX_DYNAMIC_MMAP_THRESHOLD - (1 << 20))
    return not is_threshold_lower and is_allocated_by_mmap(_RETAINED_MMAP_THRESHOLD - (1 << 20))


def _set_thresholds(mmap_threshold: int, trim_threshold: int) -> None:
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, mmap_threshold)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, trim_threshold)


def release_freed_memory() -> None:
    """Return the free pages of the heap to the kernel."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)


class HeapMonitor:
    """Bounds the resident memory of a loop that runs under `retain_freed_memory`.

    Buffers of varying sizes fragment the heap, which can grow to ten times the memory in use.
    """

    def __init__(self) -> None:
        self._baseline_bytes = 0  # The largest resident size after an iteration that started on a trimmed heap.
        self._was_trimmed = True

    def trim_if_fragmented(self) -> None:
        """Release free pages if resident memory exceeds 1.5 times the baseline. Call it after each iteration."""
        resident_bytes = psutil.Process().memory_info().rss
        if self._was_trimmed:
            self._baseline_bytes = max(self._baseline_bytes, resident_bytes)
        self._was_trimmed = resident_bytes > _MAX_HEAP_GROWTH * self._baseline_bytes
        if self._was_trimmed:
            release_freed_memory()


def discard_tensor_pages(tensor: torch.Tensor) -> None:
    """Remove the pages of `tensor` from resident memory. It must never be read again.

    Weights are views of one memory-mapped file, so deleting one frees nothing while another is alive.
    """
    if _GLIBC is None or not tensor.is_cpu or not tensor.is_contiguous():
        return
    start_address = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end_address = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if end_address > start_address:
        _GLIBC.madvise(start_address, end_address - start_address, mmap.MADV_DONTNEED)


def limit_kernel_caches() -> None:
    """Cap the compiled-kernel caches of a long-running process. Call it from the CLI, before any model runs.

    oneDNN and torch each cache kernels for the last 1,024 shapes, which a server's varying batches fill with 0.7 GB.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")
