"""Hold a compact export to the ordinary one that passed the gate."""

from pathlib import Path

import numpy as np

from qwen_export.verify.errors import describe, refuse
from qwen_export.verify.native import trace_native
from qwen_export.verify.probe import probe_ids
from qwen_runtime.format.modelfile import read_metadata


def check_same_bits(ordinary: Path, compact: Path) -> None:
    chunks = [probe_ids(read_metadata(ordinary))]
    expected, actual = (trace_native(path, read_metadata(path), chunks, "fp32") for path in (ordinary, compact))
    for stage, rows in expected.items():
        if not np.array_equal(actual[stage], rows):
            refuse(f"{describe(stage)} is the first at which the compact file differs from the ordinary one")
