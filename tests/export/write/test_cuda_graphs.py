"""Graphs for other hosts on CUDA, and how a GPU is refused. tests/gpu has all that needs one."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from checkpoints import (
    cut,
    edit_tensors,
    shared_cache_logits,
    some_ids,
    transformers_logits,
)
from mutations import dropped_bias, wrap
from qwen_export.cli import main
from qwen_export.model.ops.portable import PortableOps
from qwen_runtime import InputError, Model, QwenOnnxError
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners import cuda
from qwen_runtime.runners.cuda import Gpu, cuda_installed

pytestmark = pytest.mark.skipif(cuda_installed(), reason="these tests are for the CPU build of ONNX Runtime")

IDS = some_ids(24)
CUDA = ("--device", "cuda")
FP16 = (*CUDA, "--precision", "fp16")
INT4 = (*CUDA, "--precision", "int4")
INT8_FP16 = (*CUDA, "--precision", "int8", "--activations", "fp16")
HALF = {"FLOAT16", "BFLOAT16"}
# Each operator's first input, from ONNX Runtime's docs/OperatorKernels.md and cuda_contrib_kernels.cc.
CUDA_KERNELS = {
    **dict.fromkeys(["Gemm", "MatMul", "MatMulNBits", "GroupQueryAttention", "QuickGelu"], HALF),
    **dict.fromkeys(["SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization", "Split"], HALF),
    **dict.fromkeys(["Mul", "Reshape"], HALF | {"INT64"}),
    **dict.fromkeys(["Add", "Sub", "Cast", "Concat", "Gather", "Shape", "Slice"], HALF | {"INT64", "FLOAT"}),
    **dict.fromkeys(["Clip", "Div", "Relu"], frozenset({"FLOAT"})),
    "ReduceSum": {"INT64", "FLOAT"},
    "GatherBlockQuantized": {"UINT8"},
    "Unsqueeze": HALF | {"UINT8"},
}
HOST_INPUTS = {"Reshape": {1}, "Slice": {1, 2, 3}, "Split": {1}, "ReduceSum": {1}, "GroupQueryAttention": {6}}


def pretend_gpu(monkeypatch, driver=(13, 9)):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Skip loading CUDA DLLs"))
    monkeypatch.setattr(cuda, "read_gpu", lambda: driver and Gpu("A GPU", *driver, 2**30))
    monkeypatch.setattr(onnxruntime.SessionOptions, "add_provider", lambda *_: None)


@pytest.mark.parametrize("flags", [CUDA, FP16, INT4, INT8_FP16], ids=" ".join)
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_every_node_has_a_cuda_kernel_and_nothing_crosses_to_the_host(export_of, family, flags):
    graph = onnx.load(export_of(family, *flags), load_external_data=False).graph
    name_of = onnx.TensorProto.DataType.Name
    types = {tensor.name: name_of(tensor.data_type) for tensor in graph.initializer}
    constants = set(types)
    types |= {value.name: name_of(value.type.tensor_type.elem_type) for value in graph.input}
    on_host = {"num_logits_to_keep"}
    for node in graph.node:
        first = types[node.input[0]]
        assert first in CUDA_KERNELS[node.op_type], (node.op_type, first)
        result = {"Shape": "INT64", "GatherBlockQuantized": types.get(node.input[min(2, len(node.input) - 1)])}
        result["Cast"] = name_of(node.attribute[0].i) if node.op_type == "Cast" else None
        types |= dict.fromkeys(node.output, result.get(node.op_type, first))
        # Capture refuses a graph that copies between host and device.
        variables = {index: name for index, name in enumerate(node.input) if name and name not in constants}
        if node.op_type == "Shape" or (variables and set(variables.values()) <= on_host):
            on_host |= set(node.output)
        elif not variables:
            constants |= set(node.output)
        else:
            wanted = HOST_INPUTS.get(node.op_type, set())
            assert all((name in on_host) == (index in wanted) for index, name in variables.items()), node
    assert types["logits"] == "FLOAT"


@pytest.mark.parametrize(("flags", "limit"), [(FP16, 0.005), (INT8_FP16, 0.03)], ids=["fp16", "int8"])
def test_half_precision_numbers_on_the_cpu_provider(checkpoint_of, export_of, flags, limit):
    expected = transformers_logits(checkpoint_of("qwen3"), IDS)
    logits = shared_cache_logits(export_of("qwen3", *flags), cut(IDS[:20], 10) + cut(IDS[20:], 1))
    assert np.linalg.norm(logits - expected) < limit * np.linalg.norm(expected)


@pytest.mark.parametrize(("flags", "cache_type", "ran_on"), [(CUDA, "bfloat16", None), (FP16, "float16", "cpu")])
def test_what_could_not_be_verified_is_recorded(export_of, flags, cache_type, ran_on):
    metadata = read_metadata(export_of("qwen3", *flags))
    assert (metadata.cache_type, metadata.verification["ran_on"]) == (cache_type, ran_on)
    assert metadata.verification["verified_on_device"] is False
    assert metadata.verification["exact_error"] < 1e-5


def test_a_fault_in_a_bf16_graph_is_caught_without_a_gpu(checkpoint_of, tmp_path, monkeypatch, capsys):
    dropped_bias(monkeypatch)
    assert main([str(checkpoint_of("qwen2")), str(tmp_path / "out.onnx"), *CUDA]) == 1
    assert "layer 1 is the first" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [(), ("--no-verify",)], ids=" ".join)
def test_a_graph_that_does_not_open_is_not_published(checkpoint_of, tmp_path, monkeypatch, capsys, flags):
    def top_of_bf16(top, self, x, count):
        return [each.float() for each in top(self, x.bfloat16(), count)]

    wrap(monkeypatch, PortableOps, "top", top_of_bf16)
    assert main([str(checkpoint_of("qwen2_moe")), str(tmp_path / "out.onnx"), *CUDA, *flags]) == 1
    assert "cannot load the graph" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_experts_open_in_bf16(export_of):
    path = export_of("qwen2_moe", *CUDA)
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):  # the graph is sound, and only its kernels are missing
        onnxruntime.InferenceSession(path)


def test_a_model_that_overflows_fp16_is_refused(checkpoint, tmp_path, capsys):
    edit_tensors(checkpoint, lambda t: t["model.layers.0.mlp.down_proj.weight"].mul_(1e5) is None)
    assert main([str(checkpoint), str(tmp_path / "out.onnx"), *FP16]) == 1
    assert "fp16" in capsys.readouterr().err.splitlines()[-1]


def test_cuda_never_becomes_the_cpu_in_silence(tiny, export_of, monkeypatch):
    for path, device in ((tiny, "cuda"), (export_of("qwen3", *FP16), None)):
        with pytest.raises(InputError, match=r"runtime\[cuda\]"):
            Model(path, device=device)
    with pytest.raises(InputError, match="only on CUDA"):
        Model(export_of("qwen3", *CUDA), device="cpu")
    pretend_gpu(monkeypatch)  # whose sessions then have the CPU alone
    with pytest.raises(QwenOnnxError, match=r"A GPU has no kernel for .*GroupQueryAttention"):
        Model(export_of("qwen3", *FP16), kernels="stock")
    with pytest.raises(QwenOnnxError, match=r"A GPU \(cuda\)"):
        Model(tiny, device="cuda")


@pytest.mark.parametrize("device", ["cuda", "webgpu"])
def test_what_no_gpu_can_run_is_refused_by_name(tiny, export_of, tmp_path, device):
    with pytest.raises(InputError, match="made with --graph portable has no graph for a GPU"):
        Model(export_of("qwen3", "--graph", "portable"), device=device)
    with pytest.raises(InputError, match="cache_dir can run only on the native kernels"):
        Model(tiny, device=device, cache_dir=tmp_path)
    with pytest.raises(InputError, match="int8 needs the native ones"):
        Model(tiny, device=device, cache_type="int8")


def test_webgpu_with_no_provider_names_the_extra(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    with pytest.raises(InputError, match=r"\[webgpu\]"):
        Model(tiny, device="webgpu")


@pytest.mark.parametrize(
    "flags",
    [
        (*CUDA, "--precision", "fp32"),
        ("--precision", "bf16"),
        (*CUDA, "--graph", "portable"),
        ("--activations", "fp16"),
    ],
)
def test_impossible_combinations_are_refused(checkpoint, tmp_path, flags):
    assert main([str(checkpoint), str(tmp_path / "out.onnx"), *flags]) == 1


def test_the_gpu_build_with_no_driver_exports_bf16_unverified(checkpoint, tmp_path, monkeypatch):
    pretend_gpu(monkeypatch, driver=None)
    assert main([str(checkpoint), str(tmp_path / "out.onnx"), *CUDA]) == 0
    assert read_metadata(tmp_path / "out.onnx").verification["verified_on_device"] is False


@pytest.mark.parametrize(
    ("driver", "remedy"), [((12, 9), "needs CUDA 13"), ((13, 7), "without --device cuda"), (None, "nvidia-smi")]
)
def test_a_gpu_that_cannot_run_the_file_gets_the_remedy(export_of, monkeypatch, driver, remedy):
    path = export_of("qwen3", *CUDA)
    pretend_gpu(monkeypatch, driver)
    with pytest.raises(QwenOnnxError, match=remedy):
        Model(path)


def test_cuda_whose_libraries_do_not_load_is_named(tiny, monkeypatch):
    add_provider = onnxruntime.SessionOptions.add_provider
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(onnxruntime.SessionOptions, "add_provider", add_provider)  # which this build refuses
    with pytest.raises(QwenOnnxError, match="CUDA did not start"):
        Model(tiny, device="cuda")


def test_nothing_reaches_standard_output(monkeypatch, capsys):
    pretend_gpu(monkeypatch)
    cuda.attach(onnxruntime.SessionOptions(), {}, bf16=True)
    assert capsys.readouterr().out == ""


def test_a_cache_that_the_device_cannot_hold_gets_the_remedy(tiny, monkeypatch):
    model = Model(tiny, kernels="stock")

    def fail(*_):
        raise onnxruntime.capi.onnxruntime_pybind11_state.Fail("CUDA failure 2: out of memory")

    monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_numpy", fail)
    with pytest.raises(InputError, match="fewer slots"):
        model.generate("hi")
