"""Simulate many cores: record a step's tasks on one thread, and replay them under the thread pool's schedule.

Tasks take as long as they did alone, so memory bandwidth, shared caches and clock speed are left aside. Work between
regions stays serial. A fork and a join cost what they are measured to on two threads, for each doubling of the threads.
"""

import argparse
import heapq
import math
import random
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from qwen_runtime.cache.base import Place
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.base import Kind, Span
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native import library
from qwen_runtime.runners.native.runner import NativeRunner
from qwen_runtime.runners.pacing import PREFILL_CHUNK


@dataclass
class Region:
    operator: str
    begin: int
    end: int
    tasks: np.ndarray  # each one's begin and end
    recorded: int  # when the step went on


@dataclass
class Profile:
    """A step, in nanoseconds."""

    serial: float
    regions: list[tuple[str, list[float]]]  # the operator, and how long each task takes


@dataclass
class Costs:
    fork: float  # until another thread begins its first task
    join: float  # from the end of the last task until the caller goes on


def read_regions(path):
    for line in path.read_text().splitlines():
        operator, begin, end, *tasks, recorded = line.split()
        yield Region(operator, int(begin), int(end), np.array(tasks, np.int64).reshape(-1, 2), int(recorded))


def record(path, threads, steps, rounds):
    """For each named step, which is each span's start and tokens: every round's duration and regions."""
    intervals = {name: [] for name in steps}
    context = max(start + count for spans in steps.values() for start, count in spans)
    loading = Loading(cache_type="fp16", threads=threads, slots=max(map(len, steps.values())), context=context)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "record"
        with patch.object(library, "register", partial(library.register, record=file)):
            runner = NativeRunner(path, read_metadata(path), loading)
        pages = runner.store.pages_for(context)
        for page in range(runner.store.page_count):
            runner.store.write_page(page, 0)  # or all would be the system's one page of zeros
        for name, sizes in steps.items():
            spans = []
            for n, (start, count) in enumerate(sizes):
                states = (2 * n + 1, 2 * n + 2) if runner.store.state_count else None
                ids = random.choices(range(runner.metadata.vocab_size), k=count)
                spans.append(Span(Kind.PROMPT, Place(start, [*range(n * pages, (n + 1) * pages)], states), ids, 1))
            for _ in range(1 + rounds):
                begin = time.monotonic_ns()
                runner.session.run(spans)
                intervals[name].append((begin, time.monotonic_ns()))
        del runner  # which writes the file
        regions = sorted(read_regions(file), key=lambda region: region.begin)
    return {
        name: [(end - begin, [r for r in regions if begin <= r.begin <= end]) for begin, end in own[1:]]
        for name, own in intervals.items()
    }


def typical(rounds):
    """Each task's median, so that an interruption does not pass for an uneven task. Its share of the loop counts."""
    serial = statistics.median(total - sum(r.recorded - r.begin for r in regions) for total, regions in rounds)
    regions = []
    for same in zip(*(regions for _, regions in rounds), strict=True):
        durations = [np.diff(region.tasks[:, 0], append=region.end) for region in same]
        regions.append((same[0].operator, np.median(durations, axis=0).tolist()))
    return Profile(serial, regions)


def measure_costs(rounds):
    """From a record of two threads, where the second begins with the middle task."""
    regions = [region for _, regions in rounds for region in regions if len(region.tasks) > 1]
    fork = statistics.median(r.tasks[math.ceil(len(r.tasks) / 2), 0] - r.begin for r in regions)
    return Costs(fork, statistics.median(r.end - r.tasks[:, 1].max() for r in regions))


def replay_region(tasks, threads, costs):
    """As runtime/native/core/thread_pool.cpp does it. Taking another's tasks costs as much as a fork of two threads."""
    if threads == 1 or len(tasks) <= 1:
        return sum(tasks)
    doublings, starts = math.log2(threads), [math.ceil(len(tasks) * n / threads) for n in range(threads + 1)]
    shares = [range(starts[n], starts[n + 1]) for n in range(threads)]
    free, end = [(costs.fork * doublings, thread) for thread in range(threads)], 0
    while free:
        now, thread = heapq.heappop(free)
        end = max(end, now)
        owner = next((n % threads for n in range(thread, thread + threads) if shares[n % threads]), None)
        if owner is None:
            continue
        left = shares[owner]
        bite = math.ceil(len(left) / (2 * threads))
        if owner == thread:
            taken, shares[owner] = left[:bite], left[bite:]
        else:
            shares[owner], taken, now = left[:-bite], left[-bite:], now + costs.fork
        heapq.heappush(free, (now + sum(tasks[number] for number in taken), thread))
    return end + costs.join * doublings


def replay(profile, threads, costs):
    """Nanoseconds for each operator, and between them."""
    times = Counter(serial=profile.serial)
    for operator, tasks in profile.regions:
        times[operator] += replay_region(tasks, threads, costs)
    return times


def report(name, profile, thread_counts, costs):
    alone = replay(profile, 1, costs).total()
    serial = profile.serial + sum(tasks[0] for _, tasks in profile.regions if len(tasks) == 1)
    print(f"{name}: {alone / 1e6:.2f} ms on one thread, {len(profile.regions)} regions, {serial / alone:.2%} serial")
    for threads in thread_counts:
        times = replay(profile, threads, costs)
        shares = ", ".join(f"{part} {value / times.total():.0%}" for part, value in times.most_common(5))
        print(f"  {threads} threads, simulated: {alone / times.total():.1f}x ({shares})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 8, 16, 32])
    parser.add_argument("--depth", type=int, default=256, help="tokens that are in the cache before each step")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    decode = [(arguments.depth, 1)]
    steps = {"decode": decode, "eight streams": 8 * decode, "prefill": [(arguments.depth, PREFILL_CHUNK)]}
    costs = measure_costs(record(arguments.model, 2, {"decode": decode}, arguments.rounds)["decode"])
    print(f"measured on two threads: a fork takes {costs.fork:.0f} ns, and a join {costs.join:.0f} ns")
    for name, rounds in record(arguments.model, 1, steps, arguments.rounds).items():
        report(name, typical(rounds), arguments.threads, costs)


if __name__ == "__main__":
    main()
