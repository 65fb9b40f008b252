"""Resolves device and dtype options, and reports what a device supports and how much memory is free."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import psutil
import torch

from regraft.distributed.env import get_local_rank, get_world_size
from regraft.errors import RegraftError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
# The limit file, the usage file and the key prefix in memory.stat, for cgroup v2 and v1.
_CGROUP_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device for `name`. "auto" prefers CUDA, then MPS. Under torchrun, "cuda" is the rank's own GPU."""
    device_counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    available_types = [device_type for device_type, count in device_counts.items() if count]
    device_name = available_types[0] if name == "auto" else str(name).lower()
    if device_name == "cuda" and device_counts["cuda"] and (name == "auto" or get_world_size() > 1):
        return torch.device("cuda", get_local_rank() % device_counts["cuda"])
    device_type, separator, index = device_name.partition(":")
    valid_indices = [str(valid_index) for valid_index in range(device_counts.get(device_type, 0))]
    if device_type not in available_types or (separator and index not in valid_indices):
        raise RegraftError(
            f"This machine has no device {str(name)!r}. Set `device` to auto, {' or '.join(available_types)}."
        )
    return torch.device(device_name)


def resolve_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype for `name`. "auto" never selects float16, in which models trained in bfloat16 overflow."""
    if name == "auto":
        return torch.bfloat16 if has_fast_bf16(device) else torch.float32
    dtype = _DTYPES.get(str(name).removeprefix("torch."))
    if dtype is None:
        raise RegraftError(f"Unknown dtype {str(name)!r}. Set `dtype` to auto, float32, bfloat16 or float16.")
    return dtype


@cache
def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 matrix instructions."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return _has_cpu_feature("avx512_bf16") or _has_cpu_feature("amx_bf16")


def supports_int8(device: torch.device) -> bool:
    """Return whether `device` can run the int8 linear layers."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and _has_cpu_feature("avx2")


def should_use_int8(quantize: str | None, device: torch.device) -> bool:
    """Validate the `quantize` option for `device`, and return whether it requests int8."""
    if quantize is None:
        return False
    if quantize != "int8":
        raise RegraftError(f"Unknown `quantize` value {quantize!r}. Use int8, or omit it.")
    if not supports_int8(device):
        raise RegraftError(f"int8 needs a CPU with AVX2, and the device is {device}. Omit `quantize`.")
    return True


def _has_cpu_feature(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that can still be allocated on `device`.

    On a GPU that includes the blocks that torch has cached. Host memory is capped by every enclosing cgroup's limit.
    """
    if device.type == "cuda":
        driver_free_bytes, _ = torch.cuda.mem_get_info(device)
        return driver_free_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes: int = psutil.virtual_memory().available
    for directory in _iter_cgroup_directories():
        for limit_file, usage_file, key_prefix in _CGROUP_MEMORY_FILES:
            limit = _read_text(directory / limit_file)
            if limit.isdecimal():
                free_bytes = min(free_bytes, int(limit) - _read_cgroup_usage(directory, usage_file, key_prefix))
    return max(free_bytes, 0)


def _iter_cgroup_directories() -> Iterator[Path]:
    """Yield the directories of this process's memory cgroup and its ancestors. In a container, some don't exist."""
    for line in _read_text(_CGROUP_MEMBERSHIP_FILE).splitlines() or ["0::/"]:
        _, controllers, group_name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group_path = Path(group_name.lstrip("/"))
        for path in (group_path, *group_path.parents):
            yield _CGROUP_ROOT / controllers / path


def _read_cgroup_usage(directory: Path, usage_file: str, key_prefix: str) -> int:
    """Return the bytes that a cgroup uses, excluding the page cache, which the kernel reclaims on demand."""
    usage = _read_text(directory / usage_file)
    if not usage.isdecimal():
        return psutil.Process().memory_info().rss
    statistics = dict(line.split(maxsplit=1) for line in _read_text(directory / "memory.stat").splitlines())
    page_cache_bytes = sum(int(statistics.get(key_prefix + key, 0)) for key in ("active_file", "inactive_file"))
    return int(usage) - page_cache_bytes


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def require_memory(byte_count: int, devices: Sequence[torch.device], purpose: str, hint: str) -> None:
    """Raise `RegraftError`, naming `purpose` and `hint`, unless `devices` have `byte_count` free bytes in total."""
    free_bytes = sum(get_free_memory(device) for device in devices)
    if byte_count > free_bytes:
        device_names = " and ".join(str(device) for device in devices)
        raise RegraftError(
            f"Not enough memory for {purpose}: {byte_count / 1e9:.1f} GB needed, "
            f"{free_bytes / 1e9:.1f} GB free on {device_names}. {hint}"
        )
