"""Start ONNX Runtime's CUDA provider, or say why it cannot start."""

import ctypes
import sys
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import onnxruntime as ort

from qwen_runtime.errors import InputError, NoGpuError, QwenOnnxError

PROVIDER = "CUDAExecutionProvider"
NO_GPU = "CUDA did not start; check the GPU with nvidia-smi, and that CUDA and cuDNN are installed"
_COMPUTE_CAPABILITY_MAJOR = 75  # a CUdevice_attribute
_AMPERE = 8


class CudaDriver(NamedTuple):
    cuda: int  # the newest major version that it runs
    generation: int  # the first GPU's major compute capability


def cuda_installed() -> bool:
    return PROVIDER in ort.get_available_providers()


def provider(cache_type: str, capture: bool) -> tuple[str, dict[str, Any]]:
    if not cuda_installed():
        raise InputError(
            'this onnxruntime has no CUDA provider; pip uninstall onnxruntime, then pip install "./runtime[cuda]"'
        )
    # Asked first: without a GPU, ONNX Runtime goes on to the CPU, and fails there for some other reason.
    if (driver := read_driver()) is None:
        raise NoGpuError(NO_GPU)
    if driver.cuda < (needed := int(str(getattr(ort, "cuda_version", "") or 13).partition(".")[0])):
        raise NoGpuError(
            f"onnxruntime-gpu {ort.__version__} needs CUDA {needed}, and this driver has {driver.cuda}; update it"
        )
    if cache_type == "bfloat16" and driver.generation < _AMPERE:
        raise NoGpuError("bf16 needs an Ampere GPU or newer; export with --precision fp16, or --activations fp16")
    with redirect_stdout(sys.stderr):  # standard output is for the answer
        ort.preload_dlls()
    return PROVIDER, {"enable_cuda_graph": int(capture)}


def read_driver() -> CudaDriver | None:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version, device, generation = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        library.cuInit(0)
        or library.cuDriverGetVersion(ctypes.byref(version))
        or library.cuDeviceGet(ctypes.byref(device), 0)
        or library.cuDeviceGetAttribute(ctypes.byref(generation), _COMPUTE_CAPABILITY_MAJOR, device)
    )
    return None if failed else CudaDriver(version.value // 1000, generation.value)


def check_on_gpu(session: Any) -> None:
    """ONNX Runtime falls back to the CPU in silence, for the whole graph or node by node."""
    if PROVIDER not in session.get_providers():
        raise NoGpuError(NO_GPU)
    on_host = {
        node.op_type
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != PROVIDER
        for node in part.get_nodes()
    }
    # Arithmetic on shapes belongs on the host; the model's own operators do not.
    if heavy := sorted(op for op in on_host if any(word in op for word in ("MatMul", "Gemm", "Attention", "Norm"))):
        raise QwenOnnxError(
            f"this onnxruntime has no CUDA kernel for {', '.join(heavy)} in this precision; "
            "upgrade onnxruntime-gpu, or export in fp16"
        )
