"""Where the runners' shared tests and tests/gpu run. `make test-webgpu` and `make test-cuda` set it."""

import os

DEVICE = os.environ.get("QWEN_ONNX_TEST_DEVICE", "cpu")
