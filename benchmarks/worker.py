"""One contender in its own process. Reads a command a line, and answers with a line of JSON."""

import json
import os
import random
import re
import sys
import time
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
THREADS = 2
PLAIN = {"temperature": 0, "repetition_penalty": 1, "speculate": False, "ignore_eos": True}


class Ours:
    def __init__(self, path, **loading):
        from qwen_runtime import Model

        self.model = Model(path, threads=THREADS, **loading)
        self.ids = []

    def first_token(self, text):
        self.model.generate(text, raw=True, max_new_tokens=1, temperature=0)

    def prefill(self, ids, room):
        self.ids = ids + self.generate(ids, 1).token_ids

    def decode(self, steps):
        result = self.generate(self.ids, steps + 1)
        self.ids += result.token_ids
        return result.decode_seconds

    def generate(self, ids, count):
        return self.model.generate(ids, max_new_tokens=count, **PLAIN)

    def together(self, count, steps):
        """Reading a stream's first piece starts it, and reading any steps them all."""
        streams = [self.model.stream(random_ids(1), max_new_tokens=steps, **PLAIN) for _ in range(count)]
        for stream in streams:
            next(stream, None)
        for stream in streams:
            list(stream)


class Genai:
    def __init__(self, path):
        import onnxruntime_genai

        self.api, self.model = onnxruntime_genai, onnxruntime_genai.Model(path)
        self.tokenizer = self.api.Tokenizer(self.model)

    def first_token(self, text):
        self.prefill(list(self.tokenizer.encode(text)), 2)
        self.tokenizer.decode(self.generator.get_next_tokens())

    def prefill(self, ids, room):
        self.generator = None
        parameters, length = self.api.GeneratorParams(self.model), len(ids) + room
        parameters.set_search_options(max_length=length, min_length=length, do_sample=False, repetition_penalty=1.0)
        self.generator = self.api.Generator(self.model, parameters)
        self.generator.append_tokens(ids)
        self.generator.generate_next_token()

    def decode(self, steps):
        self.generator.generate_next_token()
        started, stream = time.perf_counter(), self.tokenizer.create_stream()
        for _ in range(steps):
            self.generator.generate_next_token()
            stream.decode(self.generator.get_next_tokens()[0])
        return time.perf_counter() - started


def random_ids(count):
    return [random.randrange(1000, 40000) for _ in range(count)]


def answer(contender, command, count=0, room=0):
    if command == "first_token":
        return contender.first_token("The capital of France is")
    if command == "decode":
        return count / contender.decode(count)
    if command == "together":
        started = time.perf_counter()
        contender.together(count, room)
        return count * room / (time.perf_counter() - started)
    if command == "prefill":
        ids, started = random_ids(count), time.perf_counter()
        contender.prefill(ids, room)
        return count / (time.perf_counter() - started)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


if __name__ == "__main__":
    random.seed(0)
    kinds = {"ours": Ours, "stock": partial(Ours, kernels="stock"), "release": Ours, "genai": Genai}
    contender = kinds[sys.argv[1]](sys.argv[2])
    for line in sys.stdin:
        print(json.dumps(answer(contender, *json.loads(line))), flush=True)
