"""How many threads a session takes when it is not told."""

import ctypes
import os
import struct
import subprocess
import sys
from pathlib import Path

_DEVICES = Path("/sys/devices")
_SLOW_SHARE = 0.6  # of the fastest core's capacity; Arm's middle cores are above it, and its little ones below
_FEWEST_FAST_CORES = 4  # with fewer, the slow ones are most of the processor
_PANEL_ROWS, _ALWAYS_USEFUL = 32, 16


def useful_threads(hidden_size: int) -> int:
    """Two of a layer's four matrices have only this many panels to hand out."""
    return max(hidden_size // _PANEL_ROWS, _ALWAYS_USEFUL)


def performance_cores() -> int | None:
    """Those that this process may use. None if all cores are alike, or too few are fast, or the system does not say."""
    try:
        count = _count_performance_cores()
    except (AttributeError, KeyError, OSError, ValueError, subprocess.CalledProcessError):
        return None
    return count if count >= _FEWEST_FAST_CORES else None


def _count_performance_cores() -> int:
    if sys.platform == "win32":
        size, ask = ctypes.c_ulong(), ctypes.windll.kernel32.GetSystemCpuSetInformation
        ask(None, 0, ctypes.byref(size), None, 0)
        ask(records := ctypes.create_string_buffer(size.value), size, ctypes.byref(size), None, 0)
        return _windows_performance_cores(records.raw)
    return _apple_performance_cores() if sys.platform == "darwin" else _linux_performance_cores()


def _windows_performance_cores(records: bytes) -> int:
    """From a SYSTEM_CPU_SET_INFORMATION for each thread of each core."""
    classes, start = {}, 0
    while start < len(records):
        size, group, core, efficiency_class = struct.unpack_from("<I8xHxB2xB", records, start)
        classes[group, core] = efficiency_class  # the highest is the fastest
        start += size or len(records)
    fast = list(classes.values()).count(max(classes.values()))
    return 0 if fast == len(classes) else fast


def _apple_performance_cores() -> int:
    """The M5 has two kinds of fast core."""
    lines = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, check=True, text=True).stdout.splitlines()
    values = {key: value for key, _, value in (line.partition(": ") for line in lines)}
    levels = (f"hw.perflevel{level}" for level in range(int(values["hw.nperflevels"])))
    return sum(int(values[f"{level}.physicalcpu"]) for level in levels if values[f"{level}.name"] != "Efficiency")


def _linux_performance_cores() -> int:
    allowed = set(os.sched_getaffinity(0))
    if (intel := _DEVICES / "cpu_core/cpus").exists():
        fast = allowed & _cpu_list(intel.read_text())
    else:
        capacities = {cpu: int(_about(cpu, "cpu_capacity")) for cpu in allowed}
        fast = {cpu for cpu in allowed if capacities[cpu] >= _SLOW_SHARE * max(capacities.values())}
    return 0 if fast == allowed else len({_about(cpu, "topology/thread_siblings_list") for cpu in fast})


def _about(cpu: int, name: str) -> str:
    return (_DEVICES / f"system/cpu/cpu{cpu}" / name).read_text()


def _cpu_list(text: str) -> set[int]:
    """From the form 0-3,8."""
    ranges = (part.split("-") for part in text.split(","))
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
