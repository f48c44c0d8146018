"""How many threads this process can really run at once."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(cgroup_root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The least of physical cores, affinity and CPU quota. ONNX Runtime's own default ignores the quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    limits.extend(_quotas(cgroup_root, membership))
    return max(1, min(limits))


def _quotas(root: Path, membership: Path) -> Iterator[int]:
    """Whole cores allowed by this process's cgroup and by each one above it, in v2 and v1."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for level in (group, *group.parents):
            try:
                quota, period = " ".join((root / controllers / level / file).read_text() for file in files).split()
            except OSError:
                continue
            if quota.isdigit():
                yield int(quota) // int(period)
