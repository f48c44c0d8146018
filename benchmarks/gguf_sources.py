"""KL divergence from the original, of GGUF files in llama.cpp and of our exports of them."""

import argparse
import shutil
import sys
from pathlib import Path

from contenders import build_gguf, build_ours, run
from quality import SIZE, WINDOWS, llama_figures
from qwen_export.verify.quality import cut_windows, from_all_logits, original_logits, score
from qwen_runtime import Model
from qwen_runtime.for_export import tokenize_file
from qwen_runtime.format.modelfile import read_metadata

KINDS = ("Q8_0", "Q5_K_M", "Q4_K_M", "IQ4_NL", "Q4_0")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder with real weights")
    parser.add_argument("work", type=Path, help="a folder for its models; those already there are reused")
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, with its programs in build/bin")
    parser.add_argument("--text", type=Path, required=True)
    arguments = parser.parse_args()
    checkpoint, work, llama_cpp, text = arguments.checkpoint, arguments.work, arguments.llama_cpp, arguments.text
    metadata = read_metadata(build_ours(checkpoint, work, "int8"))
    windows = cut_windows(tokenize_file(text, metadata), SIZE, WINDOWS)
    original, out = list(original_logits(str(checkpoint), windows, metadata)), work / "from-gguf/model.onnx"

    def ours(file, *flags):
        run(Path(sys.executable).with_name("export-onnx"), file, out, "--no-verify", *flags)
        kl = score(from_all_logits(Model(out).logits), windows, iter(original))["kl"]
        return f"{kl:.4f}, as {read_metadata(out).precision}"

    print("| File | In llama.cpp | `--precision fp32` | Our default | `--no-calibration` |\n" + "| --- " * 5 + "|")
    for kind in KINDS:
        file = build_gguf(checkpoint, work, kind, llama_cpp)
        cells = [kind, f"{llama_figures(checkpoint, work, file, llama_cpp, text)['kl']:.4f}"]
        cells += [ours(file, "--precision", "fp32").partition(",")[0], ours(file), ours(file, "--no-calibration")]
        print("|", " | ".join(cells), "|", flush=True)
    shutil.rmtree(out.parent)


if __name__ == "__main__":
    main()
