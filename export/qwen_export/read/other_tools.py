"""Know what other tools have made of a checkpoint, by its content, and say how to get one that can be exported."""

from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from qwen_export.read.jsonfile import read_optional_json
from qwen_export.read.lora_settings import ADAPTER_CONFIG
from qwen_export.read.weightfiles import adapter_file, model_files
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import ADAPTER_MARK

_ORIGINAL = "export the Hugging Face checkpoint that it was made from"
_FUSE = "run `mlx_lm.fuse --model BASE --adapter-path ADAPTER --dequantize`, and export the folder that it writes"
_AS_MLX_LEAVES_THEM = ("llama", "qwen2", "qwen3")  # in other families it renames, reshapes or shifts tensors
_MADE_FOR = {
    "openvino_*model.xml": "OpenVINO",
    "mlc-chat-config.json": "MLC LLM",
    "vocabulary.json": "CTranslate2",
    "rank0.engine": "TensorRT-LLM",
    "*.mlpackage": "Core ML",
    "*.mnn": "MNN",
    "*.pte": "ExecuTorch",
    "*.litertlm": "LiteRT",
    "*.tflite": "LiteRT",
    "*.onnx": "ONNX Runtime",
    "onnx/*.onnx": "ONNX Runtime",
}


def refuse_other_tools(path: Path) -> None:
    """Takes a source's folder, or any file in it."""
    folder = path if path.is_dir() else path.parent
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(ADAPTER_MARK)) == ADAPTER_MARK:
                words = "an adapter that is converted already; give it to ort-generate or ort-serve as --adapter"
                raise InputError(f"{path}: {words}")
    refuse_mlx(folder)
    if path.is_dir() and not (model_files(folder) or adapter_file(folder)):
        for pattern, tool in _MADE_FOR.items():
            if any(folder.glob(pattern)):
                raise InputError(f"{folder}: holds a model that was converted for {tool}; {_ORIGINAL}")


def refuse_mlx(folder: Path) -> None:
    config, adapter = (read_optional_json(folder / name) for name in ("config.json", ADAPTER_CONFIG))
    if not config and adapter.keys() & {"lora_parameters", "fine_tune_type"}:
        raise InputError(f"{folder}: holds an MLX adapter; {_FUSE}")
    if isinstance(scheme := config.get("quantization"), dict) and {"bits", "group_size"} <= scheme.keys():
        raise InputError(f"{folder}: holds a model that MLX has quantized; {_ORIGINAL}")
    if config.get("model_type") not in _AS_MLX_LEAVES_THEM and any(map(_is_from_mlx, model_files(folder)[:1])):
        raise InputError(f"{folder}: holds a model in MLX's own layout; {_ORIGINAL}")


def _is_from_mlx(weights: Path) -> bool:
    with suppress(OSError, SafetensorError), safe_open(weights, "pt") as file:  # reading it will say what is wrong
        return bool((file.metadata() or {}).get("format") == "mlx")
    return False
