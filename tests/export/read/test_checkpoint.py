"""Weights as people have them: the same model, or one line that names the cause."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import (
    assert_close,
    edit_json,
    edit_tensors,
    export,
    make_checkpoint,
    some_ids,
    transformers_logits,
)
from eager import eager_logits
from qwen_export.cli import main
from qwen_export.read.checkpoint import Checkpoint
from qwen_runtime import Model
from qwen_runtime.format.modelfile import read_metadata

IDS = some_ids(9)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def refused(tmp_path, capsys):
    def check(source, *words):
        out = tmp_path / "output"
        assert main([str(source), str(out / "out.onnx")]) == 1
        message = capsys.readouterr().err.splitlines()[-1]
        assert message.startswith("export-onnx: error: ")
        assert all(word in message for word in words), message
        assert not out.exists() or list(out.iterdir()) == []

    return check


def without(*names):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if name not in names}


@pytest.mark.parametrize(
    ("tied", "change", "one_table"),
    [
        (True, without(HEAD), True),
        (True, without(EMBEDDING), True),
        (True, lambda t: t | {HEAD: t[EMBEDDING].clone()}, True),
        (True, without(), False),
        (False, lambda t: t | {HEAD: t[EMBEDDING].clone()}, True),
        (False, without(), False),
    ],
)
def test_tying_follows_transformers(checkpoint, tied, change, one_table):
    edit_json(checkpoint / "config.json", tie_word_embeddings=tied)
    edit_tensors(checkpoint, change)
    assert_close(eager_logits(checkpoint, [IDS]), transformers_logits(checkpoint, IDS))
    assert Checkpoint(str(checkpoint)).tied == one_table


@pytest.mark.parametrize(("precision", "table_bytes"), [("fp32", 320 * 64 * 4), ("int8", 320 * 64)])
def test_equal_tables_are_stored_once(checkpoint, tmp_path, export_of, precision, table_bytes):
    edit_tensors(checkpoint, lambda t: t | {HEAD: t[EMBEDDING].clone()})
    tied = read_metadata(export(checkpoint, tmp_path / "out.onnx", "--precision", precision))
    assert tied.data_bytes <= read_metadata(export_of("qwen3", "--precision", precision)).data_bytes - table_bytes


def test_shards_by_folder_index_or_one_shard(tmp_path, checkpoint, refused):
    folder = make_checkpoint(tmp_path / "sharded", shard_size="100KB")
    shards = sorted(folder.glob("*.safetensors"))
    expected = eager_logits(checkpoint / "model.safetensors", [IDS])
    for source in (folder, folder / INDEX, shards[1]):
        assert (eager_logits(source, [IDS]) == expected).all()
    shards[2].unlink()
    refused(folder, shards[2].name, "missing")
    (folder / INDEX).unlink()
    refused(shards[0], INDEX, "missing")


@pytest.mark.parametrize("name", ["../model.safetensors", "ABSOLUTE", "a/../../model.safetensors", "..\\x", "C:\\x"])
def test_a_shard_name_cannot_leave_the_folder(checkpoint, tmp_path, refused, name):
    outside = shutil.move(checkpoint / "model.safetensors", tmp_path)
    edit_json(checkpoint / INDEX, weight_map={EMBEDDING: outside if name == "ABSOLUTE" else name})
    refused(checkpoint, "outside its folder")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("model."),
        lambda name: "_orig_mod." + name,
        lambda name: name.replace("model.", "model.language_model."),
    ],
)
def test_another_prefix_and_stale_buffers_are_accepted(checkpoint, rename):
    expected = transformers_logits(checkpoint, IDS)
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(checkpoint, lambda t: {rename(name): tensor for name, tensor in (t | stale).items()})
    assert_close(eager_logits(checkpoint, [IDS]), expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (without(HEAD), ["missing: lm_head.weight", "tie_word_embeddings"]),
        (without(DOWN), ["missing: layers.1.mlp.down_proj.weight"]),
        (lambda t: t | {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, ["unexpected", "q_proj.bias"]),
        (lambda t: t | {"score.weight": torch.ones(2, 64)}, ["a classifier"]),
        (lambda t: t | {"norm.weight": torch.ones(64)}, ["unexpected: norm.weight"]),
        (lambda t: t | {DOWN: t[DOWN].T.contiguous()}, [DOWN, "[96, 64]", "[64, 96]"]),
        (lambda t: t | {DOWN: t[DOWN].to(torch.float8_e4m3fn)}, [DOWN, "F8_E4M3"]),
        (
            lambda t: t | {"model.layers.0.mlp.up_proj.qweight": torch.ones(8, dtype=torch.int32)},
            ["qweight", "quantization_config"],
        ),
        (lambda t: t | {"model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(8)}, ["LoRA"]),
        (lambda t: t[DOWN][3].fill_(torch.nan) is None, [DOWN, "non-finite"]),
        (lambda t: t[EMBEDDING][-1].fill_(-torch.inf) is None, [EMBEDDING, "non-finite"]),
    ],
)
def test_a_wrong_tensor_is_named(checkpoint, refused, change, words):
    edit_tensors(checkpoint, change)
    refused(checkpoint, *words)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json", "chat_template.jinja"])
def test_an_lfs_pointer(checkpoint, refused, name):
    (checkpoint / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    refused(checkpoint, name, "git lfs pull")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_half_a_download(checkpoint, refused, name, share):
    data = (checkpoint / name).read_bytes()
    (checkpoint / name).write_bytes(data[: int(len(data) * share)])
    refused(checkpoint, name, "download it again")


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("pytorch_model.bin", "not the zip file that torch.save writes"),
        ("model.gguf", "not a GGUF file"),
        ("adapter_model.safetensors", "adapter_config.json: missing"),
    ],
)
def test_other_formats(checkpoint, refused, name, remedy):
    (checkpoint / "model.safetensors").rename(checkpoint / name)
    refused(checkpoint, name, remedy)
    refused(checkpoint / name, name, remedy)


MLX_SCHEME = {"group_size": 64, "bits": 4, "mode": "affine"}


def test_what_mlx_has_saved_is_named(checkpoint, checkpoint_of, tmp_path, refused):
    (adapter := tmp_path / "adapters").mkdir()
    edit_json(adapter / "adapter_config.json", fine_tune_type="lora", lora_parameters={"rank": 8}, model="a/b")
    save_file({"model.layers.0.mlp.up_proj.lora_a": torch.zeros(2)}, adapter / "adapters.safetensors")
    for source in (adapter, adapter / "adapters.safetensors"):
        refused(source, "an MLX adapter", "mlx_lm.fuse")
    hybrid = shutil.copytree(checkpoint_of("qwen3_5"), tmp_path / "hybrid")
    for folder in (checkpoint, hybrid):
        save_file(load_file(folder / "model.safetensors"), folder / "model.safetensors", {"format": "mlx"})
    refused(hybrid, "MLX's own layout")
    assert Checkpoint(str(checkpoint)).config.family == "qwen3"  # a dense model is as it was
    edit_json(checkpoint / "config.json", quantization=MLX_SCHEME, quantization_config=MLX_SCHEME)
    refused(checkpoint, "MLX has quantized", "Hugging Face checkpoint")


@pytest.mark.parametrize(("name", "words"), [("openvino_model.xml", "OpenVINO"), ("model.onnx", "ONNX Runtime")])
def test_another_engines_folder_is_named(checkpoint, refused, name, words):
    (checkpoint / "model.safetensors").rename(checkpoint / name)
    refused(checkpoint, words, "Hugging Face checkpoint")
    (checkpoint / "sha256-12ab").write_bytes(b"GGUF" + bytes(99))
    refused(checkpoint / "sha256-12ab", "a GGUF that is cut short or damaged")


def test_missing_files(checkpoint, refused):
    refused(checkpoint / "absent.safetensors", "absent.safetensors", "no such file")
    (checkpoint / "generation_config.json").unlink()
    (checkpoint / "generation_config.json").symlink_to("gone")
    refused(checkpoint, "generation_config.json", "No such file")
    (checkpoint / "config.json").unlink()
    refused(checkpoint, "config.json", "missing")


def test_the_output_cannot_overwrite_the_checkpoint(checkpoint):
    weights = checkpoint / "model.safetensors"
    before = weights.read_bytes()
    assert main([str(checkpoint), str(weights)]) == 1
    assert weights.read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_downloaders_and_editors_leave_them(checkpoint, tmp_path, tiny, encoding):
    folder = tmp_path / "模型 é [1]"
    folder.mkdir()
    for index, path in enumerate(sorted(checkpoint.iterdir())):
        if path.suffix == ".json":
            path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
        (folder / path.name).symlink_to(path.rename(checkpoint / f"blob{index}"))
    folder.chmod(0o555)
    out = export(folder / "model.safetensors", tmp_path / "输出 é [2]" / "out.onnx")
    folder.chmod(0o755)
    assert out.read_bytes() == tiny.read_bytes()
    assert (
        Model(out).generate("hi", max_new_tokens=4).token_ids == Model(tiny).generate("hi", max_new_tokens=4).token_ids
    )
