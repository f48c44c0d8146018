"""The files that let onnxruntime-genai and transformers.js load an export's folder as it is."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from qwen_export.model.config import Config
from qwen_export.read.jsonfile import first_present, read_json, read_optional_json
from qwen_export.recipe import Recipe
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import HUB_CONFIG, Metadata
from qwen_runtime.format.modelfile import read_metadata

# transformers.js finds the graph by this name for its type, as onnx/model_NAME.onnx.
_TYPE_NAMES = {("int4", "fp32"): "q4", ("int4", "fp16"): "q4f16"}
_TYPE_NAMES |= {(precision, "fp32"): "int8" for precision in ("int5", "int6", "auto")}


def graph_path(folder: Path, recipe: Recipe) -> Path:
    name = _type_name(recipe)
    return folder / "onnx" / ("model.onnx" if name == "fp32" else f"model_{name}.onnx")


def check_folder(folder: Path, recipe: Recipe, metadata: Metadata) -> None:
    if not metadata.tokenizer:
        raise InputError("--layout hub needs the checkpoint's tokenizer.json")
    if folder.is_file():
        raise InputError(f"{folder}: with --layout hub, the output is a folder")
    graph = graph_path(folder, recipe)
    # The graph is published first, so whatever an earlier export wrote here has one of ours beside it.
    if any((folder / name).exists() for name in (HUB_CONFIG, "config.json", "tokenizer.json", "tokenizer_config.json")):
        try:
            read_metadata(graph)
        except InputError as error:
            raise InputError(
                f"{folder}: holds another model or precision, which would be spoiled; pick a new folder"
            ) from error


def companion_files(folders: list[Path], config: Config, recipe: Recipe, metadata: Metadata) -> dict[str, str]:
    """Name and text of each file beside the onnx/ folder."""
    sampling = metadata.sampling | {"do_sample": metadata.sampling["temperature"] > 0}
    sampling["temperature"] = sampling["temperature"] or 1.0
    for_js = {"dtype": _type_name(recipe), "use_external_data_format": not recipe.single_file}
    for_js["kv_cache_dtype"] = metadata.cache_type
    templates = [{"name": "default", "template": metadata.chat_template}]
    templates.append({"name": "tool_use", "template": metadata.tool_chat_template})
    tokenizer_config = read_optional_json(first_present(folders, "tokenizer_config.json")) | metadata.special_tokens
    if metadata.chat_template:
        tokenizer_config["chat_template"] = templates if metadata.tool_chat_template else metadata.chat_template
    documents = {
        HUB_CONFIG: _genai_config(config, recipe, metadata, sampling),
        "config.json": read_json(folders[-1] / "config.json")
        | {"vocab_size": config.vocab_size}
        | {"head_dim": config.head_dim, "num_key_value_heads": config.kv_heads, "transformers.js_config": for_js},
        "generation_config.json": sampling | {"eos_token_id": sorted({*metadata.stop_ids, *metadata.turn_end_ids})},
        "tokenizer_config.json": tokenizer_config,
    }
    files = {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}
    return files | {"tokenizer.json": _tokenizer_with_bos(metadata)}


def _type_name(recipe: Recipe) -> str:
    return _TYPE_NAMES.get((recipe.precision, recipe.activations), recipe.precision)


def _genai_config(config: Config, recipe: Recipe, metadata: Metadata, sampling: dict[str, Any]) -> dict[str, Any]:
    stop_ids = sorted({*metadata.stop_ids, *metadata.turn_end_ids}) or [0]
    decoder = {
        "filename": graph_path(Path(), recipe).as_posix(),
        "session_options": {"provider_options": [{"cuda": {}}] if recipe.device == "cuda" else []},
        "hidden_size": config.hidden_size,
        "head_size": config.head_dim,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "num_hidden_layers": config.layers,
    }
    model = {"type": config.family, "vocab_size": config.vocab_size, "context_length": config.max_positions}
    model |= {"bos_token_id": (metadata.bos_ids or stop_ids)[0], "eos_token_id": stop_ids, "pad_token_id": stop_ids[0]}
    # genai allocates max_length tokens of cache unless the caller sets less, and refuses keys that it does not know.
    search = {"max_length": min(config.max_positions, 4096), "past_present_share_buffer": True, "top_k": 50}
    search |= {name: value for name, value in sampling.items() if name not in ("min_p", "presence_penalty")}
    return {"model": model | {"decoder": decoder}, "search": search}


def _tokenizer_with_bos(metadata: Metadata) -> str:
    tokenizer = Tokenizer.from_str(metadata.tokenizer)
    if bos := [(str(tokenizer.id_to_token(token)), token) for token in metadata.bos_ids]:
        tokenizer.post_processor = TemplateProcessing([*(name for name, _ in bos), "$A"], special_tokens=bos)
    text: str = tokenizer.to_str()
    return text
