"""A tiny GGUF, for refusals. tests/interop has those that llama.cpp writes."""

import gguf
from safetensors.numpy import load_file

from checkpoints import SPECIAL, TEMPLATE, TURN_END, byte_tokenizer

SETTINGS = {"block_count": 2, "context_length": 2048, "embedding_length": 64, "feed_forward_length": 96}
SETTINGS |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6}


def write_gguf(path, checkpoint, changes=(), architecture="qwen3", **more_tensors):
    """Of the tiny Qwen3 checkpoint. A change to None leaves a key out."""
    tokens = [*sorted(vocabulary := byte_tokenizer().get_vocab(), key=vocabulary.get), "ab"]
    kinds = [3 if token in SPECIAL else 4 if len(token) > 2 else 1 for token in tokens]
    tokenizer = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": kinds, "merges": ["a b"]}
    values = {f"{architecture}.{key}": value for key, value in SETTINGS.items()}
    values |= {f"tokenizer.ggml.{key}": value for key, value in (tokenizer | {"eos_token_id": TURN_END}).items()}
    writer, names = gguf.GGUFWriter(path, architecture), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    for key, value in (values | {"tokenizer.chat_template": TEMPLATE} | dict(changes)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {
        names.get_name(name, [".weight"]): each for name, each in load_file(checkpoint / "model.safetensors").items()
    }
    for name, tensor in (tensors | more_tensors).items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
