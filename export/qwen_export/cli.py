"""export-onnx"""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from qwen_runtime.cli.common import Parser, run_command
from qwen_runtime.threads import usable_cores


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("export-onnx", "Export a Qwen2, Qwen3 or Llama checkpoint to a verified ONNX file.")
    parser.add_argument("source", metavar="SOURCE", help="a safetensors file, a checkpoint folder or a hub id")
    parser.add_argument("out", type=Path, metavar="OUT.onnx", help="the weights go beside it, in OUT.onnx.data")
    parser.add_argument("--precision", choices=["fp32", "int8", "int4"], default="fp32", help="default: fp32")
    parser.add_argument("--graph", choices=["fused", "portable"], default="fused", help="portable: standard ONNX only")
    parser.add_argument("--no-verify", action="store_true", help="skip the comparison with the torch definition")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the error layer by layer")
    return run_command(parser, _export, argv)


def _export(arguments: argparse.Namespace) -> None:
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    import torch

    from qwen_export.export import export
    from qwen_export.recipe import Recipe

    torch.set_num_threads(usable_cores())
    recipe = Recipe(precision=arguments.precision, graph=arguments.graph)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, so that no litter is left
    try:
        export(arguments.source, arguments.out, recipe, not arguments.no_verify, arguments.verbose)
    finally:
        signal.signal(signal.SIGTERM, previous)
