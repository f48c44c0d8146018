"""The cores and memory that this process can really use, in a container too."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import psutil

from qwen_runtime.system.cores import performance_cores, useful_threads

_CGROUP_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CHOSEN_CORES = ContextVar("chosen_cores", default=0)


@contextmanager
def using_cores(count: int) -> Iterator[None]:
    """Within this, every session that is not told its threads takes this many."""
    token = _CHOSEN_CORES.set(count)
    try:
        yield
    finally:
        _CHOSEN_CORES.reset(token)


def usable_cores() -> int:
    """The least of physical cores, affinity and CPU quota. ONNX Runtime's own default ignores the quota."""
    if chosen := _CHOSEN_CORES.get():
        return chosen
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    elif sys.platform == "win32":
        limits.append(len(psutil.Process().cpu_affinity()) or limits[0])
    quotas = _cgroup_limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return max(1, min([*limits, *(quota // period for quota, period in quotas)]))


def default_threads(hidden_size: int) -> int:
    """Every part of a step waits for its slowest thread, so efficiency cores are left out."""
    if chosen := _CHOSEN_CORES.get():
        return chosen
    cores = usable_cores()
    return min(cores, performance_cores() or cores, useful_threads(hidden_size) if hidden_size else cores)


def usable_memory() -> int:
    limits = _cgroup_limits("memory", ["memory.limit_in_bytes"])
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def _cgroup_limits(controller: str, v1_files: list[str]) -> Iterator[list[int]]:
    """The numbers of each limit that is set on this process's cgroup or on one above it, in v2 and v1."""
    if not _MEMBERSHIP.exists():
        return
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group, files = Path(name.lstrip("/")), v1_files if controllers else [f"{controller}.max"]
        for level in (group, *group.parents):
            with suppress(OSError):
                words = " ".join((_CGROUP_ROOT / controllers / level / file).read_text() for file in files).split()
                if words and all(word.isdigit() for word in words):  # "max" and -1 mean no limit
                    yield [int(word) for word in words]
