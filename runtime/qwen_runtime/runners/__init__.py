"""The ways to run a step. Each has a runner, a store for its memory, and a session of ONNX Runtime."""

import sys

try:
    import onnxruntime
except ImportError as error:
    if sys.platform == "win32":  # which says only that a DLL failed to load
        words = "ONNX Runtime needs the Microsoft Visual C++ runtime; install its latest redistributable"
        raise ImportError(f"{words} ({error})") from error
    raise

# pip does not hold a runtime that was installed by hand to our bound, and earlier ones misread experts in silence.
if [int(part) for part in onnxruntime.__version__.split(".")[:2]] < [1, 31]:
    raise ImportError(f"ONNX Runtime {onnxruntime.__version__} is too old; upgrade it to 1.31 or later")
