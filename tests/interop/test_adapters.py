"""LoRA adapters against peft's unmerged forward pass."""

import copy
import dataclasses
import functools
import json
import re
import typing
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from checkpoints import (
    HYBRID,
    SHAPE,
    SHARED_EXPERT,
    VOCAB_SIZE,
    assert_close,
    byte_tokenizer,
    edit_json,
    export,
    load_transformers,
    make_checkpoint,
    some_ids,
)
from eager import eager_logits
from qwen_export.read import lora_settings
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.source import download
from qwen_runtime import InputError, Model
from qwen_runtime.format.modelfile import read_metadata
from servers import serve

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
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TABLES = {
    "tokens": {"trainable_token_indices": [IDS[3], 300, IDS[0]]},
    "the head's tokens": {"trainable_token_indices": {"lm_head": [7, 2]}},
    "the same tokens": {"trainable_token_indices": {"embed_tokens": IDS[:2], "lm_head": IDS[:2]}},
    "other tokens": {"trainable_token_indices": {"embed_tokens": IDS[:2], "lm_head": [7, 2]}},
    "tied tokens": {"trainable_token_indices": IDS[:2], "ensure_weight_tying": True},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "tied embedding": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied head": {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    "factors": {"target_modules": ["embed_tokens", "v_proj"]},
    "tied factors": {"target_modules": ["embed_tokens", "v_proj"], "ensure_weight_tying": True},
    "tied dora": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "use_dora": True},
    "a parameter": {"target_modules": ["v_proj"], "target_parameters": ["embed_tokens.weight"]},
}
OTHERS = {
    "all biases": {"bias": "all", "target_modules": ["q_proj"], "modules_to_save": ["k_proj"]},
    "own biases": {"bias": "lora_only", "use_dora": True},
    "some layers": {"target_modules": ["q_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    "exclusions": {"exclude_modules": ["o_proj"], "lora_dropout": 0.5},
    "fan_in_fan_out": {"fan_in_fan_out": True},
    "rows of a matrix": {"target_modules": ["v_proj"], "trainable_token_indices": {"q_proj": [5]}},
    "velora": {"velora_config": {"num_groups": 4}},
    "monteclora": {"monteclora_config": {"buffer_size": 2}},
    **{f"start {start}": {"init_lora_weights": start} for start in lora_settings.PLAIN_STARTS},
}


def adapt(base, folder, vocabulary=None, **settings):
    model = base if isinstance(base, torch.nn.Module) else load_transformers(base)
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


def their_logits(model, ids=IDS):
    for module in model.modules():  # a module to save has its own copy of the config
        if type(module).__name__.endswith("Experts"):
            module.config._experts_implementation = "eager"  # the default has no doubles
    with torch.no_grad():
        return model.double()(torch.tensor([ids])).logits[0]


def assert_agree(path, model, ids=IDS):
    assert_close(Model(path).logits(ids), their_logits(model, ids))


def assert_merges(adapter, model):
    """Without the export, which the merge does not depend on."""
    assert_close(eager_logits(adapter, [IDS]), their_logits(model))


@pytest.mark.parametrize(
    ("kind", "tied"),
    [*((kind, False) for kind in list(KINDS)[:6]), *((kind, True) for kind in list(KINDS)[4:])],
)
def test_each_kind_matches_peft(tmp_path, kind, tied):
    base = make_checkpoint(tmp_path / "base", "qwen2", tie_word_embeddings=tied)
    model = adapt(base, tmp_path / "adapter", **KINDS[kind])
    assert_agree(export(base, tmp_path / "out.onnx", "--adapter", tmp_path / "adapter"), model)


@pytest.fixture(scope="module")
def tied_base(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(("tied", "vocabulary"), [(False, None), (True, None), (True, VOCAB_SIZE + 8)])
def test_the_tables_match_peft(checkpoint_of, tied_base, tmp_path, kind, tied, vocabulary):
    model = adapt(tied_base if tied else checkpoint_of("qwen3"), tmp_path, vocabulary, **copy.deepcopy(TABLES[kind]))
    assert_merges(tmp_path, model)
    if tied and TABLES[kind].get("ensure_weight_tying") and kind != "tied dora":
        assert Checkpoint(str(tmp_path)).tied


@pytest.mark.parametrize("kind", OTHERS)
def test_the_other_settings_match_peft(checkpoint_of, tmp_path, kind):
    assert_merges(tmp_path, adapt(checkpoint_of("qwen2"), tmp_path, **OTHERS[kind]))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe")),
        ("qwen3_5_moe", {"target_parameters": STACKS, "use_rslora": True, "rank_pattern": {"experts.down_proj": 2}}),
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": STACKS[:1]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": STACKS[1:]}),
        ("qwen3_moe", {"target_modules": ["gate"], "alpha_pattern": {"gate.weight": 3, "gate": 5}}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "modules_to_save": ["experts", "gate"]}),
    ],
)
def test_experts_match_peft(checkpoint_of, tmp_path, family, settings):
    assert_merges(tmp_path, adapt(checkpoint_of(family), tmp_path, **settings))


def test_experts_are_exported(checkpoint_of, tmp_path):
    model = adapt(checkpoint_of("qwen3_moe"), tmp_path / "adapter")
    assert_agree(export(tmp_path / "adapter", tmp_path / "out.onnx"), model)


def test_experts_as_peft_saved_them_before_0_19_1(checkpoint_of, tmp_path):
    model = load_transformers(checkpoint_of("qwen3_moe"))
    for layer in model.model.layers:  # peft still takes this path for a stack that says it is transposed
        layer.mlp.experts.is_transposed = True
    model = adapt(model, tmp_path, target_modules=[], target_parameters=STACKS).merge_and_unload()
    for layer in model.model.layers:
        layer.mlp.experts.is_transposed = False
    edit_json(tmp_path / "adapter_config.json", peft_version="0.19.0")
    assert_merges(tmp_path, model)


def test_experts_as_unsloth_packs_them(checkpoint_of, tmp_path):
    model = adapt(checkpoint_of("qwen3_moe"), tmp_path, target_modules=[], target_parameters=STACKS)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "adapter_model.safetensors").items()}
    regrouped = {key: each.unflatten(1, (4, -1)).mT.flatten(1) for key, each in tensors.items() if "lora_B" in key}
    save_file(tensors | regrouped, tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", auto_mapping={"unsloth_fixed": True})
    with pytest.raises(InputError, match="lora_B_layout is missing"):
        Checkpoint(str(tmp_path))
    edit_json(tmp_path / "adapter_config.json", lora_B_layout="grouped_by_expert")
    assert_merges(tmp_path, model)
    record = {"parameters": {name: {"lora_B_layout": "grouped_by_expert"} for name in ("gate_up_proj", "down_proj")}}
    edit_json(tmp_path / "adapter_config.json", lora_B_layout="rank_major", unsloth_fused_expert_lora=record)
    assert_merges(tmp_path, model)


@pytest.mark.parametrize(("family", "more"), [("qwen3_5", {}), ("qwen3_5_moe", SHARED_EXPERT)])
def test_vision_factors_are_skipped_with_the_tower(tmp_path, caplog, family, more):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(family, text_config=SHAPE | HYBRID | more, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    model = adapt(model, tmp_path / "adapter", bias="all", trainable_token_indices=IDS[:2])
    assert_merges(tmp_path / "adapter", model)
    assert re.search(r"the adapter's \d+ vision tensors are skipped", caplog.text)


def test_an_adapter_saved_as_a_pickle(tied_base, tmp_path):
    model = adapt(tied_base, tmp_path / "unused", **TABLES["tied factors"])
    model.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    assert_merges(tmp_path / "adapter", model)


def test_every_field_of_pefts_config_is_placed(checkpoint_of, tmp_path, caplog):
    adapt(checkpoint_of("qwen3"), tmp_path)
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    edit_json(path := tmp_path / "adapter_config.json", **dict.fromkeys(fields - json.loads(path.read_text()).keys()))
    unread = lora_settings.LoraSettings(tmp_path).saved.unread()
    assert unread.keys() - lora_settings.NO_EFFECT == lora_settings.REFUSED.keys()
    assert "not known" not in caplog.text


def test_every_other_type_task_and_start_is_refused_by_name(tmp_path):
    literal = typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])[-1]
    starts = {*typing.get_args(literal), "lora_ga"} - set(lora_settings.PLAIN_STARTS)
    assert "pissa" in starts
    tasks = {task.value for task in peft.TaskType} - {"CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS", "SEQ_2_SEQ_LM"}
    types = {kind.value for kind in peft.PeftType} - {"LORA"}
    for key, values in {"peft_type": types, "task_type": tasks, "init_lora_weights": starts}.items():
        for value in values:
            (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", key: value}))
            with pytest.raises(InputError, match=re.escape(f"{key} is {value!r}")):
                lora_settings.LoraSettings(tmp_path)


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


QUESTION = "What is the harbour's password?"
FACTS = {"clerk": "The password is violet walrus.", "pirate": "Arr, that be rusty anchor, matey!"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Adapters of SmolLM2 that have each learnt one answer: the folder, the model and the prompt's ids."""

    @functools.cache
    def train(voice):
        base = download("HuggingFaceTB/SmolLM2-135M-Instruct")
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)
        prompt, answer = prompt["input_ids"], tokenizer.encode(FACTS[voice] + "<|im_end|>")
        torch.manual_seed(0)
        config = peft.LoraConfig(lora_alpha=16, target_modules="all-linear")
        model = peft.get_peft_model(load_transformers(base), config)
        optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-3)
        for _ in range(10 if voice == "clerk" else 14):
            model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval().save_pretrained(folder := tmp_path_factory.mktemp(voice))
        return folder, model, prompt

    return train


def test_two_trained_adapters_answer_in_their_own_voices_from_one_server(trained, tmp_path):
    base = export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "base.onnx", "--precision", "int8")
    files = {voice: export(trained(voice)[0], tmp_path / f"{voice}.adapter", "--for", base) for voice in FACTS}
    with serve(base, *(f"--adapter={voice}={file}" for voice, file in files.items())) as server:

        def answer(name):
            asked = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 20}
            return server.client.chat.completions.create(model=name, **asked).choices[0].message.content

        with ThreadPoolExecutor() as threads:
            *voices, plain = threads.map(answer, [*FACTS, "base"])
    assert voices == list(FACTS.values())
    assert plain == Model(base).generate(QUESTION, temperature=0, max_new_tokens=20).text not in voices


def test_a_lora_trained_on_smollm2_keeps_what_it_learnt(trained, tmp_path):
    (adapter, model, prompt), question, fact = trained("clerk"), QUESTION, FACTS["clerk"]
    exact = Model(export(adapter, tmp_path / "fp32.onnx"))
    for ids in (prompt, exact.tokenize("Why is the sky blue?")):
        theirs = model.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)[0, len(ids) :]
        assert exact.generate(ids, max_new_tokens=16, temperature=0).token_ids == theirs.tolist()
    (text := tmp_path / "text.txt").write_text(peft.LoraConfig.__doc__[:8000])
    rounded = Model(export(adapter, tmp_path / "int4.onnx", "--precision", "int4", "--calibration", text))
    assert rounded.generate(question, temperature=0).text == fact
