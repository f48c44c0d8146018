"""Race us against onnxruntime-genai and llama.cpp on one checkpoint, in interleaved rounds on two threads (Linux)."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from contenders import GGUF_TYPES, THREADS, build_genai, build_gguf, build_ours, run

PROMPT, STEPS, SHORT = 512, 32, 16
PAUSE = 0.1  # lets the last contender's threads stop spinning


class Worker:
    def __init__(self, kind, path):
        command = [sys.executable, Path(__file__).with_name("worker.py"), kind, path]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


def python_round(kind, path):
    started = time.perf_counter()
    worker = Worker(kind, path)
    worker.ask("first_token")
    figures = {"start to first token, s": time.perf_counter() - started}
    figures["prefill, tok/s"] = worker.ask("prefill", PROMPT, STEPS + 3)
    worker.ask("decode", 4)
    figures["peak memory, MB"] = worker.ask("memory") / 1e6
    worker.close()
    return figures


def llama_rate(llama_cpp, path, prompt, steps):
    sizes = ("-p", prompt, "-n", steps, "-r", 1, "-t", THREADS)
    output = run(llama_cpp / "build/bin/llama-bench", "-m", path, *sizes, "-o", "jsonl")
    return next(json.loads(line)["avg_ts"] for line in output.splitlines() if line.startswith("{"))


def decode_rates(models, depth, rounds, llama_cpp=None):
    """Many short bursts, close together: a noisy machine's speed drifts within seconds."""
    workers = {kind: Worker(kind, models[kind]) for kind in ("ours", "genai")}
    rates, steps = defaultdict(list), STEPS if depth == SHORT else STEPS // 4
    for index in range(rounds):
        for kind, worker in list(workers.items())[:: -1 if index % 2 else 1]:
            time.sleep(PAUSE)
            if depth == SHORT or index == 0:
                worker.ask("prefill", depth, rounds * (steps + 1) + 2)
            rates[kind].append(worker.ask("decode", steps))
        if llama_cpp:
            rates["llama.cpp"].append(llama_rate(llama_cpp, models["llama.cpp"], 0, steps))
    for worker in workers.values():
        worker.close()
    return rates


def read_bandwidth():
    """Bytes a second that two threads can read from memory: the best of a few passes over 1 GiB."""
    parts, best = np.ones((THREADS, 2**30 // THREADS), np.uint8), 0
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(5):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            best = max(best, parts.nbytes / (time.perf_counter() - started))
    return best


def bytes_per_step(path):
    """What a decode step must read. On x86 a block costs 4 bytes beyond its codes, or 8 with a zero point."""
    total = 0
    for node in onnx.load(path, load_external_data=False).graph.node:
        if node.op_type == "MatMulNBits":
            size = {attribute.name: attribute.i for attribute in node.attribute}
            total += size["N"] * size["K"] * (size["bits"] / 8 + (8 if node.input[3:] else 4) / size["block_size"])
    return total


def file_megabytes(path):
    files = [path] if path.suffix == ".gguf" else (path if path.is_dir() else path.parent).iterdir()
    return sum(file.stat().st_size for file in files) / 1e6


def summarize(by_contender):
    medians = {kind: statistics.median(values) for kind, values in by_contender.items()}
    for kind, values in by_contender.items():
        if kind != "ours":
            pairs = zip(by_contender["ours"], values, strict=True)
            medians[f"ours/{kind}"] = statistics.median(ours / theirs for ours, theirs in pairs)
    return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("work", type=Path, help="a folder for this checkpoint's models; those already there are reused")
    parser.add_argument("--precision", choices=GGUF_TYPES, default="int4")
    parser.add_argument("--llama-cpp", type=Path, help="llama.cpp's source, natively built in its build/ folder")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--depth", type=int, default=4096, help="the long context; 0 skips it")
    arguments = parser.parse_args()
    checkpoint, work, precision = arguments.checkpoint, arguments.work, arguments.precision
    work.mkdir(parents=True, exist_ok=True)
    models = {"ours": build_ours(checkpoint, work, precision)}
    models["genai"] = build_genai(checkpoint, work, precision, "prune_lm_head=true")
    if arguments.llama_cpp:
        models["llama.cpp"] = build_gguf(checkpoint, work, GGUF_TYPES[precision], arguments.llama_cpp)

    samples, bandwidths = defaultdict(lambda: defaultdict(list)), []
    for index in range(arguments.rounds):
        print(f"round {index + 1} of {arguments.rounds}", file=sys.stderr)
        for kind, path in list(models.items())[:: -1 if index % 2 else 1]:
            if kind == "llama.cpp":
                figures = {"prefill, tok/s": llama_rate(arguments.llama_cpp, path, PROMPT, 0)}
            else:
                figures = python_round(kind, path)
            for name, value in figures.items():
                samples[name][kind].append(value)
        bandwidths.append(read_bandwidth())
    samples["decode, tok/s"] = decode_rates(models, SHORT, 3 * arguments.rounds, arguments.llama_cpp)
    if arguments.depth:
        samples[f"decode at {arguments.depth}, tok/s"] = decode_rates(models, arguments.depth, 2 * arguments.rounds)
    samples["files, MB"] = {kind: [file_megabytes(path)] for kind, path in models.items()}

    report = {name: summarize(by_contender) for name, by_contender in samples.items()}
    used, limit = report["decode, tok/s"]["ours"] * bytes_per_step(models["ours"]), statistics.median(bandwidths)
    report["read bandwidth, GB/s"] = {"machine": limit / 1e9, "share that our decoding reaches": used / limit}
    (work / f"speed-{precision}.json").write_text(json.dumps(report, indent=2))
    for name, figures in report.items():
        print(f"{name:<26}" + "   ".join(f"{kind} {value:.4g}" for kind, value in figures.items()))


if __name__ == "__main__":
    main()
