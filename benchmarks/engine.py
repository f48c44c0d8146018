"""What speculation, reuse, batching and a narrow cache gain, in interleaved pairs; and what a stream waits for."""

import argparse
import itertools
import json
import random
import statistics
import time
from functools import partial
from pathlib import Path

from contenders import THREADS, run
from qwen_runtime import Model
from qwen_runtime.cache.base import Place
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.prepare.generation import make_request
from qwen_runtime.runners.base import Kind, Span
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native.runner import NativeRunner

CODE = """def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            name, quantity, price = line.strip().split(",")
            orders.append({"name": name, "quantity": int(quantity), "price": float(price)})
    return orders


def total_cost(orders):
    return sum(order["quantity"] * order["price"] for order in orders)
"""
PARAGRAPH = (
    "The town library will be closed for repairs from Monday until the end of the month. During this time, books can "
    "be returned at the post office, and no fines will be charged. Members who have reserved a book will recieve a "
    "letter when it is ready. The reading club will meet in the school hall on Thursday evenings, and everyone is "
    "welcome to join. We are sorry for the trouble and thank you for your patience."
)
TASKS = {
    "edit code": f"Rename total_cost to total_price in this code and show the whole code:\n\n```python\n{CODE}```",
    "fix a paragraph": f"Correct the spelling in this text and repeat it in full:\n\n{PARAGRAPH}",
    "chat: advice": "How can I get better at cooking?",
    "chat: story": "Tell me a short story about a lighthouse keeper.",
    "chat: explain": "Why do we have seasons?",
}
PLAIN = {"temperature": 0, "ignore_eos": True, "speculate": False}


def race(label, first, second, rounds):
    """Prints how many times as fast `first` is. Each returns the seconds that its work took."""
    pairs = [(first(), second()) if index % 2 else (second(), first())[::-1] for index in range(rounds)]
    ours, other = (statistics.median(seconds) for seconds in zip(*pairs, strict=True))
    print(
        f"{label}: {statistics.median(b / a for a, b in pairs):.2f}x ({ours:.4g} s against {other:.4g} s)", flush=True
    )


def random_ids(count):
    return [random.randrange(1000, 40000) for _ in range(count)]


def per_token(model, prompt, **options):
    result = model.generate(prompt, **options)
    return result.decode_seconds / (len(result.token_ids) - 1)


def speculation(path, rounds):
    model = Model(path)
    for name, prompt in TASKS.items():
        run = partial(per_token, model, prompt, max_new_tokens=160, temperature=0, think=False)
        race(f"speculation, {name}", partial(run, speculate=True), partial(run, speculate=False), rounds)


def reuse(path, rounds):
    model, turn = Model(path), {}

    def cold():
        turn["history"] = random_ids(1000)
        return model.generate(turn["history"] + random_ids(20), max_new_tokens=1).prefill_seconds

    cold()
    warm = lambda: model.generate(turn["history"] + random_ids(20), max_new_tokens=1).prefill_seconds  # noqa: E731
    race("first token of a 20-token turn after 1,000 tokens, warm against cold", warm, cold, rounds)


def together(model, count, steps=48, **options):
    """Seconds a token while `count` streams decode, and the share of them that is spent in the kernels."""
    loaded, options = model._loaded, PLAIN | options | {"max_new_tokens": steps + 1}
    requests, engine = [make_request(loaded, random_ids(1), options) for _ in range(count)], loaded.engine
    for request in requests:
        engine.submit(request)
    engine.step()
    started, busy = time.perf_counter(), engine.runner.session.busy_seconds
    engine.run_until(lambda: all(request.finish_reason for request in requests))
    seconds = time.perf_counter() - started
    return seconds / (steps * count), (engine.runner.session.busy_seconds - busy) / seconds


def batching(path, rounds, llama=None):
    model = Model(path, threads=THREADS)
    eight = lambda: together(model, 8)[0]  # noqa: E731
    race("total rate of eight streams against one", eight, lambda: together(model, 1)[0], rounds)

    def theirs():
        sizes = ("-npp", 1, "-ntg", 48, "-npl", 8, "-c", 2048, "-t", THREADS, "-tb", THREADS)
        output = run(llama[0] / "build/bin/llama-batched-bench", "-m", llama[1], *sizes, "--output-format", "jsonl")
        return 1 / next(json.loads(line)["speed_tg"] for line in output.splitlines() if line.startswith("{"))

    if llama:
        race("total rate of eight streams against llama.cpp's", eight, theirs, rounds)


def sampling(path, rounds):
    model = Model(path)
    for count in (1, 8):
        share = statistics.median(together(model, count, temperature=0.7)[1] for _ in range(rounds))
        print(f"share of a sampled step in the kernels, {count} at once: {share:.1%}", flush=True)


def chats(path, rounds):
    """The least possible is the system prompt once, each question, and the last token of each answer."""
    model, system = Model(path), random_ids(500)
    histories, read, least = [list(system) for _ in range(8)], 0, len(system)
    for turn in range(rounds):
        for history in histories:
            history += random_ids(20)
            result = model.generate(history, max_new_tokens=4, **PLAIN)
            history += result.token_ids
            read, least = read + result.prompt_tokens - result.cached_tokens, least + 20 + (turn > 0)
    print(f"tokens prefilled by 8 chats in turn, against the least possible: {read / least:.3f}x", flush=True)


def pause(path, _):
    loaded, times = Model(path)._loaded, []
    long = make_request(loaded, random_ids(4096), {"max_new_tokens": 1})
    for _ in loaded.engine.pieces(make_request(loaded, random_ids(4), PLAIN | {"max_new_tokens": 4096})):
        times.append(time.perf_counter())
        if len(times) == 48:
            loaded.engine.submit(long)
        if long.finish_reason:
            break
    gaps = [after - before for before, after in itertools.pairwise(times)]
    step, during = statistics.median(gaps[:47]), gaps[47:]
    print(
        f"a stream's pauses while 4,096 tokens are read, in steps: longest {max(during) / step:.1f}, "
        f"median {statistics.median(during) / step:.1f}",
        flush=True,
    )


def cache(path, rounds):
    """The caches are filled with zeros: a step's time does not depend on their values."""
    loadings = [Loading(cache_type=kind, context=8193, slots=1) for kind in ("int8", "fp16")]
    runners = [NativeRunner(path, read_metadata(path), loading) for loading in loadings]

    def steps(runner):
        time.sleep(0.1)  # lets the other session's threads stop spinning
        before = runner.session.busy_seconds
        for _ in range(8):
            runner.forward([Span(Kind.DECODE, Place(8192, [*range(257)]), [0], 1)])
        return (runner.session.busy_seconds - before) / 8

    for runner in runners:
        for page in range(257):
            runner.store.write_page(page, 0)
    race("a step at 8,192 tokens, int8 cache against fp16", *(partial(steps, each) for each in runners), rounds)


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (speculation, reuse, batching, sampling, chats, pause, cache)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks, help="speculation needs real weights")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-cpp", type=Path, nargs=2, metavar=("SOURCE", "GGUF"), help="for batching")
    arguments = parser.parse_args()
    benchmarks["batching"] = partial(batching, llama=arguments.llama_cpp)
    for name in arguments.benchmarks:
        benchmarks[name](arguments.model, arguments.rounds)
