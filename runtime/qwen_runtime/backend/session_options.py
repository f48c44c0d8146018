"""What every ONNX Runtime session of ours is opened with."""

from pathlib import Path
from typing import Any

import onnxruntime as ort

from qwen_runtime.backend.machine import usable_cores
from qwen_runtime.errors import InputError

_MAX_THREADS = 1024


def session_options(threads: int | None, profile_prefix: Path | None, shares_cores: bool) -> Any:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MAX_THREADS):
        raise InputError(f"threads must be from 1 to {_MAX_THREADS}, not {threads}")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    options.log_severity_level = 4  # failures come back as exceptions
    options.enable_mem_pattern = False  # a plan is kept for each input shape, and shapes change at every step
    if shares_cores:  # or its threads would spin through another model's step
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile_prefix is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
    return options
