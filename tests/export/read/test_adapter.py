"""An adapter written by hand, against transformers on weights merged by hand. tests/interop holds more to peft."""

import pytest
import torch
from safetensors.torch import save_file

from checkpoints import assert_close, edit_json, edit_tensors, export, some_ids, transformers_logits
from eager import eager_logits
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.lora_settings import REFUSED
from qwen_runtime import InputError, Model

IDS = some_ids(9)
PREFIX, UP, EMBEDDING = "base_model.model.", "model.layers.1.mlp.up_proj", "model.embed_tokens"
A, B, ROWS = (
    torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 8 for shape in [(4, 64), (96, 4), (2, 64)]
)
TENSORS = {
    f"{PREFIX}{UP}.lora_A.weight": A,
    f"{PREFIX}{UP}.lora_B.weight": B,
    f"{PREFIX}{EMBEDDING}.token_adapter.trainable_tokens_delta": ROWS,
}


@pytest.fixture
def adapter(checkpoint_of, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "trainable_token_indices": IDS[:2]}
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(checkpoint_of("qwen3")), **settings)
    save_file(TENSORS, folder / "adapter_model.safetensors")
    return folder


def test_an_adapter_is_merged_from_either_format(adapter, checkpoint, tmp_path):
    def merge(tensors):
        tensors[f"{UP}.weight"] += 3 * B @ A
        tensors[f"{EMBEDDING}.weight"][IDS[:2]] = ROWS

    edit_tensors(checkpoint, merge)
    expected = transformers_logits(checkpoint, IDS)
    assert_close(Model(export(adapter, tmp_path / "out.onnx")).logits(IDS), expected)
    (adapter / "adapter_model.safetensors").unlink()
    torch.save(TENSORS, adapter / "adapter_model.bin")
    assert_close(eager_logits(adapter, [IDS]), expected)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        *(({key: True}, key) for key in REFUSED),
        ({"base_model_name_or_path": "/gone/base"}, "--adapter"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"bias": "some"}, "bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"trainable_token_indices": [1, 320]}, "save_embedding_layers"),
        ({"trainable_token_indices": "1, 2"}, "trainable_token_indices"),
        ({"modules_to_save": "lm_head"}, "modules_to_save"),
        ({"alpha_pattern": {"up_proj": float("nan")}}, "alpha_pattern"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"an_option_of_tomorrow": True}, "an_option_of_tomorrow"),
        ({"an_option_of_tomorrow": 0}, "an_option_of_tomorrow"),
        ({"task_type": "TOKEN_CLS"}, "task_type"),
        ({"r": 5}, "own base"),
    ],
)
def test_a_setting_is_refused_by_name(adapter, changes, words):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=words):
        Checkpoint(str(adapter))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.7.mlp.up_proj.lora_A.weight",
        "model.layers.0.mlp.experts.lora_A.weight",
        "model.visual.blocks.0.attn.qkv.lora_A.weight",
        f"{UP}.lora_diag",
        f"{UP}.lora_velora_embed",
        f"{UP}.base_layer.bias",
    ],
)
def test_a_tensor_that_would_be_lost_is_refused_by_name(adapter, name):
    save_file(TENSORS | {PREFIX + name: torch.ones(4, 64)}, adapter / "adapter_model.safetensors")
    with pytest.raises(InputError, match=f"{name} fits no weight"):
        Checkpoint(str(adapter))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        *(({"an_option_of_tomorrow": value}, "an_option_of_tomorrow") for value in (None, False, [], {})),
        ({"task_type": "FEATURE_EXTRACTION"}, "--task embed"),
        ({"task_type": "SEQ_2_SEQ_LM"}, "task_type"),
        ({"unsloth_version": "2025.9.1"}, "unsloth_version"),
        ({"_commit_hash": "abc"}, "_commit_hash"),
    ],
)
def test_a_setting_that_is_left_out_draws_a_notice(adapter, caplog, changes, words):
    edit_json(adapter / "adapter_config.json", **changes)
    Checkpoint(str(adapter))
    [record] = caplog.records
    assert words in record.message


@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch_model_fsdp.bin"])
def test_a_trainers_pickle_does_not_hide_the_adapter_beside_it(adapter, name):
    torch.save(TENSORS, adapter / name)
    assert Checkpoint(str(adapter)).adapter_folder == adapter


def test_a_base_in_bitsandbytes_gets_the_remedy(adapter, checkpoint, checkpoint_of):
    edit_json(checkpoint / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(checkpoint))
    with pytest.raises(InputError, match=r"bitsandbytes.*full-precision base.*--adapter"):
        Checkpoint(str(adapter))
    assert Checkpoint(str(checkpoint_of("qwen3")), adapter=str(adapter)).adapter_folder == adapter
