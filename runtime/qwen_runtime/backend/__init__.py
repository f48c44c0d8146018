"""All that touches ONNX Runtime: sessions, kernels and their caches."""

import sys

try:
    import onnxruntime  # noqa: F401
except ImportError as error:
    if sys.platform == "win32":  # which says only that a DLL failed to load
        words = "ONNX Runtime needs the Microsoft Visual C++ runtime; install its latest redistributable"
        raise ImportError(f"{words} ({error})") from error
    raise
