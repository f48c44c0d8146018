"""Tiny checkpoints with a vision tower, pictures, and what transformers makes of them."""

import base64
import functools
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from checkpoints import NEWER_FAMILIES, SHAPE, TOKENIZER_SIZE, byte_tokenizer, edit_json, edit_tensors

VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
START, END, PAD = range(TOKENIZER_SIZE, TOKENIZER_SIZE + 3)
TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
TOWER |= {"num_position_embeddings": 25}
PROCESSOR = {"patch_size": 16, "image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.6, 0.4]}
PROCESSOR |= {"size": {"shortest_edge": 64 * 64, "longest_edge": 2**24}}
# Like Qwen's, it takes a content of parts, and shows a tool's result as a user's turn.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('a system message must be first') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_seeing_checkpoint(folder, family, **overrides):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = SHAPE | NEWER_FAMILIES.get(family, {"num_hidden_layers": 3}) | {"rope_parameters": rope} | overrides
    tower = TOWER | ({"deepstack_visual_indexes": [0, 1]} if family == "qwen3_vl" else {})
    ids = {"image_token_id": PAD, "vision_start_token_id": START, "vision_end_token_id": END, "video_token_id": 300}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower, **ids)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        stores_less_1 = family != "qwen3_vl" and "visual" not in name and "linear_attn" not in name
        is_gain = "norm" in name and name.endswith("weight") and not stores_less_1
        spread = 0.03 if "patch_embed" in name else 0.5 if "conv1d" in name or "pos_embed" in name else 0.1
        parameter.data.normal_(-2 if "A_log" in name else is_gain, 0.2 if parameter.dim() == 1 else spread)
    model.get_input_embeddings().weight.data *= 4
    model.save_pretrained(folder)
    edit_json(folder / "generation_config.json", do_sample=False)
    transformers.Qwen2VLImageProcessorPil(**PROCESSOR).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(VISION_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def picture(height, width, seed=0):
    """Smooth enough to survive a resize."""
    coarse = np.random.default_rng(seed).integers(256, size=(height // 8 + 1, width // 8 + 1, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def user(*parts):
    kinds = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return {"role": "user", "content": kinds}


@functools.cache
def oracle(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def processed(folder, images):
    return transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")


def transformers_inputs(folder, messages):
    """As its processor makes them. That class itself needs torchvision, for video."""
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    inputs = processed(folder, [part["image"] for part in parts if "image" in part])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    first, *rest = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split(
        "<|image_pad|>"
    )
    counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
    ids = tokenizer(text, return_tensors="pt").input_ids
    is_image = ids == tokenizer.convert_tokens_to_ids("<|image_pad|>")
    return {**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": is_image.long()}


def transformers_answer(folder, messages, count):
    """The prompt's ids, greedy tokens from its own cached decoding, and the logits that gave each."""
    inputs = transformers_inputs(folder, messages)
    asked = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "repetition_penalty": 1}
    unsampled = range(len(transformers.AutoTokenizer.from_pretrained(folder)), oracle(folder).lm_head.out_features)
    done = oracle(folder).generate(
        **inputs, **asked, suppress_tokens=list(unsampled), return_dict_in_generate=True, output_logits=True
    )
    return inputs["input_ids"][0].tolist(), done.sequences[0, -count:].tolist(), torch.cat(done.logits).numpy()


def make_trained_tower_checkpoint(folder, released):
    """The SigLIP of SmolVLM-256M, from its file, in Qwen3.5's layout. The merger and the text model stay random."""
    sizes = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
    make_seeing_checkpoint(folder, "qwen3_5")
    config = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=config | sizes | {"num_position_embeddings": 1024})
    edit_json(folder / "preprocessor_config.json", image_mean=[0.5] * 3, image_std=[0.5] * 3)
    theirs = {name.removeprefix("model.vision_model."): each for name, each in load_file(released).items()}
    frames = theirs["embeddings.patch_embedding.weight"][:, :, None].repeat(1, 1, 2, 1, 1) / 2
    tower = {"patch_embed.proj.weight": frames, "patch_embed.proj.bias": theirs["embeddings.patch_embedding.bias"]}
    tower["pos_embed.weight"] = theirs["embeddings.position_embedding.weight"]
    modules = {"norm1": "layer_norm1", "norm2": "layer_norm2", "attn.proj": "self_attn.out_proj"}
    modules |= {"mlp.linear_fc1": "mlp.fc1", "mlp.linear_fc2": "mlp.fc2"}
    torch.manual_seed(0)
    for part in ("weight", "bias"):
        tower[f"merger.norm.{part}"] = theirs[f"post_layernorm.{part}"]
        for name, rows in (("linear_fc1", 3072), ("linear_fc2", 64)):
            tower[f"merger.{name}.{part}"] = (torch.randn((rows, 3072) if part == "weight" else rows) / 55).bfloat16()
        for n in range(12):
            tower |= {
                f"blocks.{n}.{own}.{part}": theirs[f"encoder.layers.{n}.{modules[own]}.{part}"] for own in modules
            }
            qkv = [theirs[f"encoder.layers.{n}.self_attn.{letter}_proj.{part}"] for letter in "qkv"]
            tower[f"blocks.{n}.attn.qkv.{part}"] = torch.cat(qkv)
    edit_tensors(folder, lambda tensors: tensors | {f"model.visual.{name}": each for name, each in tower.items()})
    return folder
