"""Race us against onnxruntime-genai and llama.cpp on one checkpoint, in interleaved rounds on two threads (Linux).

QWEN_ONNX_INSTRUCTION_SET and QWEN_ONNX_LIBRARY reach our runtime and the release's alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from contenders import GGUF_TYPES, THREADS, build_genai, build_gguf, build_ours, run

PROMPT, STEPS, SHORT, BURSTS = 512, 32, 16, 5
PAUSE = 0.1  # lets the last contender's threads stop spinning


class Worker:
    """`release` is a checkout of another commit, whose runtime the contender of that name uses."""

    def __init__(self, name, path, release):
        kind = name.split()[0]
        command = [sys.executable, Path(__file__).with_name("worker.py"), kind, path]
        environment = os.environ | ({"PYTHONPATH": str(release / "runtime")} if kind == "release" else {})
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )

    def ask(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


class Race:
    def __init__(self, models, llama_cpp, release):
        self.models, self.llama_cpp, self.release = models, llama_cpp, release
        os.sync()  # or writing out models that were just built would disturb the race
        self.samples = defaultdict(lambda: defaultdict(list))

    def in_turn(self, index):
        return list(self.models)[:: -1 if index % 2 else 1]

    def llama_rates(self, name, prompt, steps, depth=0, repeats=1):
        sizes = ("-p", prompt, "-n", steps, "-d", depth, "-r", repeats, "-t", THREADS)
        output = run(self.llama_cpp / "build/bin/llama-bench", "-m", self.models[name], *sizes, "-o", "jsonl")
        return next(json.loads(line)["samples_ts"] for line in output.splitlines() if line.startswith("{"))

    def fresh_processes(self, index):
        for kind in self.in_turn(index):
            if kind.startswith("llama.cpp"):
                self.samples[f"prefill of {PROMPT}, tok/s"][kind] += self.llama_rates(kind, PROMPT, 0)
                continue
            started = time.perf_counter()
            worker = Worker(kind, self.models[kind], self.release)
            worker.ask("first_token")
            self.samples["start to first token, s"][kind].append(time.perf_counter() - started)
            self.samples[f"prefill of {PROMPT}, tok/s"][kind].append(worker.ask("prefill", PROMPT, STEPS + 3))
            worker.ask("decode", 4)
            self.samples["peak memory, MB"][kind].append(worker.ask("memory") / 1e6)
            worker.close()

    def decode(self, rounds):
        """Many short bursts, close together: a noisy machine's speed drifts within seconds."""
        workers, rates = self.workers(), self.samples["decode, tok/s"]
        for index in range(rounds):
            for kind in self.in_turn(index):
                time.sleep(PAUSE)
                if kind not in workers:
                    rates[kind] += self.llama_rates(kind, 0, STEPS)
                else:
                    workers[kind].ask("prefill", SHORT, STEPS + 3)
                    rates[kind].append(workers[kind].ask("decode", STEPS))
        for worker in workers.values():
            worker.close()

    def against_release(self, rounds):
        """In processes that are warm, and close together in time."""
        workers = {kind: Worker(kind, self.models[kind], self.release) for kind in ("ours", "release")}
        for index in range(rounds):
            for name, command in {
                "eight streams in total, tok/s": ("together", 8, STEPS),
                f"warm prefill of {PROMPT}, tok/s": ("prefill", PROMPT, 1),
            }.items():
                for kind in filter(workers.get, self.in_turn(index)):
                    time.sleep(PAUSE)
                    self.samples[name][kind].append(workers[kind].ask(*command))
        for worker in workers.values():
            worker.close()

    def at_depth(self, depth, index):
        """One long prefill each, then bursts of decoding after it."""
        workers, steps = self.workers(but="stock"), STEPS // 4
        prefill, decode = self.samples[f"prefill of {depth}, tok/s"], self.samples[f"decode at {depth}, tok/s"]
        for kind in filter(workers.get, self.in_turn(index)):
            workers[kind].ask("first_token")
            prefill[kind].append(workers[kind].ask("prefill", depth, BURSTS * (steps + 1) + 2))
        for kind in self.models:
            if kind.startswith("llama.cpp"):  # it cannot pause between its bursts
                decode[kind] += self.llama_rates(kind, 0, steps, depth, BURSTS)
        for burst in range(BURSTS):
            for kind in filter(workers.get, self.in_turn(burst)):
                time.sleep(PAUSE)
                decode[kind].append(workers[kind].ask("decode", steps))
        for worker in workers.values():
            worker.close()

    def workers(self, but=None):
        kinds = [kind for kind in self.models if kind.split()[0] not in ("llama.cpp", but)]
        return {kind: Worker(kind, self.models[kind], self.release) for kind in kinds}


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
    parser.add_argument("--release", type=Path, help="a checkout of another commit, whose runtime races on our file")
    parser.add_argument("--no-genai", action="store_true")
    parser.add_argument("--no-stock", action="store_true", help="leave out our file on stock kernels")
    parser.add_argument("--deep-rounds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--depth", type=int, default=4096, help="the long context; 0 skips it")
    arguments = parser.parse_args()
    checkpoint, work, precision = arguments.checkpoint, arguments.work, arguments.precision
    work.mkdir(parents=True, exist_ok=True)
    models = {"ours": build_ours(checkpoint, work, precision, quick=True)}
    if not arguments.no_stock:
        models["stock"] = models["ours"]
    if arguments.release:
        models["release"] = models["ours"]
    if not arguments.no_genai:
        models["genai"] = build_genai(checkpoint, work, precision, "prune_lm_head=true")
    if arguments.llama_cpp:
        for kind in GGUF_TYPES[precision]:
            models[f"llama.cpp {kind}"] = build_gguf(checkpoint, work, kind, arguments.llama_cpp)

    race = Race(models, arguments.llama_cpp, arguments.release)
    for index in range(arguments.rounds):
        print(f"round {index + 1} of {arguments.rounds}", file=sys.stderr)
        race.fresh_processes(index)
    race.decode(3 * arguments.rounds)
    if arguments.release:
        race.against_release(2 * arguments.rounds + 1)
    for index in range(arguments.deep_rounds if arguments.depth else 0):
        race.at_depth(arguments.depth, index)

    report = {name: summarize(by_contender) for name, by_contender in race.samples.items()}
    (work / f"speed-{precision}.json").write_text(json.dumps(report, indent=2))
    for name, figures in report.items():
        print(f"{name:<26}" + "   ".join(f"{kind} {value:.4g}" for kind, value in figures.items()))


if __name__ == "__main__":
    main()
