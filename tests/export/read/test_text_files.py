"""The tokenizer, the processor and the sampling settings, from wherever transformers and a model's card take them."""

import json
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from adapters import make_adapter
from checkpoints import SPECIAL, TEMPLATE, edit_json
from qwen_export.cli import main
from qwen_export.read.assets import read_assets
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.config import read_config
from qwen_export.read.tensors import VISION
from qwen_runtime.options import Options

TEXTS = ["नमस्ते दुनिया", "cafe\u0301 café", "a   12345 ½ I'M", " lead<|im_end|>and  <|im_end|> on\n\n", "wordword"]


def trained_tokenizer(is_byte_level):
    """Its merges cross the places where the patterns differ, and its file has Qwen2's."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    if is_byte_level:
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(False, use_regex=False),
            decoders.ByteLevel(),
        )
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_byte_level else []
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*TEXTS, *["नमस्ते", "   12"] * 9], trainer)
    if is_byte_level:
        split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, tokenizer.pre_tokenizer])
    return tokenizer


def assets(folder, adapter=None):
    return read_assets(folder, read_config(folder / "config.json"), adapter)


@pytest.mark.parametrize("name", [None, "Qwen2Tokenizer", "Qwen3_5Tokenizer", "GPT2TokenizerFast", "TokenizersBackend"])
@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "llama", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe", "vl"]
)
def test_the_ids_are_those_of_transformers(checkpoint_of, seeing_source, tmp_path, family, name):
    shutil.copy((seeing_source("qwen3_5") if family == "vl" else checkpoint_of(family)) / "config.json", tmp_path)
    trained_tokenizer(is_byte_level=True).save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|im_end|>", **{"tokenizer_class": name} if name else {})
    ours, theirs = Tokenizer.from_str(assets(tmp_path).tokenizer), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [ours.encode(text).ids for text in TEXTS] == theirs(TEXTS, add_special_tokens=False).input_ids


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}, {"pad_token": "d"}], ids=str)
def test_llamas_class_too(checkpoint_of, tmp_path, settings):
    shutil.copy(checkpoint_of("llama") / "config.json", tmp_path)
    trained_tokenizer(is_byte_level=False).save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", eos_token="<|im_end|>", **settings)
    ours, theirs = Tokenizer.from_str(assets(tmp_path).tokenizer), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [ours.encode(text).ids for text in TEXTS] == theirs(TEXTS, add_special_tokens=False).input_ids


@pytest.mark.parametrize("name", ["preprocessor_config.json", "processor_config.json"])
def test_an_adapters_own_processor_wins(seeing_source, tmp_path, name):
    base = seeing_source("qwen3_5")
    adapter = make_adapter(tmp_path / "lora", base, only="q_proj")
    own = json.loads((base / "preprocessor_config.json").read_text()) | {"max_pixels": 65536}
    edit_json(adapter / name, **own if name.startswith("pre") else {"image_processor": own})
    edit_json(adapter / "chat_template.json", chat_template=TEMPLATE + "!")
    theirs = transformers.Qwen2VLImageProcessorPil.from_pretrained(adapter).size.longest_edge
    assert Checkpoint(str(adapter), kept=[VISION]).config.vision.max_pixels == theirs == 65536
    assert assets(base, adapter).chat_template == TEMPLATE + "!"


def test_vision_factors_are_refused_for_a_file_with_a_tower(seeing_source, seeing_export, tmp_path, capsys):
    adapter = make_adapter(tmp_path / "lora", seeing_source("qwen3_5"), only="proj.weight")
    file = adapter / "adapter_model.safetensors"
    assert any("visual" in name for name in load_file(file))
    command = [
        str(adapter),
        str(tmp_path / "it.adapter"),
        "--for",
        str(seeing_export("qwen3_5", "--precision", "int8")),
    ]
    assert main(command) == 1 and "vision tensors" in capsys.readouterr().err
    save_file({name: each for name, each in load_file(file).items() if "visual" not in name}, file)
    assert main(command) == 0


def test_with_no_settings_a_family_gets_its_published_ones(checkpoint_of, checkpoint, tmp_path, caplog):
    folder, published = shutil.copytree(checkpoint_of("qwen3_5"), tmp_path / "a"), {"temperature": 1, "top_k": 20}
    edit_json(folder / "generation_config.json", drop=["do_sample"])
    assert assets(folder).sampling == published | {"presence_penalty": 1.5}  # with the file that a trainer leaves
    (folder / "generation_config.json").unlink()
    assert (defaults := assets(folder).sampling) == published | {"presence_penalty": 1.5}
    assert "temperature 1, top_k 20, presence_penalty 1.5" in caplog.text
    assert Options.resolve(defaults, {"temperature": 0}).presence_penalty == 0  # so that greedy is transformers' greedy
    edit_json(folder / "generation_config.json", do_sample=False)
    (checkpoint / "generation_config.json").unlink()
    assert assets(folder).sampling == assets(checkpoint).sampling == {"temperature": 0}
    (checkpoint / "chat_template.jinja").write_text(TEMPLATE + "{{ messages[0].reasoning_content }}")
    assert assets(checkpoint).sampling == {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
