"""Run a written graph in exact float32 arithmetic, with every layer's output exposed.

Fast kernels round their activations, which would hide a small fault. This run leaves only the wiring and the bytes.
"""

import base64
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qwen_export.model.ops.portable import LABEL_PREFIX
from qwen_export.verify.probe import sight_at
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format import contract
from qwen_runtime.runners.base import Floats
from qwen_runtime.runners.sight import Placed, sight_feeds
from qwen_runtime.system.machine import usable_cores

_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def trace(
    path: Path, metadata: contract.Metadata, chunks: list[list[int]], images: Sequence[Placed] = ()
) -> dict[str, Floats]:
    """Each stage's output at every position, in order. The cache grows, as it does in a simple host."""
    model = ir.load(path)
    labelled = [value for node in model.graph for value in node.outputs if str(value.name).startswith(LABEL_PREFIX)]
    use_exact_arithmetic(model.graph)
    for value in labelled:
        value.dtype = ir.DataType.FLOAT
        model.graph.outputs.append(value)
    traced = path.with_suffix(".traced")
    ir.save(model, traced, format="protobuf")

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.disable_prepacking", "1")  # weights stay mapped, not copied
    names = [*(str(value.name) for value in labelled), contract.LOGITS]
    past = [np.zeros((1, *shape), np.float32) for shape in metadata.past_shapes(0)]
    steps, total = [], 0
    try:
        # Folding would hold every widened weight at once.
        session = ort.InferenceSession(
            str(traced), options, ["CPUExecutionProvider"], disabled_optimizers=["ConstantFolding"]
        )
        for chunk in chunks:
            total += len(chunk)
            feeds = {
                **sight_feeds([sight_at(images, total - len(chunk), len(chunk))], [len(chunk)]),
                contract.INPUT_IDS: np.array([chunk], np.int64),
                contract.ATTENTION_MASK: np.ones((1, total), np.int64),
                contract.LOGITS_TO_KEEP: np.array(len(chunk), np.int64),
                **dict(zip(contract.past_names(metadata.layers, metadata.recurrent_layers), past, strict=True)),
            }
            outputs = session.run(names + contract.present_names(metadata.layers, metadata.recurrent_layers), feeds)
            steps.append(outputs[: len(names)])
            past = outputs[len(names) :]
    except Exception as error:
        raise QwenOnnxError(f"verification failed: ONNX Runtime cannot run the graph: {error}") from error
    finally:
        traced.unlink()
    return {
        name.removeprefix(LABEL_PREFIX): np.concatenate([step[index][0] for step in steps])
        for index, name in enumerate(names)
    }


def check_opens(path: Path, metadata: contract.Metadata) -> contract.Metadata:
    _check_opens(str(path), path.parent, may_lack_kernels=metadata.device != "cpu")
    return metadata


def check_gpu_graph_opens(path: Path, metadata: contract.Metadata) -> contract.Metadata:
    """Its arithmetic is checked on each GPU, at load."""
    if metadata.gpu_graph:
        _check_opens(base64.b64decode(metadata.gpu_graph), path.parent, may_lack_kernels=True)
    return metadata


def _check_opens(graph: str | bytes, folder: Path, may_lack_kernels: bool) -> None:
    """ONNX Runtime checks a graph's types before it looks for kernels, so that much needs no GPU."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    try:
        ort.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:
        if not may_lack_kernels or "NOT_IMPLEMENTED" not in str(error):
            raise QwenOnnxError(f"ONNX Runtime cannot load the graph: {error}. Nothing was written") from error


def use_exact_arithmetic(graph: ir.Graph) -> None:
    """Turn off the rounding of activations, and widen fp16 and bf16 to float32."""
    for node in graph:
        if node.op_type == "MatMulNBits":
            node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", 1)
        elif node.op_type == "Cast" and node.attributes["to"].value in _HALF_TYPES:
            node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
    for value in (*graph.inputs, *graph.outputs):
        if value.dtype in _HALF_TYPES:
            value.dtype = ir.DataType.FLOAT
    for value in graph.initializers.values():
        if value.dtype in _HALF_TYPES:
            readers = value.uses()
            widen = ir.node("Cast", [value], {"to": ir.DataType.FLOAT}, name=f"widen.{value.name}")
            widen.outputs[0].name = f"{value.name}.float32"
            graph.insert_before(graph[0], widen)
            for reader, index in readers:
                reader.replace_input_with(index, widen.outputs[0])
