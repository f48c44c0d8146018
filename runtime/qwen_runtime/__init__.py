"""Run a file written by export-onnx on ONNX Runtime, without torch."""

import os

# ONNX Runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from qwen_runtime.errors import InputError, QwenOnnxError
from qwen_runtime.model import Model
from qwen_runtime.reply import Delta, ToolCall
from qwen_runtime.result import Result

__all__ = ["Delta", "InputError", "Model", "QwenOnnxError", "Result", "ToolCall"]
