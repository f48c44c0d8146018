"""Compare two builds of the kernels, such as a local one and a wheel's, in turns so that both meet the same noise.

    python benchmarks/builds.py MODEL.onnx local/libqwen_kernels.so wheel/libqwen_kernels.so

The first build also runs against itself: how far that ratio is from 1 shows how noisy the machine is.
"""

import argparse
import os
import random
import statistics
import time

from qwen_runtime import Model
from qwen_runtime.runners.native import library

PLAIN = {"temperature": 0, "repetition_penalty": 1, "speculate": False, "ignore_eos": True}
PROMPT_TOKENS, STEPS = 128, 16


def load(path, build, threads):
    os.environ[library.PATH_VARIABLE] = os.path.abspath(build)
    return Model(path, kernels="native", threads=threads, slots=1, context=PROMPT_TOKENS + STEPS + 1)


def measure(model, ids, clock):
    """Tokens a second, of prefill and of decode."""
    started = clock()
    first = model.generate(ids, max_new_tokens=1, **PLAIN).token_ids
    prefilled = clock()
    model.generate(ids + first, max_new_tokens=STEPS, **PLAIN)
    return {"prefill": len(ids) / (prefilled - started), "decode": STEPS / (clock() - prefilled)}


def in_words(rates, base):
    ratios = [rate / other for rate, other in zip(rates, base, strict=True)]
    low, median, high = statistics.quantiles(ratios)
    return f"{statistics.median(rates):7.1f} tokens a second, {median:.3f}x (quartiles {low:.3f} to {high:.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "first", "second"):
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--threads", type=int, default=1, help="one is timed by processor time, and more by the wall")
    asked = parser.parse_args()
    clock = time.process_time if asked.threads == 1 else time.perf_counter
    builds = {"first": asked.first, "first again": asked.first, "second": asked.second}
    models = {name: load(asked.model, build, asked.threads) for name, build in builds.items()}
    rounds = {name: [] for name in models}
    random.seed(0)
    for _ in range(asked.rounds):
        ids = random.choices(range(1000, 40000), k=PROMPT_TOKENS)
        for name in random.sample(list(models), len(models)):
            rounds[name].append(measure(models[name], ids, clock))
    print(f"{library.instruction_set()}; load average {os.getloadavg()[0]:.1f}")
    for phase in ("prefill", "decode"):
        rates = {name: [each[phase] for each in measured] for name, measured in rounds.items()}
        for name in rates:
            print(f"{phase:8}{name:12}{in_words(rates[name], rates['first'])}")


if __name__ == "__main__":
    main()
