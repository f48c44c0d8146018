"""LoRA adapters against peft's unmerged forward pass."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from checkpoints import (
    VOCAB_SIZE,
    assert_close,
    byte_tokenizer,
    edit_json,
    export,
    load_transformers,
    make_checkpoint,
    some_ids,
)
from qwen_export.cli import main
from qwen_export.read.source import download
from qwen_runtime import Model
from qwen_runtime.format.modelfile import read_metadata

IDS = some_ids(24)
KINDS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "patterns": {"rank_pattern": {"q_proj": 2, "layers.1.mlp.up_proj": 6}, "alpha_pattern": {"^model.layers.0.*": 3}},
    "embedding": {"target_modules": ["embed_tokens", "v_proj"]},
    "dora embedding": {"target_modules": ["embed_tokens", "v_proj"], "use_dora": True},
    "head": {"target_modules": ["lm_head"]},
    "saved modules": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "saved tables": {"modules_to_save": ["embed_tokens", "lm_head"]},
}


def adapt(base, folder, vocabulary=None, **settings):
    model = load_transformers(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def assert_agree(path, model, ids=IDS):
    with torch.no_grad():
        assert_close(Model(path).logits(ids), model.double()(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize(
    ("kind", "tied"),
    [*((kind, False) for kind in list(KINDS)[:6]), *((kind, True) for kind in list(KINDS)[4:])],
)
def test_each_kind_matches_peft(tmp_path, kind, tied):
    base = make_checkpoint(tmp_path / "base", "qwen2", tie_word_embeddings=tied)
    model = adapt(base, tmp_path / "adapter", **KINDS[kind])
    assert_agree(export(base, tmp_path / "out.onnx", "--adapter", tmp_path / "adapter"), model)


def test_a_hybrid(checkpoint_of, tmp_path):
    model = adapt(checkpoint_of("qwen3_5"), tmp_path / "adapter")
    assert_agree(export(tmp_path / "adapter", tmp_path / "out.onnx"), model)


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_a_grown_vocabulary_and_the_adapters_own_files(tmp_path, settings):
    base, adapter = make_checkpoint(tmp_path / "base", tie_word_embeddings=True), tmp_path / "adapter"
    model, tokenizer = adapt(base, adapter, VOCAB_SIZE + 8, **settings), byte_tokenizer()
    tokenizer.add_tokens([f"<new{number}>" for number in range(64)])
    tokenizer.save(str(adapter / "tokenizer.json"))
    (adapter / "chat_template.jinja").write_text("<new63>{{ messages[0].content }}")
    edit_json(adapter / "generation_config.json", do_sample=True, temperature=0.3, eos_token_id=5)
    path = export(adapter, tmp_path / "out.onnx")
    ids = Model(path).tokenize("hi")
    assert ids[0] == 326
    assert_agree(path, model, ids)
    assert read_metadata(path).sampling["temperature"] == 0.3
    assert 5 in read_metadata(path).stop_ids


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model_name_or_path": "/gone/base"}, "--adapter"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"an_option_of_tomorrow": True}, "an_option_of_tomorrow"),
        ({"r": 5}, "own base"),
        ({}, "layers.7.mlp.up_proj.lora_A.weight fits no weight"),
    ],
)
def test_refusals_name_the_cause(checkpoint_of, tmp_path, capsys, changes, words):
    adapt(checkpoint_of("qwen3"), adapter := tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", **changes)
    if not changes:
        stray = {"base_model.model.model.layers.7.mlp.up_proj.lora_A.weight": torch.ones(4, 64)}
        tensors = {name: tensor.clone() for name, tensor in load_file(adapter / "adapter_model.safetensors").items()}
        save_file(tensors | stray, adapter / "adapter_model.safetensors")
    assert main([str(adapter), str(tmp_path / "out.onnx")]) == 1
    assert words in capsys.readouterr().err


def test_a_lora_trained_on_smollm2_keeps_what_it_learnt(tmp_path):
    base = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    question, fact = "What is the harbour's password?", "The password is violet walrus."
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    prompt, answer = prompt["input_ids"], tokenizer.encode(fact + "<|im_end|>")
    torch.manual_seed(0)
    model = peft.get_peft_model(load_transformers(base), peft.LoraConfig(lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-3)
    for _ in range(10):
        model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval().save_pretrained(adapter := tmp_path / "adapter")

    exact = Model(export(adapter, tmp_path / "fp32.onnx"))
    for ids in (prompt, exact.tokenize("Why is the sky blue?")):
        theirs = model.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)[0, len(ids) :]
        assert exact.generate(ids, max_new_tokens=16, temperature=0).token_ids == theirs.tolist()
    (text := tmp_path / "text.txt").write_text(peft.LoraConfig.__doc__[:8000])
    rounded = Model(export(adapter, tmp_path / "int4.onnx", "--precision", "int4", "--calibration", text))
    assert rounded.generate(question, temperature=0).text == fact
