"""The disk cache and adapters know weights by their bytes, and a full disk loses only old entries."""

import dataclasses
import errno
import pickle
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from adapters import make_adapter
from checkpoints import edit_tensors, export, some_ids
from qwen_runtime import InputError, Model
from qwen_runtime.cache import entries
from qwen_runtime.cache.entries import PAGES, Entries
from qwen_runtime.format.modelfile import read_metadata

IDS = some_ids(70)
GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 4}


@pytest.fixture
def twins(checkpoint, tmp_path):
    """Single files of one shape and other weights, with no data_id, as the first ones were written."""
    paths = []
    for name in ("a", "b"):
        edit_tensors(checkpoint, lambda tensors: tensors["model.layers.0.self_attn.v_proj.weight"].neg_() is None)
        path = export(checkpoint, tmp_path / f"{name}.onnx", "--precision", "int8", "--single-file", "--no-verify")
        graph = onnx.load(path)
        onnx.helper.set_model_props(graph, dataclasses.replace(read_metadata(path), data_id="").to_entries())
        path.write_bytes(graph.SerializeToString())
        paths.append(path)
    return paths


def cached_tokens(path, folder):
    return Model(path, cache_dir=folder).generate(IDS, **GREEDY).cached_tokens


def test_files_that_claim_no_id_share_no_keys(twins, tmp_path):
    assert [cached_tokens(path, tmp_path / "cache") for path in twins * 2] == [0, 0, 64, 64]


def test_keys_from_damaged_weights_are_not_used_after_a_repair(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("qwen_runtime.format.integrity.StoredWeights.look_right", lambda _: True)  # as in a large file
    path = shutil.copytree(tiny.parent, tmp_path / "copy") / tiny.name
    with path.with_name("out.onnx.data").open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(64))
    assert [cached_tokens(each, tmp_path / "cache") for each in (path, tiny, tiny)] == [0, 0, 64]


def test_an_adapter_for_one_such_file_is_refused_on_the_other(twins, checkpoint, tmp_path):
    adapter = export(make_adapter(tmp_path / "lora", checkpoint), tmp_path / "it.adapter", "--for", twins[1])
    assert Model(twins[1], adapters={"it": adapter}).generate(IDS, adapter="it", **GREEDY).token_ids
    with pytest.raises(InputError, match="made for another export"):
        Model(twins[0], adapters={"it": adapter})
    with pytest.raises(InputError, match="an adapter, and not a model"):
        Model(adapter)


def test_a_pickle_with_relative_paths_loads_in_another_folder(tiny, checkpoint_of, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.parent, tmp_path / "here"))
    export(make_adapter(tmp_path / "lora", checkpoint_of("qwen3")), "it.adapter", "--for", "out.onnx", "--no-verify")
    model = Model("out.onnx", draft="out.onnx", adapters={"it": "it.adapter"}, cache_dir="cache")
    expected = model.generate(IDS, adapter="it", **GREEDY)
    monkeypatch.chdir(tmp_path)
    again = pickle.loads(pickle.dumps(model)).generate(IDS, adapter="it", **GREEDY)
    assert (again.token_ids, again.cached_tokens) == (expected.token_ids, 64)


def test_on_a_full_disk_old_entries_make_room(tmp_path, monkeypatch):
    def write_if_there_is_room(self, name, parts, used_at):
        if len(self.names(PAGES)) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, name, parts, used_at)

    write, folder = Entries._write, Entries(tmp_path, 2**30)
    monkeypatch.setattr(Entries, "_write", write_if_there_is_room)
    names = [f"{PAGES}/{number:032x}" for number in range(6)]
    assert all(folder.keep(name, [np.zeros(99)], 10**9 * (2 + age)) for age, name in enumerate(names[1:]))
    assert not folder.keep(names[0], [np.zeros(99)], 10**9)  # which is older than all
    assert folder.names(PAGES) == set(names[3:])


@pytest.mark.parametrize(
    ("version", "is_private"), [((3, 11, 9), 0), ((3, 11, 10), 1), ((3, 12, 3), 0), ((3, 12, 4), 1)]
)
def test_windows_needs_a_python_that_makes_the_folder_private(tmp_path, monkeypatch, version, is_private):
    monkeypatch.setattr(entries, "sys", SimpleNamespace(platform="win32", version_info=version))
    with nullcontext() if is_private else pytest.raises(InputError, match=r"3\.12\.4"):
        Entries(tmp_path / "cache", 2**20)
    assert (tmp_path / "cache").exists() == is_private
