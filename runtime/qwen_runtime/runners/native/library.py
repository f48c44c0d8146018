"""Find the operator library that pip built from runtime/native."""

import ctypes
import functools
import itertools
import os
import sys
from pathlib import Path
from typing import Any

from qwen_runtime.format.contract import KEY_PREFIX

# Both are for tests and benchmarks.
PATH_VARIABLE, INSTRUCTION_SET_VARIABLE = "QWEN_ONNX_LIBRARY", "QWEN_ONNX_INSTRUCTION_SET"
_FILE_NAME = "qwen_kernels.dll" if sys.platform == "win32" else "libqwen_kernels.so"


def path() -> Path:
    """Other hosts are told to find it there too."""
    return Path(os.environ.get(PATH_VARIABLE) or Path(__file__).parents[2] / "backend" / _FILE_NAME)


def why_unusable() -> str:
    """Empty if the library loads."""
    if not path().is_file():
        return "they were not built when qwen-onnx was installed; install a C++ compiler, then qwen-onnx again"
    try:
        _load(path())
    except OSError as error:
        return f"their library does not load here ({error}); install qwen-onnx again from source"
    return ""


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first. The last is always "scalar"."""
    names = map(_load(path()).QwenInstructionSet, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def instruction_set() -> str:
    return os.environ.get(INSTRUCTION_SET_VARIABLE) or instruction_sets()[0]


def register(options: Any, exact: bool, **settings: object) -> None:
    """With a session's options, for weights that are mapped."""
    settings |= {"instruction_set": instruction_set(), "exact": int(exact), "weights_are_mapped": 1}
    for key, value in settings.items():
        options.add_session_config_entry(KEY_PREFIX + key, str(value))
    options.register_custom_ops_library(str(path()))


@functools.cache
def _load(file: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(file))
    library.QwenInstructionSet.argtypes, library.QwenInstructionSet.restype = [ctypes.c_size_t], ctypes.c_char_p
    return library
