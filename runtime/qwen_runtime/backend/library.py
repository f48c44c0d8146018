"""Find the operator library that pip built from runtime/native."""

import ctypes
import functools
import itertools
import os
import sys
from pathlib import Path

# Both are for tests and benchmarks.
PATH_VARIABLE, INSTRUCTION_SET_VARIABLE = "QWEN_ONNX_LIBRARY", "QWEN_ONNX_INSTRUCTION_SET"
_FILE_NAME = "qwen_kernels.dll" if sys.platform == "win32" else "libqwen_kernels.so"


def path() -> Path:
    return Path(os.environ.get(PATH_VARIABLE) or Path(__file__).with_name(_FILE_NAME))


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


@functools.cache
def _load(file: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(file))
    library.QwenInstructionSet.argtypes, library.QwenInstructionSet.restype = [ctypes.c_size_t], ctypes.c_char_p
    return library
