"""Write one format version's archive. Run it with the packages of the commit that released the format:

PYTHONPATH=OLD/export:OLD/runtime:OLD/tests python tests/released/write_fixtures.py tests/released/format1.zip
"""

import shutil
import sys
import tempfile
from itertools import count
from pathlib import Path

import numpy as np

from checkpoints import TOKENIZER_SIZE, export, make_checkpoint, some_ids
from qwen_runtime import Model

SHAPE = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 32, "tie_word_embeddings": True}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
EXPORTS = {
    "fp32.onnx": ("qwen3",),
    "int8.onnx": ("qwen2", "--precision", "int8"),
    "int4.onnx": ("qwen3", "--precision", "int4"),
    "portable.onnx": ("qwen2", "--precision", "int8", "--graph", "portable"),
    "single.onnx": ("llama", "--precision", "int4", "--no-calibration", "--single-file"),
    "hub": ("qwen2", "--precision", "int8", "--layout", "hub"),
}
LEAST_MARGIN = 0.1  # between the two best logits, so that another processor's rounding picks the same tokens


def answers(model):
    for seed in count():
        prompt = some_ids(4, seed)
        tokens = model.generate(prompt, max_new_tokens=5, temperature=0, ignore_eos=True).token_ids
        logits = model.logits(prompt + tokens[:-1])
        ranked = np.sort(logits[len(prompt) - 1 :, :TOKENIZER_SIZE])
        if (ranked[:, -1] - ranked[:, -2]).min() > LEAST_MARGIN:
            return {"prompt": prompt, "tokens": tokens, "logits": logits}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        for name, (family, *flags) in EXPORTS.items():
            checkpoint = make_checkpoint(Path(work, "checkpoints", name), family, **SHAPE)
            path = export(checkpoint, Path(work, "exports", name), *flags)
            np.savez(path.with_suffix(".npz"), **answers(Model(path)))
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", Path(work, "exports"))
