import random
import struct

import numpy as np
import pytest

from ggufs import write_gguf
from qwen_export.read.assets import read_assets
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.tensors import VISION
from qwen_runtime import InputError


def read(path, **options):
    checkpoint = Checkpoint(str(path), **options)
    return list(checkpoint.stages()), read_assets(checkpoint.folder, checkpoint.config)


def test_what_is_not_understood_is_refused_by_name(checkpoint_of, tmp_path):
    def refused(words, *arguments, **more):
        with pytest.raises(InputError, match=rf"in\.gguf.*{words}"):
            read(write_gguf(tmp_path / "in.gguf", checkpoint_of("qwen3"), *arguments, **more))

    for key, value in [
        ("tokenizer.ggml.model", "llama"),
        ("tokenizer.ggml.pre", "tekken"),
        ("tokenizer.ggml.pre", None),
        ("tokenizer.ggml.normalizer.lowercase", True),
        ("tokenizer.ggml.add_bos_token", True),
        ("tokenizer.ggml.eos_token_id", 9999),
        ("prism.hadamard.version", 1),
        ("qwen3.attention.sliding_window", 128),
        ("qwen3.attention.causal", False),
        ("qwen3.attention.head_count_kv", [2, 1]),
        ("qwen3.rope.scaling.type", "longrope"),
        ("qwen3.pooling_type", 2),
        ("qwen3.block_count", 2**30),
        ("qwen3.embedding_length", None),
    ]:
        refused(key.removeprefix("qwen3."), {key: value})
    refused("general.architecture is 'gemma3'", architecture="gemma3")
    refused("ollama's own layout", {"qwen3.vision.block_count": 2})
    refused("vocabulary is damaged", {"tokenizer.ggml.merges": ["a c"]})
    refused("ffn_.*has shape", {"qwen3.feed_forward_length": 64})
    refused("unexpected: blk.0.attn_sinks", **{"blk.0.attn_sinks": np.zeros(4, np.float32)})
    refused("rope_freqs are not those of Llama 3", **{"rope_freqs.weight": np.arange(1, 9, dtype=np.float32)})
    with pytest.raises(InputError, match="holds no vision tower"):
        read(write_gguf(tmp_path / "in.gguf", checkpoint_of("qwen3")), kept=[VISION])


def test_settings_as_real_files_have_them(checkpoint_of, tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_context_length": 512, "yarn_attn_factor": 0.8782}
    changes = {f"qwen3.rope.scaling.{key}": value for key, value in yarn.items()} | {"general.sampling.top_k": 20}
    changes |= {"qwen3.expert_shared_feed_forward_length": 0, "tokenizer.ggml.padding_token_id": 0}
    path = write_gguf(tmp_path / "in.gguf", checkpoint_of("qwen3"), changes)
    _, metadata = read(path)
    assert Checkpoint(str(path)).config.rope.amplitude == pytest.approx(1.1386, abs=1e-4)
    assert metadata.sampling == {"top_k": 20, "temperature": 1} and "pad_token" not in metadata.special_tokens


def test_a_cut_file_and_sizes_that_cannot_be(checkpoint_of, tmp_path):
    whole, path = write_gguf(tmp_path / "whole", checkpoint_of("qwen3")).read_bytes(), tmp_path / "in.gguf"
    tokens, name = whole.index(b"ggml.tokens") + 19, b"blk.0.attn_q.weight"
    shape = whole.index(name) + len(name) + 4
    places = [8, 16, 24, tokens, tokens + 8, shape, shape + 20]  # counts, lengths, a dimension and an offset
    changed = [whole[:at] + struct.pack("<Q", size) + whole[at + 8 :] for at in places for size in (2**20, 2**63 + 1)]
    for content in [*changed, *(whole[:size] for size in (4, 30, 3000, len(whole) - 1))]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"in\.gguf: .*(cut short or damaged|type that is not known)"):
            read(path)


def test_a_damaged_header_is_read_or_refused(checkpoint_of, tmp_path):
    whole, path = write_gguf(tmp_path / "whole", checkpoint_of("qwen3")).read_bytes(), tmp_path / "in.gguf"
    places = [*range(whole.index(b"ggml.tokens") + 40), *range(whole.index(b"ggml.merges"), whole.index(b"blk.1."))]
    refusals = 0
    for seed in range(60):
        content, chance = bytearray(whole), random.Random(seed)
        content[chance.choice(places)] = chance.randrange(256)
        path.write_bytes(content)
        try:
            read(path)
        except InputError:
            refusals += 1
    assert refusals > 40
