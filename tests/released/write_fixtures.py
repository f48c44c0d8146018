"""Write one format version's archive. Run it with the packages of the commit that released the format:

PYTHONPATH=OLD/export:OLD/runtime:OLD/tests python tests/released/write_fixtures.py tests/released/format1.zip

format1.zip is from f9f8d4e, format2.zip from f7da032, and format4.zip, which also has format 3, from fbdd918.
"""

import shutil
import sys
import tempfile
from itertools import count
from pathlib import Path

import numpy as np
from tokenizers import processors

from checkpoints import (
    END_OF_TEXT,
    TOKENIZER_SIZE,
    byte_tokenizer,
    edit_json,
    edit_tensors,
    export,
    make_checkpoint,
    some_ids,
)
from qwen_runtime import Model

SHAPE = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 32, "tie_word_embeddings": True}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
FORMAT1 = {
    "fp32.onnx": ("qwen3",),
    "int8.onnx": ("qwen2", "--precision", "int8"),
    "int4.onnx": ("qwen3", "--precision", "int4"),
    "portable.onnx": ("qwen2", "--precision", "int8", "--graph", "portable"),
    "single.onnx": ("llama", "--precision", "int4", "--no-calibration", "--single-file"),
    "hub": ("qwen2", "--precision", "int8", "--layout", "hub"),
}
FORMAT2 = {
    "hybrid": ("qwen3_5", "--precision", "int8"),
    "experts": ("qwen2_moe", "--precision", "int8"),
    "int5": ("qwen3", "--precision", "int5"),
    "single": ("qwen2", "--precision", "int4", "--single-file"),
    "embedder": ("qwen3", "--precision", "int8", "--task", "embed"),
    "reranker": ("qwen3", "--precision", "int8"),
}
QUERY, TEXTS = "Why is the sky blue?", ["Air scatters short waves.", "北京", "a"]
LEAST_MARGIN = 0.1  # between the two best logits, so that another processor's rounding picks the same tokens


def answers(model):
    for seed in count():
        prompt = some_ids(4, seed)
        tokens = model.generate(prompt, max_new_tokens=5, temperature=0, ignore_eos=True).token_ids
        logits = model.logits(prompt + tokens[:-1])
        ranked = np.sort(logits[len(prompt) - 1 :, :TOKENIZER_SIZE])
        if (ranked[:, -1] - ranked[:, -2]).min() > LEAST_MARGIN:
            return {"prompt": prompt, "tokens": tokens, "logits": logits}


def write_format1(work, exports):
    for name, (family, *flags) in FORMAT1.items():
        path = export(make_checkpoint(work / name, family, **SHAPE), exports / name, *flags)
        np.savez(path.with_suffix(".npz"), **answers(Model(path)))


def write_format2(work, exports):
    for name, (family, *flags) in FORMAT2.items():
        checkpoint = make_checkpoint(work / name, family, **SHAPE)
        if name in RETRIEVAL:
            RETRIEVAL[name](checkpoint)
        path = export(checkpoint, exports / f"{name}.onnx", *flags)
        for kernels in ("native", "stock"):
            model = Model(path, kernels=kernels)
            found = retrieval_answers(model) if name in RETRIEVAL else answers(model)
            np.savez(exports / f"{name}-{kernels}.npz", **found)


def write_format4(work, exports):
    # The first two releases have none of these helpers.
    from released_parts import adapted_score, image_logprobs, mtp_logits

    from export.read.test_saved_modules import DEFAULT, MESSAGES, SETTINGS, TRANSFORMER, list_modules
    from mtp_heads import make_mtp_checkpoint
    from runtime.test_loaded_adapters import make_adapter
    from seeing import make_seeing_checkpoint

    base = make_checkpoint(work / "base", "qwen3", **SHAPE)
    compact = export(base, exports / "compact.onnx", "--precision", "int5", "--compact")
    np.savez(exports / "compact.npz", **answers(Model(compact)))
    adapter = export(make_adapter(work / "lora", base), exports / "compact.adapter", "--for", compact)
    np.savez(exports / "adapter.npz", score=adapted_score(compact, adapter))

    int8 = ("--precision", "int8")
    tower = export(make_seeing_checkpoint(work / "tower", "qwen3_vl"), exports / "tower.onnx", *int8, "--images")
    np.savez(exports / "tower.npz", **{each: image_logprobs(tower, each) for each in ("native", "stock")})
    head = export(make_mtp_checkpoint(work / "mtp", "qwen3_5"), exports / "mtp.onnx", *int8, "--mtp")
    np.savez(exports / "mtp.npz", drafted=mtp_logits(head), **answers(Model(head)))

    folder = list_modules(make_checkpoint(work / "embedder", **SHAPE), Pooling={"pooling_mode": "lasttoken"})
    edit_json(folder / TRANSFORMER, **MESSAGES)
    edit_json(folder / SETTINGS, truncate_dim=8, **DEFAULT)
    embedder = export(folder, exports / "embedder.onnx", *int8)
    for kernels in ("native", "stock"):
        np.savez(exports / f"embedder-{kernels}.npz", **retrieval_answers(Model(embedder, kernels=kernels)))


def retrieval_answers(model):
    if model.info.task == "embed":
        return {"query": QUERY, "texts": TEXTS, "vectors": [*model.embed([QUERY], "Find it"), *model.embed(TEXTS)]}
    return {"query": QUERY, "texts": TEXTS, "scores": model.rerank(QUERY, TEXTS)}


def make_embedder(folder):
    tokenizer, ending = byte_tokenizer(), [("<|endoftext|>", END_OF_TEXT)]
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=ending)
    tokenizer.save(str(folder / "tokenizer.json"))


def make_reranker(folder):
    edit_json(folder / "config.json", architectures=["Qwen3ForSequenceClassification"], id2label={"0": "yes"})
    edit_tensors(folder, lambda tensors: tensors | {"score.weight": 3 * tensors["model.embed_tokens.weight"][:1]})


RETRIEVAL = {"embedder": make_embedder, "reranker": make_reranker}

if __name__ == "__main__":
    archive = Path(sys.argv[1]).with_suffix("")
    with tempfile.TemporaryDirectory() as work:
        writers = {"format1": write_format1, "format2": write_format2, "format4": write_format4}
        writers[archive.name](Path(work), Path(work, "exports"))
        shutil.make_archive(archive, "zip", Path(work, "exports"))
