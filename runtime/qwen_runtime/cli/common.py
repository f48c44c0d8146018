"""What every command shares: one-line errors, safe output, and the flags that load a model."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from qwen_runtime.errors import InputError, QwenOnnxError


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def run_command(parser: Parser, command: Callable[[argparse.Namespace], int | None], argv: Sequence[str] | None) -> int:
    """Run a command, and turn every failure that a user can cause into one line and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    logging.basicConfig(format=f"{parser.prog}: %(message)s")
    arguments = parser.parse_args(argv)
    try:
        status = command(arguments)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 141
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except MemoryError:
        message = "out of memory"
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except QwenOnnxError as error:
        message = str(error)
    print(f"{parser.prog}: error: {' '.join(message.split())}", file=sys.stderr)
    return 1


def add_model_arguments(parser: Parser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx", help="a file written by export-onnx")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the one that it was exported for")
    parser.add_argument("--threads", type=int, metavar="N", help="default: the cores that this process may use")
    parser.add_argument(
        "--cuda-graph", action=argparse.BooleanOptionalAction, default=True, help="capture the decode step on CUDA"
    )


def model_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"device": arguments.device, "threads": arguments.threads, "cuda_graph": arguments.cuda_graph}


def read_text(path: Path | None, limit: int = -1) -> str:
    """Up to `limit` characters of a UTF-8 file, or of standard input, with any line ends as \\n."""
    name = path or "standard input"
    try:
        with open(path or sys.stdin.fileno(), encoding="utf-8-sig", closefd=path is not None) as file:
            text = file.read(limit)
    except UnicodeDecodeError as error:
        raise InputError(f"{name}: not UTF-8 text ({error.reason}); save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{name}: has NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    return text


def integers(text: str) -> list[int]:
    return [int(part) for part in text.replace(",", " ").split()]
