"""The library against Python, in turns: speed, time from a process's start to its first token, and peak memory.

Run `make library` first. Ratios are the library's figure over Python's, and the median of the rounds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from qwen_runtime import Model

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from c_library import FOLDER, Library  # noqa: E402

PROMPT_TOKENS, NEW_TOKENS, TOGETHER = 512, 128, 4
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "seed": 0, "ignore_eos": True, "speculate": False}


def speeds(host, seed):
    def seconds(prompt, count):
        started = time.perf_counter()
        host.generate(prompt, max_new_tokens=count, **SAMPLING)
        return time.perf_counter() - started

    prompt = np.random.default_rng(seed).integers(1000, size=PROMPT_TOKENS).tolist()
    prefill, alone = PROMPT_TOKENS / seconds(prompt, 1), NEW_TOKENS / seconds(prompt[-1:], NEW_TOKENS)
    with ThreadPoolExecutor(TOGETHER) as pool:
        slowest = max(pool.map(lambda token: seconds([token], NEW_TOKENS), prompt[:TOGETHER]))
    return {
        "prefill, tokens/s": prefill,
        "decode, tokens/s": alone,
        f"{TOGETHER} at once, over one": TOGETHER * NEW_TOKENS / slowest / alone,
    }


def process(command):
    """A small parent starts it, since a child's peak includes what it was forked from."""
    started = time.perf_counter()
    with subprocess.Popen(["time", "-f", "%M", *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.read(1)
        seconds = time.perf_counter() - started
        kilobytes = int(child.communicate()[1].split()[-1])
    assert child.returncode == 0, command
    return {"start to first token, s": seconds, "peak memory, MB": kilobytes * 1024 / 1e6}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        chat, generate = os.path.join(folder, "chat"), Path(sys.executable).with_name("ort-generate")
        flags = [f"-I{FOLDER}", f"-L{FOLDER}", f"-Wl,-rpath,{FOLDER}", "-lqwen_onnx"]
        subprocess.run(["cc", ROOT / "examples/c/chat.c", "-o", chat, *flags], check=True)
        path = arguments.export
        ours = ["stdbuf", "-oL", chat, path, json.dumps({"prompt": "Hello", "max_new_tokens": 8})]
        theirs = [generate, path, "--prompt", "Hello", "--max-new-tokens", "8"]
        sides = [(Library(path), ours), (Model(path), theirs)]
        rounds = [[speeds(host, n) | process(command) for host, command in sides] for n in range(arguments.rounds)]
        for name in rounds[0][0]:
            library, python = (median(each[side][name] for each in rounds) for side in (0, 1))
            ratio = median(first[name] / second[name] for first, second in rounds)
            print(f"{name:26} library {library:8.2f}  Python {python:8.2f}  ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
