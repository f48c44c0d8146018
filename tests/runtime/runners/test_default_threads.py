"""The threads that a session takes, on processors that are described as their systems would."""

import struct
import subprocess

import pytest

from qwen_runtime.system import cores, machine
from qwen_runtime.system.machine import default_threads, using_cores

LARGE = 8192  # a hidden size


@pytest.fixture
def processor(tmp_path, monkeypatch):
    def describe(threads_of_cores, capacities=None, intel_fast=None, allowed=None):
        files, cpu = {"cpu_core/cpus": intel_fast} if intel_fast else {}, 0
        for core, threads in enumerate(threads_of_cores):
            siblings = f"{cpu}-{cpu + threads - 1}"
            for _ in range(threads):
                files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
                if capacities:
                    files[f"system/cpu/cpu{cpu}/cpu_capacity"] = capacities[core]
                cpu += 1
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(cores, "_DEVICES", tmp_path)
        monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "no cgroups")
        monkeypatch.setattr("sys.platform", "linux")
        monkeypatch.setattr("psutil.cpu_count", lambda logical: len(threads_of_cores))
        monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed or range(cpu)), raising=False)

    return describe


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        pytest.param({"threads_of_cores": [2] * 12}, 12, id="all alike"),
        pytest.param({"threads_of_cores": [1] * 8, "capacities": [1024] * 8}, 8, id="equal capacities"),
        pytest.param({"threads_of_cores": [2] * 8 + [1] * 16, "intel_fast": "0-15"}, 8, id="Intel 8+16"),
        pytest.param({"threads_of_cores": [1] * 12, "intel_fast": "0-3,8,10"}, 6, id="Intel, interleaved"),
        pytest.param({"threads_of_cores": [2] * 2 + [1] * 8, "intel_fast": "0-3"}, 10, id="Intel 2+8"),
        pytest.param(
            {"threads_of_cores": [2] * 8 + [1] * 8, "intel_fast": "0-15", "allowed": range(6, 24)}, 5, id="some allowed"
        ),
        pytest.param(
            {"threads_of_cores": [2] * 8 + [1] * 8, "intel_fast": "0-15", "allowed": range(16, 22)},
            6,
            id="slow allowed",
        ),
        pytest.param({"threads_of_cores": [1] * 8, "capacities": [414] * 4 + [1024] * 4}, 4, id="big.LITTLE"),
        pytest.param({"threads_of_cores": [1] * 8, "capacities": [280] * 3 + [855] * 4 + [1024]}, 5, id="three kinds"),
        pytest.param({"threads_of_cores": [1] * 8, "capacities": ["?"] * 8}, 8, id="unreadable"),
    ],
)
def test_efficiency_cores_are_left_out(processor, description, expected):
    processor(**description)
    assert default_threads(LARGE) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [({"Performance": 8, "Efficiency": 4}, 8), ({"Super": 4, "Performance": 6, "Efficiency": 2}, 10), ({}, 12)],
)
def test_a_mac_is_asked_for_its_performance_cores(processor, monkeypatch, levels, expected):
    def sysctl(command, **_):
        lines = ["hw.ncpu: 12", *[f"hw.nperflevels: {len(levels)}"] * bool(levels)]  # an older system has no levels
        for level, (name, count) in enumerate(levels.items()):
            lines += [f"hw.perflevel{level}.physicalcpu: {count}", f"hw.perflevel{level}.name: {name}"]
        return subprocess.CompletedProcess(command, 0, "\n".join(lines))

    processor([1] * 12)
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("subprocess.run", sysctl)
    assert default_threads(LARGE) == expected


@pytest.mark.parametrize(("classes", "expected"), [([1] * 6 + [0] * 8, 6), ([0] * 12, 0)])
def test_windows_describes_each_thread_of_each_core(classes, expected):
    threads = [(2 * core, kind) for core, kind in enumerate(classes) for _ in range(1 + kind)]
    records = [
        struct.pack("<IIIHBBBBB13x", 32, 0, 256 + number, 0, number, core, 0, 0, kind)
        for number, (core, kind) in enumerate(threads)
    ]
    assert cores._windows_performance_cores(b"".join(records)) == expected


def test_a_small_model_takes_no_more_threads_than_it_has_work_for(processor):
    processor([1] * 96)
    assert [default_threads(size) for size in (64, 1024, 1536, LARGE, 0)] == [16, 32, 48, 96, 96]
    with using_cores(70):
        assert default_threads(1024) == 70
