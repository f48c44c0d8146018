"""Embed 256 texts of 10 to 300 tokens: int8 against sentence-transformers on torch and llama.cpp's Q8_0."""

import argparse
import random
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from agent import serving, words
from contenders import THREADS, build_gguf, run
from qwen_runtime import Model

TEXTS, BATCH = 256, 32

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("work", type=Path, help="a folder for its models; those already there are reused")
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, natively built in its build/ folder")
    arguments = parser.parse_args()
    checkpoint, path = arguments.checkpoint, arguments.work / "ours-embed/model.onnx"
    if not path.exists():
        run(Path(sys.executable).with_name("export-onnx"), checkpoint, path, "--task", "embed", "--precision", "int8")
    ours = Model(path, threads=THREADS)
    torch.set_num_threads(THREADS)
    body = modules.Transformer(str(checkpoint))
    body.modality_config.pop("message", None)  # or it would put each text in the chat template
    theirs = SentenceTransformer(modules=[body, modules.Pooling(ours.info.hidden_size, "lasttoken")], device="cpu")
    server = [arguments.llama_cpp / "build/bin/llama-server", "--embedding", "--pooling", "last", "-c", 4096]
    server += ["-m", build_gguf(checkpoint, arguments.work, "Q8_0", arguments.llama_cpp), "-t", THREADS, "-tb", THREADS]

    # Batches of like length, as sentence-transformers makes them to spare itself padding. Each is one round.
    lengths = sorted(random.Random(0).choices(range(10, 301), k=TEXTS))
    texts, seconds = [words(length, seed) for seed, length in enumerate(lengths)], Counter()
    tokens = sum(len(ours.tokenize(text)) for text in texts)
    assert theirs.preprocess(texts)["attention_mask"].sum() == tokens
    with serving(server) as client:
        contenders = {
            "ours": ours.embed,
            f"sentence-transformers, {theirs.dtype}": theirs.encode,
            "llama.cpp": lambda batch: client.embeddings.create(model="any", input=batch),
        }
        for embed in contenders.values():
            embed(["a first call"])
        for number in range(TEXTS // BATCH):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                started = time.perf_counter()
                contenders[name](texts[number * BATCH :][:BATCH])
                seconds[name] += time.perf_counter() - started
    for name, taken in seconds.items():
        print(f"{name:<40}{tokens / taken:7.1f} tokens a second; ours is {taken / seconds['ours']:.2f}x")
