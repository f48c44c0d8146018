"""Tiny random checkpoints, written and run by transformers: the independent second implementation."""

import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from qwen_export.cli import main as export_main
from qwen_export.verify.probe import feed
from qwen_runtime import Model
from qwen_runtime.format import contract
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.stock.runner import StockRunner

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

FAMILIES = ["qwen2", "qwen3", "llama"]
VOCAB_SIZE = 320
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END_OF_TEXT, TURN_START, TURN_END = 256, 257, 258
TOKENIZER_SIZE = 256 + len(SPECIAL) + len(MARKERS)
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": TURN_END,
}

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 48}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 64,
    # A first token's output is its value times a random q · k, and a norm with no floor would magnify its rounding.
    "rms_norm_eps": 1e-3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
NEWER_FAMILIES = {
    "qwen2_moe": SHARED_EXPERT | {"mlp_only_layers": [0]},
    "qwen3_moe": EXPERTS,
    "qwen3_next": HYBRID | SHARED_EXPERT,
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID | SHARED_EXPERT,
}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(MARKERS)
    return tokenizer


def make_checkpoint(folder, family="qwen3", dtype=torch.float32, shard_size="1GB", **overrides):
    kind = f"{family}_text" if family.startswith("qwen3_5") else family
    config = transformers.AutoConfig.for_model(kind, **(SHAPE | NEWER_FAMILIES.get(family, {}) | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        # Ones and zeros would hide a skipped norm or bias.
        is_gain = "norm" in name and (not hasattr(config, "linear_num_key_heads") or "linear_attn" in name)
        mean = -2 if "A_log" in name else is_gain  # a state that fades slowly
        parameter.data.normal_(mean, 0.5 if "conv1d" in name else 0.2 if parameter.dim() == 1 else 0.1)
    if family == "qwen3_5_moe":
        # Else its layers drown the embedding, and one changed choice of expert can take an export to the gate's limit.
        model.get_input_embeddings().weight.data *= 4
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    edit_json(folder / "generation_config.json", do_sample=False)  # or a family's published settings would apply
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in drop} | changes, indent=2))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors) or tensors, path, {"format": "pt"})


def load_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def transformers_logits(folder, ids):
    with torch.no_grad():
        return load_transformers(folder)(torch.tensor([ids])).logits[0].numpy()


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def export(source, out, *flags):
    assert export_main([str(source), str(out), *map(str, flags)]) == 0
    return out


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def growing_cache_logits(path, chunks):
    """A simple host: stock ONNX Runtime, with each present fed back as the next past."""
    metadata = read_metadata(path)
    session = onnxruntime.InferenceSession(path.read_bytes() if not metadata.data_file else str(path))
    past = [np.zeros((1, *shape), metadata.cache_type) for shape in metadata.past_shapes(0)]
    total, rows = 0, []
    for chunk in chunks:
        total += len(chunk)
        feeds = dict(zip(contract.past_names(metadata.layers, metadata.recurrent_layers), past, strict=True))
        feeds["input_ids"], feeds["attention_mask"] = np.array([chunk]), np.ones((1, total), np.int64)
        logits, *past = session.run(None, feeds | {"num_logits_to_keep": np.array(len(chunk))})
        assert past[-1].shape[2] == total
        rows.append(logits[0])
    return np.concatenate(rows)


def cut(ids, size):
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def data_file(name):
    if "QWEN_ONNX_TEST_DATA" not in os.environ:
        pytest.skip("QWEN_ONNX_TEST_DATA does not name a folder with Qwen's tokenizer")
    return Path(os.environ["QWEN_ONNX_TEST_DATA"]) / name


def stock_runner(path, capacity=64):
    """With one slot."""
    runner = StockRunner(path, read_metadata(path), Loading())
    runner.store.reserve(1, capacity)
    return runner


def shared_cache_logits(path, chunks, capacity=64):
    session = stock_runner(path, capacity).session
    starts = np.cumsum([0, *map(len, chunks)]).tolist()
    return np.concatenate(
        [
            session.forward(0, [chunk], [start], len(chunk))[0].copy()
            for chunk, start in zip(chunks, starts, strict=False)
        ]
    )


def chunked_logits(path, ids, size, **loading):
    """On the runtime's runner, `size` tokens a step."""
    runner = Model(path, **loading)._loaded.engine.runner
    claim = runner.cache.open(ids, len(ids))
    return np.concatenate([feed(runner, {claim: chunk})[0] for chunk in cut(ids, size)])
