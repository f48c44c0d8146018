"""Run a file written by export-onnx on ONNX Runtime, without torch."""

import importlib.util
import os

__version__ = "0.1.0"

# ONNX Runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
if importlib.util.find_spec("onnxruntime") is None:
    raise ModuleNotFoundError('ONNX Runtime is missing; pip install "./runtime[cpu]" or "./runtime[cuda]"')

from qwen_runtime.errors import InputError, QwenOnnxError
from qwen_runtime.loaded import Info
from qwen_runtime.model import Model
from qwen_runtime.options import GenerateOptions
from qwen_runtime.result import Result
from qwen_runtime.streams import AsyncStream, Stream
from qwen_runtime.text.calls import ToolCall
from qwen_runtime.text.reply import Delta

__all__ = [
    "AsyncStream",
    "Delta",
    "GenerateOptions",
    "Info",
    "InputError",
    "Model",
    "QwenOnnxError",
    "Result",
    "Stream",
    "ToolCall",
]
