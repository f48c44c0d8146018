"""Export a Qwen checkpoint to ONNX. The export-onnx command is this package's only public surface."""

import qwen_runtime  # noqa: F401  (turns ONNX Runtime's telemetry off before anything imports it)
