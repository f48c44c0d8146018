"""Run one native operator by itself, on weights that a test lays out."""

import numpy as np
import onnxruntime as ort
import torch
from onnx import helper

from qwen_export.model.float_forms import FORMS, narrowest_holding
from qwen_export.model.weights import Quantized
from qwen_export.quantize.packing import pack, widen
from qwen_runtime.runners.native import library

OUTPUT_TYPES = {
    "Rope": "ff",
    "AddNorm": "ff",
    "NormedProduct": "ff",
    "Head": "fiff",
}


class WeightFile:
    def __init__(self):
        self.data = bytearray(b"?")  # so that nothing is aligned

    def add(self, tensor):
        if tensor is None:
            return -1
        offset = len(self.data)
        self.data += tensor.contiguous().numpy().tobytes()
        return offset

    def add_matrix(self, matrix, prefix="", compact=False):
        used_bits, matrix = matrix.bits, widen(matrix) if matrix.bits in (5, 6) and not compact else matrix
        attributes = {
            "rows": matrix.shape[0],
            "columns": matrix.shape[1],
            "bits": matrix.bits,
            "used_bits": used_bits,
            "turned": int(matrix.turned),
            "order": self.add(matrix.order),
            "block": matrix.codes.shape[2],
            "codes": self.add(pack(matrix.codes, matrix.bits)),
            "scales": self.add(matrix.scales),
            "zeros": self.add(None if matrix.centred else pack(matrix.zeros, matrix.bits)),
        }
        return {prefix + name: value for name, value in attributes.items()}

    def add_floats(self, matrix, stored=torch.float32, transposed=True, holding=None, prefix=""):
        held, high_bytes = holding or narrowest_holding(matrix)
        values = (matrix.T if transposed else matrix).to(stored).contiguous().view(torch.uint8)
        attributes = {"rows": len(matrix), "columns": matrix.shape[1], "values": self.add(values)}
        attributes |= {"transposed": int(transposed), "stored": int(FORMS[stored]), "held": int(held)}
        attributes |= {"high_bytes": list(high_bytes)} if high_bytes else {}
        return {prefix + name: value for name, value in attributes.items()}


def random_matrix(rows, blocks, block, bits, zero_points=True):
    codes = torch.randint(2**bits, (rows, blocks, block), dtype=torch.uint8)
    zeros = (
        torch.randint(2**bits, (rows, blocks))
        if zero_points and bits in (4, 8)
        else torch.full((rows, blocks), 2 ** (bits - 1))
    )
    return Quantized(codes, torch.randn(rows, blocks) / 2**bits, zeros.to(torch.uint8), bits)


def run(op, file, inputs, attributes, threads=2, host_threads=1, **settings):
    """Its outputs. An input that is an array is not copied, so the cache is written in place."""
    arrays = [np.frombuffer(bytes(file.data), np.uint8), *map(np.asarray, inputs)]
    feeds = {f"in{index}": array for index, array in enumerate(arrays)}
    outputs = {f"out{index}": np.dtype(kind) for index, kind in enumerate(OUTPUT_TYPES.get(op, "f"))}

    def described(name, dtype):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)

    graph = helper.make_graph(
        [helper.make_node(op, list(feeds), list(outputs), domain="qwen_onnx", **attributes)],
        "one",
        [described(name, array.dtype) for name, array in feeds.items()],
        [described(name, dtype) for name, dtype in outputs.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("qwen_onnx", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = host_threads, 4
    options.enable_cpu_mem_arena = False  # or ASan could not see a write past an output
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for key, value in ({"threads": threads} | settings).items():
        options.add_session_config_entry(f"qwen_onnx.{key}", str(value))
    options.register_custom_ops_library(str(library.path()))
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)
    return [torch.from_numpy(output) for output in session.run(None, feeds)]


def assert_near(actual, expected, tolerance):
    """Each row's error is within this share of its length."""
    assert actual.shape == expected.shape
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert (errors <= tolerance).all(), errors.max()
