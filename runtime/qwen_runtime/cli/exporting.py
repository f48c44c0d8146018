"""Export a checkpoint from the hub, once. The exporter runs in a process of its own, so torch never enters this one."""

import importlib.util
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from qwen_runtime.errors import InputError, QwenOnnxError
from qwen_runtime.hub.ids import HubId
from qwen_runtime.hub.kept import is_whole

# Not by its script, which may be off the PATH or belong to another install. -P keeps the current folder's modules out.
_EXPORTER = [sys.executable, "-P", "-c", "import sys; from qwen_export.cli.kept import main; sys.exit(main())"]


def export_once(pinned: HubId, out: Path) -> None:
    from filelock import FileLock, Timeout  # late, since it is slow to import

    name = str(pinned._replace(revision=""))
    if importlib.util.find_spec("qwen_export") is None:
        raise InputError(
            f"{name}: is a checkpoint, and exporting it needs torch; install the qwen-onnx wheel, "
            "or run `pip install .` in the source"
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out.with_name("lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _say(f"{name}: waiting for another process that is exporting it")
        lock.acquire()
    try:
        if is_whole(out):
            return
        _say(f"{name}: is a checkpoint; exporting it, which is done once")
        status = _run([*_EXPORTER, str(pinned), str(out)])
    finally:
        lock.release()
    if status:
        cause = f"was ended by signal {-status}, perhaps for lack of memory" if status < 0 else "failed, as said above"
        raise QwenOnnxError(f"{name}: the export {cause}")
    _say(
        f"{name}: is kept as {out}\n"
        f"for another precision, run `export-onnx {shlex.quote(name)} out.onnx --precision int5`, and give out.onnx"
    )


def _run(command: list[str]) -> int:
    """Standard input and output stay this command's own. Whatever ends it ends the exporter, which then tidies up."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        exporter = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        try:
            return exporter.wait()
        finally:
            exporter.terminate()
            exporter.wait()
    finally:
        signal.signal(signal.SIGTERM, previous)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
