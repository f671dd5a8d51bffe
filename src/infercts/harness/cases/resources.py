"""The cores and host memory that this process may use, in a container too."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _numbers(*names: str) -> list[int]:
    """From the container's control files. Empty where they are absent or set no limit."""
    try:
        return [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def cores() -> int:
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(count, math.ceil(quota[0] / quota[1])) if quota and quota[0] > 0 else count


def available_memory() -> int:
    """In bytes. A container's own use is not taken off its limit, since most of that is cache."""
    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    return int(min([psutil.virtual_memory().available, *limit]))
