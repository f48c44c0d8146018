"""The export that a command keeps for a hub id. It takes export-onnx's arguments."""

import sys
from pathlib import Path

from filelock import FileLock

from qwen_export.cli.export import main as export_onnx
from qwen_runtime.hub.kept import is_whole, seal


def main() -> int:
    """One that outlived a killed command may still be at work, so this waits for it."""
    out = Path(sys.argv[2])
    with FileLock(out.with_name("writing")):
        if is_whole(out):
            return 0
        if (status := export_onnx(sys.argv[1:])) == 0:
            seal(out)
    return status
