"""Write a checkpoint of a published Qwen shape with random weights. Speed does not depend on the values."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "max_position_embeddings": 32768}
QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "max_position_embeddings": 40960}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "qwen2.5-0.5b": (QWEN2, (896, 4864, 24, 14, 2), 151936, True),
    "qwen2.5-1.5b": (QWEN2, (1536, 8960, 28, 12, 2), 151936, True),
    "qwen2.5-7b": (QWEN2, (3584, 18944, 28, 28, 4), 152064, False),
    "qwen3-0.6b": (QWEN3 | {"head_dim": 128}, (1024, 3072, 28, 16, 8), 151936, True),
}
SHARD_BYTES = 3 * 2**30


def tensor_shapes(config):
    hidden, inner, layers, heads, kv_heads = (config[name] for name in SIZES)
    head_dim, qwen3 = config.get("head_dim", hidden // heads), config["model_type"] == "qwen3"
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            yield f"{prefix}.self_attn.{name}_proj.weight", (count * head_dim, hidden)
            if not qwen3:
                yield f"{prefix}.self_attn.{name}_proj.bias", (count * head_dim,)
            elif name != "v":
                yield f"{prefix}.self_attn.{name}_norm.weight", (head_dim,)
        yield f"{prefix}.self_attn.o_proj.weight", (hidden, heads * head_dim)
        yield f"{prefix}.mlp.gate_proj.weight", (inner, hidden)
        yield f"{prefix}.mlp.up_proj.weight", (inner, hidden)
        yield f"{prefix}.mlp.down_proj.weight", (hidden, inner)
        yield f"{prefix}.input_layernorm.weight", (hidden,)
        yield f"{prefix}.post_attention_layernorm.weight", (hidden,)
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], hidden)


def write_checkpoint(shape, folder, tokenizer):
    family, sizes, vocabulary, tied = SHAPES[shape]
    config = family | dict(zip(SIZES, sizes, strict=True))
    config |= {"vocab_size": vocabulary, "tie_word_embeddings": tied, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
    config |= {"hidden_act": "silu", "torch_dtype": "bfloat16", "bos_token_id": 151643, "eos_token_id": 151645}
    qwen3 = config["model_type"] == "qwen3"
    sampling = {"temperature": 0.6, "top_p": 0.95} if qwen3 else {"temperature": 0.7, "top_p": 0.8}
    sampling |= {"do_sample": True, "top_k": 20, "repetition_penalty": 1.0 if qwen3 else 1.1}
    sampling |= {"bos_token_id": 151643, "pad_token_id": 151643, "eos_token_id": [151645, 151643]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text(json.dumps(sampling, indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / name, folder / name)

    shards, size = [[]], 0
    for name, dims in tensor_shapes(config):
        if size > SHARD_BYTES:
            shards, size = [*shards, []], 0
        shards[-1].append((name, dims))
        size += 2 * torch.Size(dims).numel()
    torch.manual_seed(0)
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        tensors = {name: torch.empty(dims).normal_(float("norm" in name), 0.02).bfloat16() for name, dims in shard}
        if qwen3:  # the published file stores its tied head too
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    if len(shards) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a folder with Qwen's tokenizer files")
    arguments = parser.parse_args()
    write_checkpoint(arguments.shape, arguments.folder, arguments.tokenizer)
