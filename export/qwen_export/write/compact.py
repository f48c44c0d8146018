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

DATA, GRAPH = "compact", "compact.onnx"
REFUSAL = "CompactFileNeedsTheNativeKernels"
_OWN_ENTRIES = (
    "compact",
    "data_bytes",
    "data_id",
    "native_graph",
    "mtp_model_graph",
    "mtp_head_graph",
    "tower_graph",
    "native_tower_graph",
)


def stage(folder: Path, metadata: Metadata) -> None:
    """`metadata` has the compact data's size, id and native graph."""
    bundle.save_graph(_refusal(), replace(metadata, compact=True, data_file=DATA), folder / GRAPH)


def take_over(folder: Path, ordinary: Metadata, compact: Metadata) -> tuple[ir.Model, Metadata]:
    model, metadata = _refusal(), replace(ordinary, **{name: getattr(compact, name) for name in _OWN_ENTRIES})
    bundle.close_dropped_sessions()
    os.replace(folder / DATA, folder / bundle.STAGED_DATA)
    bundle.save_graph(model, metadata, folder / bundle.STAGED_GRAPH)
    return model, metadata


def _refusal() -> ir.Model:
    """Any ONNX Runtime says that it does not know this operator, whose name is the reason."""
    ids = ir.val(contract.INPUT_IDS, ir.DataType.INT64, ["batch_size", "sequence_length"])
    logits = ir.val(contract.LOGITS, ir.DataType.FLOAT, ["batch_size", "kept_length", "vocab_size"])
    node = ir.node(REFUSAL, [ids], domain=contract.NATIVE_DOMAIN, outputs=[logits], name="refusal")
    opsets = {"": OPSET, contract.NATIVE_DOMAIN: 1}
    graph = ir.Graph([ids], [logits], nodes=[node], opset_imports=opsets, name="compact")
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="qwen-onnx")
