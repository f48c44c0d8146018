"""Start ONNX Runtime's CUDA provider, or say why it cannot start."""

import ctypes
import sys
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import onnxruntime as ort

from qwen_runtime.errors import InputError, NoGpuError

PROVIDER = "CUDAExecutionProvider"
NO_GPU = "CUDA did not start; check the GPU with nvidia-smi, and that CUDA and cuDNN are installed"
_COMPUTE_CAPABILITY_MAJOR = 75  # a CUdevice_attribute
_AMPERE = 8


class Gpu(NamedTuple):
    """The first one."""

    name: str
    cuda: int  # the newest major version that its driver runs
    generation: int  # its major compute capability
    free_bytes: int


def cuda_installed() -> bool:
    return PROVIDER in ort.get_available_providers()


def attach(options: Any, settings: dict[str, str], bf16: bool) -> str:
    """Add the provider to a session's options. Returns the GPU's name."""
    if not cuda_installed():
        raise InputError(
            'this onnxruntime has no CUDA provider; pip uninstall onnxruntime, then pip install "./runtime[cuda]"'
        )
    # Asked first: without a GPU, ONNX Runtime goes on to the CPU, and fails there for some other reason.
    if (gpu := read_gpu()) is None:
        raise NoGpuError(NO_GPU)
    if gpu.cuda < (needed := int(str(getattr(ort, "cuda_version", "") or 13).partition(".")[0])):
        raise NoGpuError(f"onnxruntime-gpu {ort.__version__} needs CUDA {needed}, and this driver has {gpu.cuda}")
    if bf16 and gpu.generation < _AMPERE:
        raise NoGpuError("bf16 needs an Ampere GPU or newer; export it again without --device cuda")
    with redirect_stdout(sys.stderr):  # standard output is for the answer
        ort.preload_dlls()
    try:
        options.add_provider(PROVIDER, settings)
    except Exception as error:  # its libraries do not load
        raise NoGpuError(NO_GPU) from error
    return gpu.name


def free_bytes() -> int:
    gpu = read_gpu()
    return gpu.free_bytes if gpu else 0


def read_gpu() -> Gpu | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version, device, generation, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    name, free, total, to = ctypes.create_string_buffer(256), ctypes.c_size_t(), ctypes.c_size_t(), ctypes.byref
    failed = (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(to(version))
        or driver.cuDeviceGet(to(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(to(generation), _COMPUTE_CAPABILITY_MAJOR, device)
        or driver.cuDevicePrimaryCtxRetain(to(context), device)  # the one that ONNX Runtime uses too
        or driver.cuCtxPushCurrent_v2(context)
        or driver.cuMemGetInfo_v2(to(free), to(total))
        or driver.cuCtxPopCurrent_v2(to(context))
    )
    return None if failed else Gpu(name.value.decode(), version.value // 1000, generation.value, free.value)
