"""All that differs between CUDA and WebGPU."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import onnxruntime as ort

from qwen_runtime.errors import InputError, NoGpuError
from qwen_runtime.format.gpu import HOST_NODES
from qwen_runtime.runners import cuda

_WEBGPU = "WebGpuExecutionProvider"


class Provider(NamedTuple):
    name: str  # ONNX Runtime's
    attach: Callable[[Any, dict[str, str], bool], str]  # to options, with settings and for bf16 or not; names the GPU
    settings: dict[str, str]
    capture_setting: str
    page_tokens: int
    longest_span: int  # that attention gets right; a longer one is cut into several
    least_tokens_with_zeros: int  # in a step, for experts with zero points
    captures_experts: bool
    free_bytes: Callable[[], int] | None  # if it can tell


def _attach_webgpu(options: Any, settings: dict[str, str], bf16: bool) -> str:
    if bf16:
        raise InputError("WebGPU has no bf16; export it again without --device cuda")
    _register_webgpu()
    devices = [each for each in ort.get_ep_devices() if each.ep_name == _WEBGPU]
    if not devices:
        raise NoGpuError("WebGPU found no GPU; on Linux it needs a Vulkan driver")
    chosen = max(devices, key=lambda each: each.device.metadata.get("Discrete") == "1")
    options.add_provider_for_devices([chosen], settings)
    if chosen.device.type == ort.OrtHardwareDeviceType.CPU:  # offered only if the user has asked the provider for it
        return "a software driver"
    return str(chosen.device.metadata.get("Description") or f"{chosen.device.vendor} {chosen.device.device_id:#x}")


@functools.cache
def _register_webgpu() -> None:
    try:
        import onnxruntime_ep_webgpu
    except ImportError as error:
        raise InputError('WebGPU needs its provider; pip install ".[webgpu]" or "./runtime[webgpu]"') from error
    ort.register_execution_provider_library("qwen_onnx.webgpu", onnxruntime_ep_webgpu.get_library_path())


PROVIDERS = {
    "cuda": Provider(
        name=cuda.PROVIDER,
        attach=cuda.attach,
        settings={"use_tf32": "0"},  # which would round every product to 10 bits
        capture_setting="enable_cuda_graph",
        page_tokens=256,  # its fast attention needs that
        longest_span=sys.maxsize,
        least_tokens_with_zeros=1,
        captures_experts=True,
        free_bytes=cuda.free_bytes,
    ),
    "webgpu": Provider(
        name=_WEBGPU,
        attach=_attach_webgpu,
        # Without robustness, its experts' shaders reach outside their buffers.
        settings={
            "forceCpuNodeNames": "\n".join(HOST_NODES),
            "enableInt64": "1",
            "preserveDevice": "1",
            "enableRobustness": "1",
        },
        capture_setting="enableGraphCapture",
        page_tokens=32,
        longest_span=31,  # from 32 on it sums scores in fp16, and on some GPUs keeps stale ones
        least_tokens_with_zeros=2,
        captures_experts=False,  # it routes on the host, so a replay would take the first step's experts
        free_bytes=None,
    ),
}
