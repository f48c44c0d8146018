"""export-onnx"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from qwen_runtime.backend.machine import usable_cores
from qwen_runtime.cli.common import Parser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("export-onnx", "Export a Qwen2, Qwen3 or Llama checkpoint to a verified ONNX file.")
    parser.add_argument("source", metavar="SOURCE", help="a safetensors file, a checkpoint folder or a hub id")
    parser.add_argument("out", type=Path, metavar="OUT.onnx", help="the weights go beside it, in OUT.onnx.data")
    precisions = ["fp32", "int8", "int4", "fp16", "bf16"]
    parser.add_argument("--precision", choices=precisions, help="of the weights; default: fp32, or bf16 for cuda")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="whose kernels to write the graph for")
    parser.add_argument("--activations", choices=["bf16", "fp16"], help="for int8 and int4 on cuda; default: bf16")
    parser.add_argument("--graph", choices=["fused", "portable"], default="fused", help="portable: standard ONNX only")
    parser.add_argument("--single-file", action="store_true", help="put the weights inside OUT.onnx (under 2 GiB)")
    parser.add_argument(
        "--layout", choices=["file", "hub"], default="file", help="hub: OUT is a folder for genai and transformers.js"
    )
    calibration = parser.add_mutually_exclusive_group()
    calibration.add_argument(
        "--calibration", type=Path, metavar="FILE", help="text to calibrate int4 on; default: the model writes its own"
    )
    calibration.add_argument("--no-calibration", action="store_true", help="round int4 to nearest: quick, but worse")
    parser.add_argument("--no-verify", action="store_true", help="skip the comparison with the torch definition")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the error layer by layer")
    return run_command(parser, _export, argv)


def _export(arguments: argparse.Namespace) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then takes huge pages, which fault far less often
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    import torch

    from qwen_export.export import export
    from qwen_export.recipe import Recipe

    torch.set_num_threads(usable_cores())
    device_type = "bf16" if arguments.device == "cuda" else "fp32"
    precision = arguments.precision or device_type
    recipe = Recipe(
        precision=precision,
        activations=arguments.activations or (device_type if precision.startswith("int") else precision),
        device=arguments.device,
        graph=arguments.graph,
        layout=arguments.layout,
        single_file=arguments.single_file,
        calibrate=arguments.calibration is not None or (precision == "int4" and not arguments.no_calibration),
        calibration_text=arguments.calibration,
    )
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, so that no litter is left
    try:
        export(arguments.source, arguments.out, recipe, not arguments.no_verify, arguments.verbose)
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error):  # how torch reports it
            raise MemoryError from error
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
