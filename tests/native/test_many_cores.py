"""The replay in benchmarks/many_cores.py, on cases that can be worked out by hand and on a real record."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/many_cores.py")))
FREE = script.Costs(fork=0, join=0)


@pytest.mark.parametrize(
    ("tasks", "threads", "costs", "expected"),
    [
        ([1] * 48, 16, FREE, 3),
        ([1] * 48, 32, FREE, 2),
        ([9, 1, 1], 16, FREE, 9),
        ([4, 4, 0, 0], 2, FREE, 4),  # the second thread takes one of the first's
        ([10] * 16, 16, script.Costs(fork=2, join=1), 10 + 4 * 3),
        ([10], 16, script.Costs(fork=2, join=1), 10),  # one task is not handed out
    ],
)
def test_a_region_takes_as_long_as_its_busiest_thread(tasks, threads, costs, expected):
    assert script.replay_region(tasks, threads, costs) == expected


def test_a_recorded_step_is_accounted_for(export_of):
    [(total, regions)] = script.record(export_of("qwen3", "--precision", "int8"), 1, {"step": [(40, 5)]}, 1)["step"]
    profile = script.typical([(total, regions)])
    assert {"NormedProduct", "PagedAttention", "Product", "Head"} <= {operator for operator, _ in profile.regions}
    assert (
        0 < profile.serial < script.replay(profile, 4, FREE).total() < script.replay(profile, 1, FREE).total() < total
    )
