"""Hub ids, against a stand-in for the hub and a cache that is made by hand."""

import json
import shutil
from types import SimpleNamespace

import pytest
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
        names = [path.name for path in checkpoint.iterdir()] + state.absent
        (folder := tmp_path / "snapshot").mkdir(exist_ok=True)
        for name in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            shutil.copy(checkpoint / name, folder)
            state.fetched.append(name)
        state.revisions.add(revision)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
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
    assert [path.name for path in locate("someone/model", "v2")[0].files] == [name]
    assert hub.revisions == {"v2"}


def test_shards_come_from_the_index(hub, checkpoint):
    (checkpoint / "model.safetensors").rename(checkpoint / "part-1.safetensors")
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "part-1.safetensors"}}))
    assert [path.name for path in locate("someone/model")[0].files] == ["part-1.safetensors"]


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
