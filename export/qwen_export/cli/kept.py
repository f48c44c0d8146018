"""The export that a command keeps for a hub id. Its arguments are the id, with its commit, and the output."""

import logging
import sys
from pathlib import Path

from filelock import FileLock

from qwen_export.cli.export import main as export_onnx
from qwen_export.progress import say
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.mtp import mtp_head
from qwen_export.read.tensors import FLAGS, MTP, VISION
from qwen_export.read.tower import TowerReader
from qwen_export.recipe import Recipe
from qwen_export.write.native_graph import why_stock_only
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Task
from qwen_runtime.hub.kept import PRECISION, is_whole, seal
from qwen_runtime.runners.native import library


def main() -> int:
    """One that outlived a killed command may still be at work, so this waits for it."""
    out = Path(sys.argv[2])
    with FileLock(out.with_name("writing")):
        if is_whole(out):
            return 0
        try:
            flags, parts = _flags_for(sys.argv[1])
        except (InputError, OSError) as error:
            say(str(error))
            return 1
        status = export_onnx([*sys.argv[1:], *flags, *parts])
        if status == 1 and parts:
            say(f"exporting the text model alone, without {' and '.join(parts)}")
            status = export_onnx([*sys.argv[1:], *flags])
        if status == 0:
            seal(out)
    return status


def _flags_for(source: str) -> tuple[list[str], list[str]]:
    """Those of a quick export, and those that keep every part that can be exported."""
    logging.disable(logging.WARNING)  # the export gives the same notices
    try:
        checkpoint = Checkpoint(source)
        parts = [part for part in (VISION, MTP) if checkpoint.has(part) and checkpoint.config.task == Task.GENERATE]
        flags = ["--no-calibration"] if checkpoint.source.rounding else ["--precision", PRECISION]
        return flags, [FLAGS[part] for part in parts if _can_keep(source, part)]
    finally:
        logging.disable(logging.NOTSET)


def _can_keep(source: str, part: str) -> bool:
    try:
        checkpoint = Checkpoint(source, kept=[part])
        if part == VISION:
            TowerReader(checkpoint)
        elif reason := why_stock_only(mtp_head(checkpoint).config, Recipe(PRECISION)) or library.why_unusable():
            raise InputError(f"it needs the native kernels, but {reason}")
    except InputError as error:
        say(f"the {part} part is left out: {error}")
        return False
    return True
