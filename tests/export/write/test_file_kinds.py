"""Single files, portable graphs and the hub layout."""

import shutil

import onnx
import pytest

from checkpoints import (
    FAMILIES,
    assert_close,
    chunked_logits,
    cut,
    export,
    growing_cache_logits,
    some_ids,
    transformers_logits,
)
from qwen_export.cli import main
from qwen_export.read.assets import read_assets
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.recipe import Recipe
from qwen_export.write import single_file
from qwen_runtime import Model

IDS = some_ids(19)
PORTABLE = ("--graph", "portable")


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_a_single_file_replaces_a_pair_and_loads_from_bytes(checkpoint, export_of, tmp_path, precision):
    flags = ("--precision", precision, "--no-calibration")
    pair = export_of("qwen3", *flags)
    out = export(checkpoint, shutil.copytree(pair.parent, tmp_path / "out") / "out.onnx", *flags, "--single-file")
    assert list(out.parent.iterdir()) == [out]
    assert_close(growing_cache_logits(out, [IDS]), Model(pair, kernels="stock").logits(IDS))
    assert_close(Model(out).logits(IDS), Model(pair).logits(IDS))
    source = Checkpoint(str(checkpoint))
    estimate = single_file.estimate_size(source, Recipe(precision), read_assets(checkpoint, source.config))
    assert 0 < estimate - out.stat().st_size < 2**16


@pytest.mark.parametrize(("limit", "advice"), [(300_000, "int8"), (1000, "no precision would fit")])
def test_a_single_file_that_cannot_fit_says_what_would(checkpoint, tmp_path, monkeypatch, capsys, limit, advice):
    monkeypatch.setattr(single_file, "LIMIT", limit)
    assert main([str(checkpoint), str(tmp_path / "out" / "out.onnx"), "--single-file"]) == 1
    assert advice in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def assert_standard(path):
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)
    assert {node.domain for node in model.graph.node} == {entry.domain for entry in model.opset_import} == {""}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_portable_graph_is_standard_and_right_in_both_cache_modes(checkpoint_of, export_of, family):
    path, expected = export_of(family, *PORTABLE), transformers_logits(checkpoint_of(family), IDS)
    assert_standard(path)
    for size in (1, 5):
        assert_close(growing_cache_logits(path, cut(IDS, size)), expected)
        assert_close(chunked_logits(path, IDS, size), expected)
    fused, portable = (Model(p).generate(IDS, max_new_tokens=30).token_ids for p in (export_of(family), path))
    assert portable == fused


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantized_portable_graph(export_of, precision):
    path = export_of("qwen2", *PORTABLE, "--precision", precision)
    assert_standard(path)
    assert Model(path)._loaded.metadata.verification["relative_error"] < 1e-5


def test_the_hub_layout_has_one_copy_of_the_weights_and_runs(checkpoint, tmp_path, model):
    out = export(checkpoint, tmp_path / "hub", "--layout", "hub")
    assert sorted(path.name for path in (out / "onnx").iterdir()) == ["model.onnx", "model.onnx_data"]
    assert Model(out).generate("hi", max_new_tokens=9).token_ids == model.generate("hi", max_new_tokens=9).token_ids


def test_the_hub_layout_does_not_overwrite_a_checkpoint(checkpoint):
    before = (checkpoint / "config.json").read_bytes()
    assert main([str(checkpoint), str(checkpoint), "--layout", "hub"]) == 1
    assert (checkpoint / "config.json").read_bytes() == before


def test_a_hub_folder_takes_the_same_precision_again_but_no_other(checkpoint, tmp_path):
    command = [str(checkpoint), str(tmp_path / "hub"), "--layout", "hub", "--no-verify"]
    assert [main(command), main([*command, "--precision", "int8"]), main(command)] == [0, 1, 0]
