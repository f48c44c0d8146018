"""The one thread that touches a GPU, for every model in the process.

On CUDA, a captured graph belongs to its thread. WebGPU crashes if one thread frees a buffer while another is at work.
"""

import atexit
import functools
import os
import threading
import traceback
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar, cast

from qwen_runtime.errors import QwenOnnxError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()  # which is safe from the garbage collector, and from Ctrl-C
_starting = threading.Lock()


def on_gpu_thread(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """It must call no other such function."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        with _starting:
            if _started_in() != os.getpid():
                raise QwenOnnxError(
                    "a forked process cannot use its parent's GPU; start it with multiprocessing's spawn"
                )
        outcomes: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

        def job() -> None:
            try:
                outcomes.put((function(*arguments, **named), None))
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they may hold the GPU's buffers
                outcomes.put((None, error))

        _jobs.put(job)
        result, error = outcomes.get()
        if error is not None:
            raise error
        return cast(Result, result)

    return call


def free_on_gpu_thread(owner: object) -> None:
    """Its attributes, once it is gone. None of them may refer to it."""
    weakref.finalize(owner, _jobs.put, vars(owner).clear).atexit = False


@functools.cache
def _started_in() -> int:
    threading.Thread(target=_work, name="qwen-onnx gpu", daemon=True).start()
    atexit.register(_finish)
    return os.getpid()


def _work() -> None:
    while True:
        _jobs.get()()


def _finish() -> None:
    """Python would stop a daemon thread in the middle of a job."""
    if _started_in() == os.getpid():
        on_gpu_thread(lambda: None)()
