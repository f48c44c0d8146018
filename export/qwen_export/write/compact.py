"""A compact export: the same weights at their true width, written beside the ordinary ones, whose place they then take.

So the gate sees an ordinary file, and only has to find that the native kernels cannot tell the two apart.
"""

import os
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from qwen_export.write import bundle
from qwen_export.write.graph import IR_VERSION, OPSET
from qwen_runtime.format import contract
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.modelfile import read_metadata

DATA, GRAPH = "compact", "compact.onnx"
REFUSAL = "CompactFileNeedsTheNativeKernels"


def stage(folder: Path, metadata: Metadata) -> None:
    """`metadata` has the compact data's size, id and native graph."""
    bundle.save_graph(_refusal(), replace(metadata, compact=True), folder / GRAPH)


def take_over(folder: Path, checked: Metadata) -> tuple[ir.Model, Metadata]:
    """With all that the checks found of the ordinary file."""
    found = {name: getattr(checked, name) for name in ("verification", "test_vectors", "native_cache_type")}
    metadata = replace(read_metadata(folder / GRAPH), data_file=bundle.STAGED_DATA, **found)
    bundle.close_dropped_sessions()
    os.replace(folder / DATA, folder / bundle.STAGED_DATA)
    return _refusal(), metadata


def _refusal() -> ir.Model:
    """Any ONNX Runtime says that it does not know this operator, whose name is the reason."""
    ids = ir.val(contract.INPUT_IDS, ir.DataType.INT64, ["batch_size", "sequence_length"])
    logits = ir.val(contract.LOGITS, ir.DataType.FLOAT, ["batch_size", "kept_length", "vocab_size"])
    node = ir.node(REFUSAL, [ids], domain=contract.NATIVE_DOMAIN, outputs=[logits], name="refusal")
    opsets = {"": OPSET, contract.NATIVE_DOMAIN: 1}
    graph = ir.Graph([ids], [logits], nodes=[node], opset_imports=opsets, name="compact")
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="qwen-onnx")
