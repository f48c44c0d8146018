"""Hub ids, against a stand-in for the hub and a cache that is made by hand."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects

from checkpoints import edit_json
from qwen_export.read.source import locate
from qwen_runtime import InputError


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """Serves the checkpoint's files. Those named in `absent` fail, as they do offline."""
    state = SimpleNamespace(fetched=[], revisions=set(), absent=[])

    def snapshot(_, revision, allow_patterns, ignore_patterns):
        names = [path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*.*")] + state.absent
        (folder := tmp_path / "snapshot").mkdir(exist_ok=True)
        for name in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copy(checkpoint / name, folder / name)
            state.fetched.append(name)
        state.revisions.add(revision)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr("qwen_export.read.source.read_headers", lambda files: files)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return state


def test_a_model_is_refused_before_its_weights_are_fetched(hub, checkpoint):
    edit_json(checkpoint / "config.json", model_type="gemma")
    with pytest.raises(InputError, match="gemma"):
        locate("someone/model")
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("name", ["model.safetensors", "qwen.safetensors"])
def test_only_what_is_needed_is_asked_for_and_all_at_one_revision(hub, checkpoint, name):
    (checkpoint / "model.safetensors").rename(checkpoint / name)
    hub.absent = ["onnx/config.json", "runs/state.json", "trainer_state.json", "checkpoint-9/model.safetensors"]
    hub.absent += ["pytorch_model.bin", "pytorch_model.bin.index.json"]
    assert [path.name for path in locate("someone/model", "v2")[0].headers()] == [name]
    assert hub.revisions == {"v2"}


def test_shards_come_from_the_index(hub, checkpoint):
    (checkpoint / "model.safetensors").rename(checkpoint / "part-1.safetensors")
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "part-1.safetensors"}}))
    assert [path.name for path in locate("someone/model")[0].headers()] == ["part-1.safetensors"]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch_model-00001-of-00001.bin"])
def test_a_pickle_is_fetched_when_there_is_nothing_else(hub, checkpoint, name):
    (checkpoint / "model.safetensors").rename(checkpoint / name)
    if "-of-" in name:
        edit_json(checkpoint / "pytorch_model.bin.index.json", weight_map={"a": name})
    hub.absent = ["training_args.bin", "optimizer.pt"]
    assert [path.name for path in locate("someone/model")[0].headers()] == [name]


@pytest.mark.parametrize(
    ("name", "absent"), [("adapter_model.bin", []), ("adapter_model.safetensors", ["adapter_model.bin"])]
)
def test_an_adapter_comes_in_one_format(hub, checkpoint, checkpoint_of, name, absent):
    (checkpoint / "model.safetensors").rename(checkpoint / name)
    edit_json(checkpoint / "adapter_config.json", base_model_name_or_path=str(checkpoint_of("qwen3")))
    hub.absent = absent
    assert locate("someone/adapter")[1].name == name


def test_an_adapter_on_a_4_bit_copy_is_sent_to_the_original(hub, checkpoint, tmp_path):
    edit_json(checkpoint / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    (adapter := tmp_path / "adapter").mkdir()
    torch.save({}, adapter / "adapter_model.bin")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="unsloth/qwen3-0.6b-unsloth-bnb-4bit")
    with pytest.raises(InputError, match="full-precision") as refusal:
        locate(str(adapter))
    assert str(refusal.value).endswith(f"export-onnx unsloth/qwen3-0.6b OUT.onnx --adapter {adapter}")
    assert "model.safetensors" not in hub.fetched


def test_every_setting_of_sentence_transformers_is_fetched(hub, checkpoint):
    names = ["additional_chat_templates/query.jinja", "2_Normalize/config.json", "0_Router/router_config.json"]
    names += ["1_Pooling/config.json", "sentence_bert_config.json"]
    for name in names:
        (checkpoint / name).parent.mkdir(exist_ok=True)
        (checkpoint / name).write_text("{}")
    locate("someone/model")
    assert set(names) <= set(hub.fetched)


def test_a_revision_is_found_in_the_cache_offline(checkpoint, tmp_path, monkeypatch):
    commit = "ab" * 20
    snapshot = shutil.copytree(checkpoint, tmp_path / "cache/models--someone--model/snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("someone/model", commit)[0].folder == snapshot
    with pytest.raises(InputError, match="hub id only"):
        locate(str(checkpoint), commit)


def test_a_gated_model_gets_the_remedy(monkeypatch):
    def refuse(*_, **__):
        response = SimpleNamespace(headers={}, request=None)
        raise errors.GatedRepoError("Cannot access gated repo", response=response)

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(InputError, match="HF_TOKEN"):
        locate("someone/model")
