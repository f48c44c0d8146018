"""The two output files: written atomically, and never trusted when they do not belong together."""

import errno
import os
import shutil

import onnx
import pytest

from checkpoints import export, some_ids
from qwen_export.cli import main
from qwen_export.write import bundle
from qwen_export.write.datafile import DataWriter
from qwen_runtime import InputError, Model, QwenOnnxError

IDS = some_ids(5)
BOTH = ["out.onnx", "out.onnx.data"]


@pytest.fixture
def out(tiny, tmp_path):
    return shutil.copytree(tiny.parent, tmp_path / "export") / "out.onnx"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_graph(path, change):
    graph = onnx.load(path, load_external_data=False)
    change(graph)
    path.write_bytes(graph.SerializeToString())


def set_entry(key, value):
    return lambda graph: setattr(next(e for e in graph.metadata_props if e.key == key), "value", value)


def test_exporting_twice_gives_the_same_bytes(checkpoint, out):
    before = contents(out.parent)
    assert contents(export(checkpoint, out).parent) == before
    assert sorted(before) == BOTH


@pytest.mark.parametrize(
    ("failure", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space left"), 1)]
)
def test_a_failed_export_leaves_the_earlier_one(checkpoint_of, out, monkeypatch, failure, status):
    def fail(self):
        raise failure

    before = contents(out.parent)
    monkeypatch.setattr(DataWriter, "finish", fail)
    assert main([str(checkpoint_of("llama")), str(out)]) == status
    assert contents(out.parent) == before


@pytest.mark.parametrize("hard_links", [True, False])
def test_every_moment_of_publishing_has_a_whole_export(
    checkpoint_of, export_of, out, tmp_path, monkeypatch, hard_links
):
    moments, rename = [], os.replace

    def rename_and_copy(source, target):
        rename(source, target)
        moments.append(shutil.copytree(out.parent, tmp_path / f"moment{len(moments)}") / "out.onnx")

    def no_link(*_):
        raise OSError(errno.EPERM, "no hard links here")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", rename_and_copy)
        if not hard_links:
            patch.setattr(os, "link", no_link)
        export(checkpoint_of("llama"), out)
    expected = Model(export_of("llama")).logits(IDS)
    assert len(moments) == 3
    for moment in moments:
        with bundle.staging(moment):  # a later export that fails must not sweep away weights in use
            pass
        assert (Model(moment).logits(IDS) == expected).all()
    assert sorted(contents(export(checkpoint_of("llama"), moments[0]).parent)) == BOTH


def test_two_exports_to_one_path_do_not_mix(checkpoint, out, capsys):
    with bundle.staging(out):
        assert main([str(checkpoint), str(out)]) == 1
    assert "another export" in capsys.readouterr().err


def test_the_two_files_are_all_that_is_needed(checkpoint, tmp_path, model):
    export(checkpoint, tmp_path / "first" / "out.onnx")
    shutil.rmtree(checkpoint)
    moved = (tmp_path / "first").rename(tmp_path / "second")
    renamed = (moved / "out.onnx").rename(moved / "renamed.onnx")
    assert Model(renamed).generate("hi", max_new_tokens=8).text == model.generate("hi", max_new_tokens=8).text


def test_a_folder_of_links_as_in_a_hub_cache(out, tmp_path, model):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for index, name in enumerate(BOTH):
        (snapshot / name).symlink_to(out.with_name(name).rename(out.with_name(f"blob{index}")))
    assert (Model(snapshot / "out.onnx").logits(IDS) == model.logits(IDS)).all()


def test_weights_linked_from_another_disk(out, tmp_path, model):
    data = out.with_name("out.onnx.data")
    data.symlink_to(data.rename(tmp_path / "elsewhere"))
    assert (Model(out).logits(IDS) == model.logits(IDS)).all()


def test_data_missing_or_cut_short(out):
    data = out.with_name("out.onnx.data")
    os.truncate(data, data.stat().st_size // 2)
    with pytest.raises(InputError, match="cut short"):
        Model(out)
    data.unlink()
    with pytest.raises(InputError, match=r"out\.onnx\.data: missing"):
        Model(out)


def test_data_of_the_same_size_from_another_export(out):
    data = out.with_name("out.onnx.data")
    data.write_bytes(data.read_bytes()[:-64] + b"0" * 64)
    with pytest.raises(InputError, match="from another export"):
        Model(out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda graph: graph.ClearField("metadata_props"), "not written by export-onnx"),
        (set_entry("qwen_onnx.format_version", "99"), "version 99 is newer"),
        (set_entry("qwen_onnx.data_file", "../out.onnx.data"), "outside its folder"),
        (set_entry("qwen_onnx.tokenizer", "{"), "tokenizer"),
    ],
)
def test_a_graph_that_is_not_ours(out, change, message):
    edit_graph(out, change)
    with pytest.raises(InputError, match=message):
        Model(out)


def test_a_tensor_cannot_be_read_from_outside_the_folder(out, tmp_path):
    shutil.copy(out.with_name("out.onnx.data"), tmp_path / "secret")

    def redirect(graph):
        tensor = next(tensor for tensor in graph.graph.initializer if tensor.external_data)
        next(entry for entry in tensor.external_data if entry.key == "location").value = "../secret"

    edit_graph(out, redirect)
    with pytest.raises(QwenOnnxError, match="secret"):
        Model(out, kernels="stock")


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: b"hello, world"])
def test_a_file_that_is_not_onnx(out, spoil):
    out.write_bytes(spoil(out.read_bytes()))
    with pytest.raises(InputError, match="not an ONNX file, or cut short"):
        Model(out)


def test_damaged_weights_give_an_error_and_no_text(out):
    data = out.with_name("out.onnx.data")
    content = data.read_bytes()
    data.write_bytes(b"\xff" * (len(content) - 64) + content[-64:])
    for use in (Model(out).generate, Model(out).logits):
        with pytest.raises(QwenOnnxError, match="non-finite"):
            use(IDS)
