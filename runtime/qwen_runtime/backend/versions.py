"""Files that some of the ONNX Runtime versions that we support cannot run, or would run wrongly, on stock kernels."""

from pathlib import Path

import onnxruntime as ort

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.modelfile import initializer_shapes


def check_onnxruntime(path: Path, metadata: Metadata, device: str) -> None:
    if metadata.graph != "fused":
        return
    version = tuple(int(part) for part in ort.__version__.split(".")[:2])
    if version < (1, 25) and metadata.recurrent_layers:
        raise InputError(
            f"{path}: the stock kernels of ONNX Runtime {ort.__version__} have no DeltaNet; "
            "upgrade onnxruntime to 1.25 or later, or export it again with --graph portable"
        )
    if version < (1, 31) and device == "cuda" and any(".experts." in name for name in initializer_shapes(path)):
        raise InputError(f"{path}: onnxruntime-gpu {ort.__version__} gets experts wrong; upgrade to 1.31 or later")
    if version < (1, 31) and _has_experts_taken_for_unblocked(initializer_shapes(path)):
        raise InputError(
            f"{path}: the stock kernels of ONNX Runtime {ort.__version__} misread its experts, whose rows are one "
            "block; upgrade onnxruntime to 1.31 or later, or use the native kernels"
        )


def _has_experts_taken_for_unblocked(shapes: dict[str, list[int]]) -> bool:
    """Before 1.31, QMoE reads a stack with one block a row as if it had no blocks.

    In the first stack, that makes it reject the other tensors' shapes. In the second, it silently takes 4-bit zero
    points from the wrong rows. The other cases come out right.
    """
    for stem in [name.removesuffix("down.scales") for name in shapes if name.endswith(".experts.down.scales")]:
        first_blocks, second_blocks = shapes[stem + "gate_up.scales"][-1], shapes[stem + "down.scales"][-1]
        first_zeros, second_zeros = stem + "gate_up.zeros" in shapes, stem + "down.zeros" in shapes
        expert_size, row_bytes = shapes[stem + "gate_up.codes"][1] // 2, shapes[stem + "down.codes"][-1]
        if first_blocks == 1 and (first_zeros or second_zeros or second_blocks > 1):
            return True
        if second_blocks == 1 and second_zeros and row_bytes < expert_size:
            return True
    return False
