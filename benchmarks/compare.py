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
PAUSE = 0.2  # lets the last contender's threads stop spinning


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
    worker.ask("decode", STEPS)
    figures["peak memory, MB"] = worker.ask("memory") / 1e6
    worker.ask("prefill", SHORT, 2 * STEPS + 3)
    figures["decode, tok/s"] = worker.ask("decode", 2 * STEPS)
    worker.close()
    return figures


def llama_round(llama_cpp, path):
    sizes = ("-p", PROMPT, "-n", 2 * STEPS, "-r", 1, "-t", THREADS)
    output = run(llama_cpp / "build/bin/llama-bench", "-m", path, *sizes, "-o", "jsonl")
    prefill, decode = (json.loads(line)["avg_ts"] for line in output.splitlines() if line.startswith("{"))
    return {"prefill, tok/s": prefill, "decode, tok/s": decode}


def deep_rounds(models, depth, rounds, samples):
    workers = {kind: Worker(kind, models[kind]) for kind in ("ours", "genai")}
    for worker in workers.values():
        worker.ask("prefill", depth, rounds * (STEPS + 1) + 2)
    for _ in range(rounds):
        for kind, worker in workers.items():
            time.sleep(PAUSE)
            samples[f"decode at {depth}, tok/s"][kind].append(worker.ask("decode", STEPS))
    for worker in workers.values():
        worker.close()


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
    """What a decode step must read: on x86, each block costs 8 bytes beyond its codes."""
    total = 0
    for node in onnx.load(path, load_external_data=False).graph.node:
        if node.op_type == "MatMulNBits":
            size = {attribute.name: attribute.i for attribute in node.attribute}
            total += size["N"] * size["K"] * (size["bits"] / 8 + 8 / size["block_size"])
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
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--depth", type=int, default=4096, help="the long context; 0 skips it")
    arguments = parser.parse_args()
    checkpoint, work, precision = arguments.checkpoint, arguments.work, arguments.precision
    work.mkdir(parents=True, exist_ok=True)
    models = {"ours": build_ours(checkpoint, work, precision)}
    models["genai"] = build_genai(checkpoint, work, precision, "prune_lm_head=true")
    if arguments.llama_cpp:
        models["llama.cpp"] = build_gguf(checkpoint, work, GGUF_TYPES[precision], arguments.llama_cpp)

    samples, shares = defaultdict(lambda: defaultdict(list)), []
    for index in range(arguments.rounds):
        print(f"round {index + 1} of {arguments.rounds}", file=sys.stderr)
        for kind, path in list(models.items())[:: -1 if index % 2 else 1]:
            figures = llama_round(arguments.llama_cpp, path) if kind == "llama.cpp" else python_round(kind, path)
            for name, value in figures.items():
                samples[name][kind].append(value)
        shares.append((samples["decode, tok/s"]["ours"][-1] * bytes_per_step(models["ours"]), read_bandwidth()))
    if arguments.depth:
        deep_rounds(models, arguments.depth, arguments.rounds, samples)
    samples["files, MB"] = {kind: [file_megabytes(path)] for kind, path in models.items()}

    report = {name: summarize(by_contender) for name, by_contender in samples.items()}
    report["read bandwidth, GB/s"] = {
        "machine": statistics.median(limit for _, limit in shares) / 1e9,
        "share that our decoding reaches": statistics.median(used / limit for used, limit in shares),
    }
    (work / f"speed-{precision}.json").write_text(json.dumps(report, indent=2))
    for name, figures in report.items():
        print(f"{name:<26}" + "   ".join(f"{kind} {value:.4g}" for kind, value in figures.items()))


if __name__ == "__main__":
    main()
