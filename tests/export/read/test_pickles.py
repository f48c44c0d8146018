"""Weights that torch.save wrote."""

import argparse
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import edit_json, export, some_ids
from eager import eager_logits
from qwen_export.read.checkpoint import Checkpoint
from qwen_runtime import InputError

IDS = some_ids(9)
NAME = "pytorch_model.bin"


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def test_a_pickle_gives_the_same_file(checkpoint, tiny, tmp_path):
    torch.save(take_tensors(checkpoint), checkpoint / NAME)
    torch.save(argparse.Namespace(), checkpoint / "training_args.bin")
    assert export(checkpoint, tmp_path / "out" / "out.onnx").read_bytes() == tiny.read_bytes()


def test_shards_by_folder_index_or_one_shard(checkpoint):
    expected, tensors = eager_logits(checkpoint, [IDS]), take_tensors(checkpoint)
    shards = {name: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save({name: tensors[name] for name in tensors if shards[name] == shard}, checkpoint / shard)
    edit_json(checkpoint / f"{NAME}.index.json", weight_map=shards)
    for name in (".", f"{NAME}.index.json", shard):
        assert (eager_logits(checkpoint / name, [IDS]) == expected).all()
    (checkpoint / shard).unlink()
    with pytest.raises(InputError, match="this shard is missing"):
        Checkpoint(str(checkpoint))


def test_views_stacks_and_shared_tables(checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of("qwen3_moe"), tmp_path / "copy")
    tensors = {name: tensor.bfloat16() for name, tensor in take_tensors(folder).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    saved, stem = dict(tensors), "model.layers.0.mlp.experts"
    stack = torch.stack([saved.pop(f"{stem}.{expert}.down_proj.weight") for expert in range(6)])
    saved[f"{stem}.down_proj"] = stack.mT.contiguous().mT
    saved["model.norm.weight"] = torch.cat([torch.zeros(3).bfloat16(), saved["model.norm.weight"]])[3:]
    torch.save(saved, folder / "weights.pt")
    checkpoint = Checkpoint(str(folder / "weights.pt"))
    assert checkpoint.tied
    for name, tensor in tensors.items():
        assert torch.equal(checkpoint.read(name.removeprefix("model.")), tensor)


def test_safetensors_win(checkpoint):
    (checkpoint / NAME).write_text("never opened")
    assert {entry.file.name for entry in Checkpoint(str(checkpoint)).entries.values()} == {"model.safetensors"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"args": argparse.Namespace()}, "can run code"),
        ({"state_dict": {}, "epoch": 3}, "state_dict is not a plain tensor"),
        ([torch.ones(1)], "holds a list"),
    ],
)
def test_anything_but_named_tensors_is_refused(checkpoint, content, words):
    torch.save(content, checkpoint / NAME)
    with pytest.raises(InputError, match=words):
        Checkpoint(str(checkpoint / NAME))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_repacked_file_is_not_misread(checkpoint, tmp_path, compression):
    torch.save(take_tensors(checkpoint), tmp_path / NAME)
    with zipfile.ZipFile(tmp_path / NAME) as old, zipfile.ZipFile(checkpoint / NAME, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(InputError, match="as safetensors"):
        Checkpoint(str(checkpoint))


def test_half_a_download(checkpoint):
    torch.save(take_tensors(checkpoint), checkpoint / NAME)
    (checkpoint / NAME).write_bytes((checkpoint / NAME).read_bytes()[:100_000])
    with pytest.raises(InputError, match="download it again"):
        Checkpoint(str(checkpoint))
