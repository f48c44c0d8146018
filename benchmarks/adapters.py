"""What an adapter of rank 16 on every linear layer costs: python benchmarks/adapters.py CHECKPOINT MODEL.onnx"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from qwen_export.cli import main as export
from qwen_export.read.checkpoint import Checkpoint
from qwen_runtime import Model

RANK, ROUNDS = 16, 25
PLAIN = {"temperature": 0, "repetition_penalty": 1, "speculate": False, "ignore_eos": True}
MEMORY = """
import sys, psutil, qwen_runtime
model = qwen_runtime.Model(sys.argv[1], adapters={"it": path for path in sys.argv[2:]})
model.generate([1] * 8, max_new_tokens=8, adapter="it" if sys.argv[2:] else None)
print(psutil.Process().memory_info().rss)
"""


def write_adapter(checkpoint, folder):
    tensors = {}
    for name, header in Checkpoint(checkpoint).entries.items():
        if "proj" in name and len(header.shape) == 2:
            stem, (rows, columns) = f"base_model.model.model.{name.removesuffix('weight')}", header.shape
            tensors[f"{stem}lora_A.weight"] = torch.randn(RANK, columns) / 100
            tensors[f"{stem}lora_B.weight"] = torch.randn(rows, RANK) / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "base_model_name_or_path": checkpoint}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def memory(*paths):
    return int(subprocess.run([sys.executable, "-c", MEMORY, *paths], capture_output=True, check=True).stdout)


def main(checkpoint, path):
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(checkpoint, Path(folder))
        adapter = f"{folder}/it.adapter"
        assert export([folder, adapter, "--for", path, "--no-verify"]) == 0
        growth = median(memory(path, adapter) - memory(path) for _ in range(3))
        print(f"the file has {Path(adapter).stat().st_size / 1e6:.1f} MB, and memory grows by {growth / 1e6:.1f}")
        loaded = Model(path, adapters={"it": adapter})
    runs = {"base": (Model(path), None), "loaded, not used": (loaded, None), "used": (loaded, "it")}
    results = {name: [] for name in runs}
    for _ in range(ROUNDS):
        prompt = random.choices(range(1000, 9000), k=128)
        for name, (model, used) in random.sample(list(runs.items()), len(runs)):
            results[name].append(model.generate(prompt, max_new_tokens=32, adapter=used, **PLAIN))
    for name in list(runs)[1:]:
        for phase in ("decode_seconds", "prefill_seconds"):
            pairs = zip(results["base"], results[name], strict=True)
            ratio = median(getattr(base, phase) / getattr(own, phase) for base, own in pairs)
            print(f"{name}: {phase.partition('_')[0]} at {ratio:.1%} of the base's rate")


if __name__ == "__main__":
    main(*sys.argv[1:])
