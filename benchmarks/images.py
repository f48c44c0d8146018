"""The first token about a 1024 x 1024 picture, against transformers and llama.cpp. Each run is a fresh process.

    python benchmarks/images.py CHECKPOINT MODEL.onnx [--llama-cpp llama-mtmd-cli MODEL.gguf PROJECTOR.gguf]

The model's loading is not counted, but our tower's is, since that waits for the first image.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

QUESTION, THREADS = "What is in this picture?", 2


def ours(path, picture, kernels):
    import psutil

    from qwen_runtime import Model
    from qwen_runtime.cli.bench import peak_memory
    from qwen_runtime.parts.tower import Tower

    figures, run = {}, Tower.run

    def measured(tower, pixels):
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
        started, rows = time.perf_counter(), run(tower, pixels)
        figures["tower_seconds"] = time.perf_counter() - started
        figures["scratch_mb"] = (peak_memory() - psutil.Process().memory_info().rss) / 1e6
        return rows

    Tower.run, model = measured, Model(path, threads=THREADS, kernels=kernels)
    content = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
    started = time.perf_counter()
    model.generate([{"role": "user", "content": content}], max_new_tokens=1)
    return {"seconds": time.perf_counter() - started} | figures


def beside_a_stream(path, picture):
    """The longest that another stream waits for a token, while the picture is read."""
    from qwen_runtime import Model

    model, content = Model(path, threads=THREADS), [{"type": "image", "image": picture}]
    stream = model.stream([1, 2], max_new_tokens=20_000, ignore_eos=True, speculate=False, logit_bias={64: 100})
    next(stream)
    with ThreadPoolExecutor(1) as other:
        times = [time.perf_counter()]
        answer = other.submit(model.generate, [{"role": "user", "content": content}], max_new_tokens=1)
        while not answer.done():
            next(stream)
            times.append(time.perf_counter())
    answer.result()
    return {"seconds": times[-1] - times[0], "longest_pause": np.diff(times).max(), "tokens": len(times)}


def torch_own(checkpoint, picture, dtype):
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(checkpoint)
    model.generate(torch.tensor([[1]]), max_new_tokens=1)  # its weights are mapped, and now read
    started = time.perf_counter()
    inputs = processor([Image.open(picture)], return_tensors="pt")
    pads = "<|image_pad|>" * int(inputs["image_grid_thw"].prod() // 4)
    text = f"<|im_start|>user\n<|vision_start|>{pads}<|vision_end|>{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    ids = tokenizer(text, return_tensors="pt").input_ids
    model.generate(
        input_ids=ids, mm_token_type_ids=(ids == model.config.image_token_id).long(), **inputs, max_new_tokens=1
    )
    return {"seconds": time.perf_counter() - started}


def llama_cpp(server, model, projector, picture):
    """Its own times for the tower and the image's tokens. The few tokens of text are left out."""
    command = [server, "-m", model, "--mmproj", projector, "--image", picture, "-p", QUESTION, "-n", "1", "-v"]
    done = subprocess.run([*command, "-t", str(THREADS), "-c", "2048", "--no-warmup"], capture_output=True, check=True)
    log = (done.stdout + done.stderr).decode(errors="replace")
    return {"seconds": float(re.search(r"prompt eval time = +([\d.]+) ms", log)[1]) / 1000}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("model")
    parser.add_argument("--llama-cpp", nargs=3)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    with tempfile.NamedTemporaryFile(suffix=".png") as file:
        Image.fromarray(np.random.default_rng(0).integers(256, size=(1024, 1024, 3), dtype=np.uint8)).save(file.name)
        runs = {f"ours, {kernels}": ["ours", asked.model, file.name, kernels] for kernels in ("native", "stock")}
        runs["ours, beside a stream"] = ["beside_a_stream", asked.model, file.name]
        kinds = ("bfloat16", "float32") if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else ("float32",)
        runs |= {f"transformers, {kind}": ["torch_own", asked.checkpoint, file.name, kind] for kind in kinds}
        runs |= {"llama.cpp": ["llama_cpp", *asked.llama_cpp, file.name]} if asked.llama_cpp else {}
        results = {name: [] for name in runs}
        for _ in range(asked.rounds):
            for name, call in runs.items():
                done = subprocess.run([sys.executable, __file__, "--one", *call], stdout=subprocess.PIPE, check=True)
                results[name].append(json.loads(done.stdout))
    for name, rounds in results.items():
        ratio = median(
            own["seconds"] / our["seconds"] for own, our in zip(rounds, results["ours, native"], strict=True)
        )
        figures = (f"{key.replace('_', ' ')} {median(each[key] for each in rounds):.3g}" for key in rounds[0])
        print(f"{name}: {', '.join(figures)}; {ratio:.2f}x our time")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main()
