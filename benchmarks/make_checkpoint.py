"""Write a checkpoint of a published Qwen shape with random weights. Speed does not depend on the values."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from qwen_export.model.mtp import head_config
from qwen_export.model.table import layer_table
from qwen_export.read.config import read_config
from qwen_export.read.mtp import mtp_shapes
from qwen_export.read.tower import tower_shapes
from qwen_export.read.vision_config import read_vision

QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "max_position_embeddings": 32768}
QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "max_position_embeddings": 40960}
QWEN3 |= {"head_dim": 128}
MOE = QWEN3 | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True}
MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
HYBRID = {"model_type": "qwen3_5_text", "max_position_embeddings": 262144, "head_dim": 256}
HYBRID |= {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6, "full_attention_interval": 4}
HYBRID |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_conv_kernel_dim": 4}
HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
HYBRID["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
HYBRID["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "qwen2.5-0.5b": (QWEN2, (896, 4864, 24, 14, 2), 151936, True),
    "qwen2.5-1.5b": (QWEN2, (1536, 8960, 28, 12, 2), 151936, True),
    "qwen2.5-7b": (QWEN2, (3584, 18944, 28, 28, 4), 152064, False),
    "qwen2.5-7b-4-layers": (QWEN2, (3584, 18944, 4, 28, 4), 152064, False),
    "qwen3-0.6b": (QWEN3, (1024, 3072, 28, 16, 8), 151936, True),
    "qwen3-30b-a3b-8-layers": (MOE, (2048, 6144, 8, 32, 4), 151936, False),
    "qwen3.5-0.8b": (HYBRID, (1024, 3584, 24, 8, 2), 248320, True),
}
TOWER = {"model_type": "qwen3_5_vision", "depth": 12, "hidden_size": 768, "num_heads": 12, "intermediate_size": 3072}
TOWER |= {"out_hidden_size": 1024, "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
TOWER |= {"num_position_embeddings": 2304}
# Those of Qwen3's tokenizer, which stands in for Qwen3.5's.
VISION_IDS = {"vision_start_token_id": 151652, "vision_end_token_id": 151653, "image_token_id": 151655}
PROCESSOR = {"patch_size": 16, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PROCESSOR |= {"size": {"shortest_edge": 65536, "longest_edge": 2**24}}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHARD_BYTES = 3 * 2**30


def tensor_shapes(folder):
    config = read_config(folder / "config.json")
    prefix = "model.language_model" if config.delta_net else "model"
    yield f"{prefix}.embed_tokens.weight", (config.vocab_size, config.hidden_size)
    for layer in range(config.layers):
        for entry in layer_table(config, layer).values():
            yield from ((f"{prefix}.layers.{layer}.{name}", shape) for name, shape in entry.parts.items())
    yield f"{prefix}.norm.weight", (config.hidden_size,)
    if not config.tied:
        yield "lm_head.weight", (config.vocab_size, config.hidden_size)
    if config.delta_net:
        yield from ((f"mtp.{name}", shape) for name, shape in mtp_shapes(head_config(config)).items())
        tower = tower_shapes(read_vision([folder], config), config.hidden_size)
        yield from ((f"model.visual.{name}", shape) for name, shape in tower.items())


def random_tensor(name, dims, hybrid):
    stores_less_1 = hybrid and "linear_attn" not in name and "visual" not in name
    is_gain = "norm" in name and name.endswith("weight") and not stores_less_1
    return torch.empty(dims).normal_(-2 if "A_log" in name else is_gain, 0.5 if "conv1d" in name else 0.02).bfloat16()


def write_checkpoint(shape, folder, tokenizer):
    family, sizes, vocabulary, tied = SHAPES[shape]
    config = family | dict(zip(SIZES, sizes, strict=True))
    config |= {"vocab_size": vocabulary, "tie_word_embeddings": tied, "rms_norm_eps": 1e-6}
    config |= {"hidden_act": "silu", "torch_dtype": "bfloat16", "bos_token_id": 151643, "eos_token_id": 151645}
    if family is HYBRID:
        outer = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
        config = outer | VISION_IDS | {"text_config": config, "vision_config": TOWER, "tie_word_embeddings": tied}
    else:
        config["rope_theta"] = 1e6
    qwen3 = family is not QWEN2
    sampling = {"temperature": 0.6, "top_p": 0.95} if qwen3 else {"temperature": 0.7, "top_p": 0.8}
    sampling |= {"do_sample": True, "top_k": 20, "repetition_penalty": 1.0 if qwen3 else 1.1}
    sampling |= {"bos_token_id": 151643, "pad_token_id": 151643, "eos_token_id": [151645, 151643]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text(json.dumps(sampling, indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / name, folder / name)
    if family is HYBRID:
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
        (folder / "chat_template.jinja").write_text(TEMPLATE)

    shards, size = [[]], 0
    for name, dims in tensor_shapes(folder):
        if size > SHARD_BYTES:
            shards, size = [*shards, []], 0
        shards[-1].append((name, dims))
        size += 2 * torch.Size(dims).numel()
    torch.manual_seed(0)
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        tensors = {name: random_tensor(name, dims, family is HYBRID) for name, dims in shard}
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
