"""All that touches ONNX Runtime: sessions, kernels and their caches."""
