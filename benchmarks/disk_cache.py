"""The first token after a restart, and what saving costs: python benchmarks/disk_cache.py MODEL.onnx"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from qwen_runtime import Model

PLAIN = {"temperature": 0, "repetition_penalty": 1, "speculate": False, "ignore_eos": True}
ROUNDS = 15


def first_token(path, folder, prompt):
    with Model(path, cache_dir=folder) as model:
        started, stream = time.perf_counter(), model.stream(prompt, max_new_tokens=8, **PLAIN)
        next(stream)
        seconds = time.perf_counter() - started
        list(stream)
        return seconds, stream.result.token_ids


def forget_in_memory(files):
    os.sync()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(path):
    prompt = random.choices(range(1000, 9000), k=8000)
    with tempfile.TemporaryDirectory() as folder:
        cold, answer = first_token(path, None, prompt)
        saving, _ = first_token(path, folder, prompt)
        files = [each for each in Path(folder).rglob("*") if each.is_file()]
        print(
            f"cold {cold:.2f} s; while saving {saving:.2f} s; {sum(each.stat().st_size for each in files) / 1e6:.0f} MB"
        )
        for name, prepare in [("in the system's memory", list), ("from the disk", forget_in_memory)]:
            runs = [(prepare(files), first_token(path, folder, prompt))[1] for _ in range(3)]
            assert all(tokens == answer for _, tokens in runs)
            print(f"restarted, {name}: {(warm := median(seconds for seconds, _ in runs)):.2f} s, {cold / warm:.0f}x")

        models, ratios = [Model(path), Model(path, cache_dir=folder)], []
        for _ in range(ROUNDS):
            prompt, seconds = random.choices(range(1000, 9000), k=16), {}
            for model in random.sample(models, 2):
                started = time.perf_counter()  # the snapshot after the last token counts too
                model.generate(prompt, max_new_tokens=128, **PLAIN)
                seconds[model] = time.perf_counter() - started
            ratios.append(seconds[models[0]] / seconds[models[1]])
        print(f"decoding while saving: {median(ratios):.1%} of the plain rate")


if __name__ == "__main__":
    main(*sys.argv[1:])
