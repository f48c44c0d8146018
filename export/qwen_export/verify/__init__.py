"""The gate, and what ort-eval measures."""
