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


@pytest.fixture
def others(export_of):
    """Another export, under the same names."""
    graph = export_of("qwen3", "--precision", "int8")
    return [graph, graph.with_name("out.onnx.data")]


ASK = {"prompt": "hi", "length": 3}


@pytest.mark.parametrize("damage", ["no .wasm", "no .mjs", "half a .wasm"])
def test_a_runtime_that_does_not_start_is_named(files, tmp_path, damage):
    folder = shutil.copytree(EXAMPLE, tmp_path / "js", copy_function=os.symlink)
    stem = folder / "node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded"
    part = stem.with_suffix(damage.split()[-1])
    content = part.read_bytes()
    part.unlink()
    if damage.startswith("half"):
        part.write_bytes(content[: len(content) // 2])
    [status] = statuses({"pick": files}, folder=folder)
    assert "WebAssembly files are missing or damaged; run npm ci" in status


def test_a_damaged_operator_is_named_and_the_working_model_stays(files, tmp_path):
    graph = tmp_path / "bad.onnx"
    graph.write_bytes(files[0].read_bytes().replace(b"GroupQueryAttention", b"GroupQueryAttentiom"))
    _, before, refused, after = use_page({"pick": files}, ASK, {"pick": [graph]}, ASK)
    assert refused["status"].startswith("Error: bad.onnx is damaged") and "GroupQueryAttentiom" in refused["status"]
    assert "memory" not in refused["status"] and "out.onnx is still loaded" in refused["status"]
    assert after["status"].startswith("Cut off") and after["ids"] == before["ids"]


@pytest.mark.parametrize("name", ["mine.onnx.data", "out.onnx (1).data", "weights.bin"])
def test_renamed_files_load(files, tmp_path, name):
    graph, data = shutil.copy(files[0], tmp_path / "mine.onnx"), shutil.copy(files[1], tmp_path / name)
    waiting, ready = statuses({"pick": [graph]}, {"pick": [data]})
    assert waiting.startswith("Now pick") and "out.onnx" not in waiting
    assert ready == "Ready: mine.onnx (fp32)."


def test_another_exports_data_is_named_and_the_working_model_stays(files, others, tmp_path):
    other_size = shutil.copy(others[1], tmp_path / "int8.data")
    other_id = tmp_path / "twin.data"
    other_id.write_bytes(files[1].read_bytes()[:-64] + b"0" * 64)
    picks = [{"pick": [other_id]}, {"pick": [other_size]}]
    _, before, twin, int8, after, switched = use_page({"pick": files}, ASK, *picks, ASK, {"pick": [others[0]]})
    assert twin["status"].startswith("Error: twin.data is from another export")
    assert int8["status"].startswith("Error: int8.data has") and "out.onnx is still loaded" in int8["status"]
    assert after["status"].startswith("Cut off") and after["ids"] == before["ids"]
    assert switched["status"] == "Ready: out.onnx (int8)."


def test_a_stray_data_file_does_not_spoil_the_next_pick(files, others, export_of):
    stray, single = {"pick": [others[1]]}, {"pick": [export_of("qwen3", "--single-file")]}
    shown = statuses({"pick": files}, stray, {"pick": [files[0]]}, single, stray)
    assert [status.split()[0] for status in shown] == ["Ready:", "Error:", "Ready:", "Ready:", "Now"]


def test_a_graph_does_not_take_or_blame_the_last_models_data(files, others):
    _, waiting, ready = statuses({"pick": files}, {"pick": [others[0]]}, {"pick": [others[1]]})
    assert waiting.startswith("Now pick")
    assert ready == "Ready: out.onnx (int8)."


@pytest.mark.parametrize("index", [0, 1], ids=["graph", "data"])
@pytest.mark.parametrize("change", ["replace", "remove"])
def test_a_file_that_changed_after_its_pick_is_named(files, others, tmp_path, index, change):
    first = shutil.copy2(files[index], tmp_path)
    changing = {change: first, "with": others[index], "pick": [files[1 - index]]}
    _, changed, ready = statuses({"pick": [first]}, changing, {"pick": [files[index]]})
    assert changed == f"Error: {files[index].name} has changed or moved since it was picked; pick it again."
    assert ready.startswith("Ready")


def test_reading_a_prompt_shows_progress(files):
    _, shown = use_page({"pick": files}, {"prompt": "x", "times": 1000, "length": 1})
    shares = [share for share in shown["shares"] if share > 0]
    assert len(shares) > 3 and shares == sorted(shares) and 0.7 < shares[-1] < 1


def test_the_keyboards_focus_stays(files):
    long = {"prompt": "x" * 1000, "length": 1000}
    picked, generated, stopped = use_page(
        {"focus": "#files", "pick": files},
        ASK | {"keys": ["Enter"]},
        long | {"keys": ["Enter", "Enter", "Tab", "Enter"]},
    )
    assert picked["focus"] == "files"
    assert generated["focus"] == "generate" and len(generated["ids"]) == 3
    assert stopped["focus"] == "stop"


@pytest.mark.parametrize("flags", [(), ("--single-file",)], ids=["two files", "one"])
def test_damaged_weights_are_refused(export_of, tmp_path, flags):
    picked = sorted(shutil.copytree(export_of("qwen3", *flags).parent, tmp_path / "copy").iterdir())
    with picked[-1].open("r+b") as file:
        file.seek(200_000)
        file.write(bytes(64))
    [status] = statuses({"pick": picked})
    assert status.startswith(f"Error: {picked[-1].name} is damaged: the weights do not match")


def test_a_large_file_is_checked_by_its_samples(real_export, tmp_path):
    folder = shutil.copytree(real_export("HuggingFaceTB/SmolLM2-135M-Instruct", "int8")[1].parent, tmp_path / "copy")
    with (folder / "out.onnx.data").open("r+b") as file:
        file.seek(2**26)
        file.write(bytes(2**23))
    assert "is damaged" in statuses({"pick": sorted(folder.iterdir())})[0]


def test_a_wrong_file_beside_the_right_ones_is_named_once(files, others, tmp_path):
    wrong = shutil.copy(others[1], tmp_path / "other.data")
    graph = {"pick": [files[0]]}
    blamed, waiting, ready = statuses(
        {"pick": [files[0], wrong]}, graph, {"pick": [*files, wrong, EXAMPLE / "page.js"]}
    )
    assert "other.data" in blamed and waiting.startswith("Now pick")
    assert ready == "Ready: out.onnx (fp32). Not used, as no part of this export: page.js, other.data."


def test_a_second_prompt_shows_progress_from_its_start(files):
    ask = {"prompt": "x", "times": 1000, "length": 1}
    _, _, second = use_page({"pick": files}, ask, ask)
    assert 0 < min(share for share in second["shares"] if share) < 0.01
    assert ": 1 token in" in second["status"]
