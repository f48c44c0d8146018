"""ort-info --verify, and the quicker check of a load."""

import hashlib
import json
import shutil
from pathlib import Path

import onnx
import pytest

from qwen_runtime import InputError, Model
from qwen_runtime.cli.info import main as info
from qwen_runtime.format import integrity
from qwen_runtime.format.modelfile import find_graph, read_metadata


@pytest.fixture
def graph(export_of, tmp_path):
    return shutil.copytree(export_of("qwen3", "--precision", "int8").parent, tmp_path / "copy") / "out.onnx"


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "released/format1.zip", tmp_path)
    return tmp_path


def flip(graph, start, count=1):
    path = graph.parent / read_metadata(graph).data_file
    data = bytearray(path.read_bytes())
    data[start : start + count] = bytes(byte ^ 1 for byte in data[start : start + count])
    path.write_bytes(data)


def test_a_whole_file_is_verified_and_its_id_is_a_plain_sha256(graph, capsys):
    capsys.readouterr()
    assert info([str(graph), "--verify", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["weights_match_hash"] is True
    assert (
        hashlib.sha256(graph.with_name("out.onnx.data").read_bytes()[:-64]).hexdigest() == read_metadata(graph).data_id
    )


@pytest.mark.parametrize("place", [0, 70_000, -70, -140, -200])
def test_verify_finds_one_wrong_bit(graph, capsys, place):
    flip(graph, place)
    assert info([str(graph), "--verify"]) == 1
    assert "damaged" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["fp32.onnx", "int8.onnx", "int4.onnx", "portable.onnx", "hub"])
def test_released_files_are_verified_too(released, capsys, name):
    assert info([str(released / name), "--verify"]) == 0
    flip(find_graph(released / name), -65)
    assert info([str(released / name), "--verify"]) == 1
    assert "do not match their stored hash" in capsys.readouterr().err
    with pytest.raises(InputError, match="damaged"):
        Model(released / name)


def test_a_file_with_no_usable_hash_is_not_called_verified_or_damaged(released, capsys):
    edited = onnx.load(released / "fp32.onnx", load_external_data=False)
    edited.graph.initializer.remove(next(tensor for tensor in edited.graph.initializer if tensor.external_data))
    onnx.save(edited, released / "fp32.onnx")
    for name in ("single.onnx", "fp32.onnx"):
        assert info([str(released / name), "--verify"]) == 1
        assert "cannot be verified" in capsys.readouterr().err


@pytest.mark.parametrize("quick_bytes", [2**24, 0], ids=["small", "large"])
def test_a_load_refuses_damaged_weights(graph, monkeypatch, kernels, quick_bytes):
    monkeypatch.setattr(integrity, "_QUICK_BYTES", quick_bytes)
    Model(graph, kernels=kernels).close()
    flip(graph, 8192, 4096)
    with pytest.raises(InputError, match=r"out\.onnx\.data: damaged"):
        Model(graph, kernels=kernels)


def test_a_single_file_is_checked_too(export_of, tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "_QUICK_BYTES", 0)
    path = Path(shutil.copy(export_of("qwen3", "--precision", "int8", "--single-file"), tmp_path))
    model = Model(path)
    before = model.logits([1])
    path.touch()
    assert (model.logits([1]) == before).all()
    assert info([str(path), "--verify"]) == 0
    data, table = path.read_bytes(), max((tensor.raw_data for tensor in onnx.load(path).graph.initializer), key=len)
    path.write_bytes(data.replace(table, bytes(4096) + table[4096:]))
    assert info([str(path), "--verify"]) == 1
    with pytest.raises(InputError, match="damaged"):
        Model(path)


def test_samples_find_a_thousandth_of_a_large_file_wherever_it_lies(tmp_path):
    size = 2**26
    with (tmp_path / "data").open("w+b", buffering=0) as file:
        file.truncate(size)
        right = integrity.samples_record(file.fileno(), size)
        for start in (0, 4096, size // 3, size - size // 1000):
            file.seek(start)
            file.write(b"\1" * (size // 1000))
            assert integrity.samples_record(file.fileno(), size) != right
            file.seek(start)
            file.write(bytes(size // 1000))
