"""What a checkpoint asks for and the export leaves out is said aloud."""

import pytest
from tokenizers import Tokenizer, processors

from checkpoints import END_OF_TEXT, edit_json
from qwen_export.read.assets import read_assets
from qwen_export.read.checkpoint import Checkpoint


def read(folder):
    return read_assets(folder, Checkpoint(str(folder)).config)


def test_a_merged_model_with_a_leftover_adapter_config_is_just_read(checkpoint, caplog):
    edit_json(checkpoint / "adapter_config.json", r=8)
    read(checkpoint)
    assert not caplog.text
    (checkpoint / "adapter_model.safetensors").touch()
    read(checkpoint)
    assert "adapter_model.safetensors: is not applied" in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("config.json", {"architectures": ["Qwen3Model"]}, "may be an embedding model"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn", "factor": 2, "attn_factor": 0.9}}, "attn_factor"),
        ("generation_config.json", {"epsilon_cutoff": 3e-4}, "epsilon_cutoff"),
        ("generation_config.json", {"eta_cutoff": 3e-4}, "eta_cutoff"),
        ("generation_config.json", {"top_h": 0.4}, "top_h"),
        ("generation_config.json", {"begin_suppress_tokens": [1]}, "begin_suppress_tokens"),
        ("generation_config.json", {"forced_eos_token_id": 1}, "forced_eos_token_id"),
    ],
)
def test_a_setting_that_is_not_applied(checkpoint, caplog, name, changes, words):
    edit_json(checkpoint / "generation_config.json", num_beams=1, typical_p=1.0, min_length=0, top_h=None)
    edit_json(checkpoint / name, **changes)
    read(checkpoint)
    [record] = caplog.records
    assert words in record.message


def test_a_tokenizer_that_appends_an_end_token(checkpoint, caplog):
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", None, [("<|endoftext|>", END_OF_TEXT)])
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    read(checkpoint)
    assert "ends every text with <|endoftext|>" in caplog.text
