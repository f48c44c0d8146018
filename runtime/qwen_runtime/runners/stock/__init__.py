"""The file's own graph, on the kernels of ONNX Runtime."""
