"""What every ONNX Runtime session of ours has in common."""

import ctypes
import os
import re
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime as ort

from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.runners.loading import Loading
from qwen_runtime.system.machine import default_threads

_QUIET = 4  # failures come back as exceptions
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    """A subclass adds to `_options`, and opens `_session` with them."""

    maps_weights = True  # whether it goes on reading their file
    _session: Any

    def __init__(self, metadata: Metadata, asked: Loading) -> None:
        self.threads = asked.threads or default_threads(metadata.hidden_size)
        self.busy_seconds = 0.0  # spent inside ONNX Runtime
        self._options, self._run_options = ort.SessionOptions(), ort.RunOptions()
        self._options.intra_op_num_threads = self.threads
        self._options.log_severity_level = self._run_options.log_severity_level = _QUIET
        self._options.enable_mem_pattern = False  # a plan is kept for each input shape, and shapes change at every step
        if asked.models > 1:  # or its threads would spin through another model's step
            self._options.add_session_config_entry("session.force_spinning_stop", "1")
        if asked.profile_prefix is not None:
            self._options.enable_profiling, self._options.profile_file_prefix = True, str(asked.profile_prefix)
        _sessions.add(self)

    def end_profiling(self) -> Path:
        """The file of events, if it was opened with a profile prefix."""
        return Path(self._session.end_profiling())

    def _open_on_gpu(
        self, graph: str | bytes, provider: str, gpu_name: str, on_host: Collection[str] | None = None
    ) -> None:
        """ONNX Runtime falls back to the CPU in silence, node by node, so that is refused here.

        Only the nodes named by `on_host` may be there or, without that, any that do no heavy work.
        """
        self._options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            self._session = ort.InferenceSession(graph, self._options, enable_fallback=0)
        except Exception as error:
            raise QwenOnnxError(
                f"ONNX Runtime {ort.__version__} cannot load this model on {gpu_name}: {error}"
            ) from error
        parts = [part for part in self._session.get_provider_graph_assignment_info() if part.ep_name != provider]
        fallen = {node.op_type for part in parts for node in part.get_nodes() if node.name not in (on_host or ())}
        if on_host is None:
            fallen = {kind for kind in fallen if re.search("MatMul|Gemm|Attention|Norm|MoE", kind)}
        if fallen:
            raise QwenOnnxError(f"{gpu_name} has no kernel for {', '.join(sorted(fallen))} as this model needs it")

    @contextmanager
    def _running(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        except Exception as error:  # ONNX Runtime raises types of its own
            raise QwenOnnxError(f"ONNX Runtime failed: {error}") from error
        self.busy_seconds += time.perf_counter() - started


def _never_free_inherited() -> None:
    """Freeing a session waits for its threads, which a forked child does not have. Exiting would free it too."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_inherited)
