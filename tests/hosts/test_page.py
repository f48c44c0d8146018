"""The example page, when its user does not take the happy path."""

import os
import re
import shutil

import pytest
from pages import EXAMPLE, use_page


@pytest.fixture
def files(tiny):
    return [tiny, tiny.with_name("out.onnx.data")]


def statuses(*steps, **options):
    return [shown["status"] for shown in use_page(*steps, **options)]


def contrast(*colours):
    def luminance(colour):
        channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


@pytest.mark.parametrize("order", [1, -1])
def test_files_come_in_any_order_and_any_pick_can_be_repeated(files, order):
    wrong, (first, second) = {"pick": [EXAMPLE / "package.json"]}, files[::order]
    shown = statuses(wrong, {"pick": [first]}, {"pick": [second]}, {"prompt": "hi", "length": 1}, {"pick": [second]})
    assert [status.split()[0] for status in shown] == ["Error:", "Now", "Ready:", "Cut", "Ready:"]


def test_damaged_and_oversized_files_are_named_and_the_next_pick_works(files, tmp_path):
    picks = []
    for index, size in [(0, files[0].stat().st_size // 2), (1, 1000), (1, 2_400_000_000)]:
        folder = shutil.copytree(files[0].parent, tmp_path / str(size))
        os.truncate(folder / files[index].name, size)
        picks.append({"pick": list(folder.iterdir())})
    cut, short, large, good = statuses(*picks, {"pick": files})
    assert "cut short" in cut and "export it again" in cut
    assert "has 1000 bytes" in short and "copy both files" in short
    assert "2.4 GB" in large and "int4" in large
    assert good.startswith("Ready")


def test_missing_libraries_are_named(files, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "js", ignore=shutil.ignore_patterns("node_modules"))
    assert "npm ci" in statuses({"pick": files}, folder=folder)[0]


def test_the_page_says_why_an_answer_ended(files):
    _, short, full = statuses({"pick": files}, {"prompt": "hi", "length": 5}, {"prompt": "x", "times": 2027})
    assert short.startswith("Cut off at the longest answer, which you can raise: 5 tokens")
    assert "context is full" in full


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_narrow_window_and_a_long_name(files, tmp_path, scheme):
    graph = shutil.copy(files[0], tmp_path / ("a" * 120 + ".onnx"))
    steps = [{"width": 320, "scheme": scheme, "pick": [EXAMPLE / "package.json"]}, {"pick": [graph, files[1]]}]
    for shown in use_page(*steps, {"width": 360, "screenshot": EXAMPLE.parents[1] / f"build/narrow-{scheme}.png"}):
        assert shown["overflow"] == 0
        assert contrast(*shown["colours"]) >= 4.5
