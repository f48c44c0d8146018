"""Build each contender's model from one checkpoint, with the settings that are fairest to it."""

import json
import subprocess
import sys
from pathlib import Path

THREADS = 2
GGUF_TYPES = {"int4": ["Q4_0"], "int5": ["Q5_K_M"], "int6": ["Q6_K"], "int8": ["Q8_0"], "fp32": ["F16", "BF16"]}
FORMATS = [
    *(f"ours {kind}" for kind in ("int4", "int5", "int6", "int8")),
    *(f"llama.cpp {kind}" for kind in ("Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")),
    *(f"genai {kind}" for kind in ("int4", "mixed", "int8")),
]


def run(*command, with_errors=True):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr if with_errors else done.stdout


def file_megabytes(path):
    files = [path] if path.suffix == ".gguf" else (path if path.is_dir() else path.parent).iterdir()
    return sum(file.stat().st_size for file in files) / 1e6


def build_ours(checkpoint, work, precision, *flags, quick=False):
    """A quick file is good for measuring speed and size only."""
    command, folder = [Path(sys.executable).with_name("export-onnx")], f"ours-{precision}{''.join(flags)}"
    if quick and precision in ("int4", "int5", "int6"):
        command, folder = [sys.executable, Path(__file__).with_name("quick_export.py")], f"{folder}-quick"
    out = work / folder / "model.onnx"
    if not out.exists():
        run(*command, checkpoint, out, "--precision", precision, *flags)
    return out


def build_genai(checkpoint, work, precision, *options):
    out = work / "-".join(["genai", precision, *options])
    path = out / "genai_config.json"
    if not path.exists():
        builder = (sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-c", work / "cache")
        run(*builder, "-i", checkpoint, "-o", out, "-p", precision, "--extra_options", "hf_token=false", *options)
        config = json.loads(path.read_text())
        config["model"]["decoder"]["session_options"]["intra_op_num_threads"] = THREADS
        path.write_text(json.dumps(config))
        tokenizer = out / "tokenizer_config.json"  # genai does not know the class that transformers saves for Qwen3.5
        tokenizer.write_text(tokenizer.read_text().replace("Qwen3_5Tokenizer", "Qwen2Tokenizer"))
    return out


def build_gguf(checkpoint, work, kind, llama_cpp, importance_text=None):
    source = "F32" if kind == "F32" else "BF16"  # the checkpoints' own type
    full, out, importance = work / f"{source}.gguf", work / f"{kind}.gguf", work / "importance.gguf"
    if not out.exists() and not full.exists():
        flags = ["--no-mtp"] if "qwen3_5" in (checkpoint / "config.json").read_text() else []
        run(
            sys.executable,
            llama_cpp / "convert_hf_to_gguf.py",
            checkpoint,
            "--outfile",
            full,
            "--outtype",
            source.lower(),
            *flags,
        )
    if importance_text and not importance.exists():
        # From the kind of text that is scored, which favours it, but from far past those windows.
        sizes = ("-c", 512, "--chunks", 16, "--from-chunk", 100, "--no-ppl", "-t", THREADS)
        run(llama_cpp / "build/bin/llama-imatrix", "-m", full, "-f", importance_text, "-o", importance, *sizes)
    if not out.exists():
        run(
            llama_cpp / "build/bin/llama-quantize",
            *(["--imatrix", importance] if importance_text else []),
            full,
            out,
            kind,
        )
    return out


def build_named(checkpoint, work, name, llama_cpp, *, for_speed=False, quick=False, importance_text=None):
    """A name is one of FORMATS."""
    maker, kind = name.split()
    if maker == "ours":
        return build_ours(checkpoint, work, kind, quick=quick)
    if maker == "llama.cpp":
        return build_gguf(checkpoint, work, kind, llama_cpp, None if kind == "Q8_0" else importance_text)
    options = ["prune_lm_head=true"] * for_speed + ["algo_config=k_quant_mixed"] * (kind == "mixed")
    return build_genai(checkpoint, work, "int4" if kind == "mixed" else kind, *options)
