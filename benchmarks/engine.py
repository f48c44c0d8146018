"""What speculation, prefix reuse and batching gain, and what capacity costs: medians of interleaved pairs."""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from qwen_runtime import Model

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


def batching(path, rounds):
    model = Model(path)

    def streams(count):
        started = time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(partial(model.generate, max_new_tokens=64, **PLAIN), [random_ids(4) for _ in range(count)]))
        return (time.perf_counter() - started) / (64 * count)

    race("total rate of eight streams against one", partial(streams, 8), partial(streams, 1), rounds)


def capacity(path, rounds):
    large, small = (
        partial(per_token, Model(path, context=size), [1, 2], max_new_tokens=33, **PLAIN) for size in (32768, 64)
    )
    race("a step with room for 32,768 tokens against 64", large, small, rounds)


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (speculation, reuse, batching, capacity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks, help="speculation needs real weights")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.benchmarks:
        benchmarks[name](arguments.model, arguments.rounds)
