"""What sentence-transformers saved beside the weights. Every key is read, known to change no result, or refused."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qwen_export.read.jsonfile import first_present, is_present, read_json, read_optional_json, refuse_lfs_pointer
from qwen_export.read.jsonobject import JsonObject
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Task

_log = logging.getLogger("qwen_export")

_TASKS = {"SentenceTransformer": Task.EMBED, "CrossEncoder": Task.RERANK}
_ACTIVATIONS = {"Sigmoid": "sigmoid", "Identity": "none"}
# Dividing by the root of the length gives the mean's direction.
_POOLINGS = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean"}
_POOLING_FLAGS = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
# For each transformer_task: the model's output, and the name under which it is passed on.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
    "any-to-any": ("logits", "causal_logits"),
}
_LOADING_ARGUMENTS = [
    "model_args",
    "model_kwargs",
    "tokenizer_args",
    "processor_kwargs",
    "config_args",
    "config_kwargs",
]
_WAYS_TO_LOAD = ["trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "device_map", "low_cpu_mem_usage"]
_WAYS_TO_LOAD += ["use_safetensors", "use_cache", "use_fast", "padding_side"]
_MEDIA = ["image", "audio", "video"]
_BATCH_LAYOUT = ["padding", "padding_side", "pad_to_multiple_of", "return_tensors", "return_attention_mask"]


@dataclass
class Saved:
    """The defaults are for a checkpoint that the library did not save."""

    has_modules: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pooling: str = "last"
    dimensions: int = 0
    activation: str = "sigmoid"
    max_length: int | None = None
    lower_case: bool = False
    special_tokens: bool = True
    message_format: str = ""  # flat, structured or auto, if texts go through the chat template
    template_variables: dict[str, Any] = field(default_factory=dict)


def saved_task(folders: Sequence[Path]) -> Task | None:
    settings = _settings(folders)
    kind = settings.get("model_type", "SentenceTransformer")
    if not isinstance(kind, str) or kind not in _TASKS:
        settings.refuse("model_type", f"only {' and '.join(_TASKS)} are supported")
    return _TASKS[kind] if _modules(folders) or kind == "CrossEncoder" else None


def saved_answer_ids(folders: Sequence[Path]) -> list[int] | None:
    """The false token's, if it has one, and the true token's."""
    modules = _modules(folders)
    path = modules.get("LogitScore", first_present(folders, "1_LogitScore/config.json"))
    if "LogitScore" not in modules and not is_present(path):
        return None
    score = _required(path, "which tokens give the score")
    _expect(score, "module_input_name", "causal_logits")
    keys = ["true_token_id"] if score.get("false_token_id") is None else ["false_token_id", "true_token_id"]
    ids = [score.count(key, least=0) for key in keys]
    _refuse_others(score)
    return ids


def read_saved(folders: Sequence[Path], task: Task, width: int) -> Saved:
    if (own := saved_task(folders)) not in (None, task):
        _log.warning("%s: was saved to %s, so its sentence-transformers settings are not applied", folders[0], own)
        return Saved()
    modules, settings = _modules(folders), _settings(folders)
    saved = Saved(has_modules=bool(modules))
    output = _read_transformer(folders, saved)
    _read_prompts(settings, saved)
    after_transformer = [name for name in list(modules)[1:] if name != "Dropout"]
    expected = {"token_embeddings": ["Pooling"], "causal_logits": ["LogitScore"], "scores": []}[output]
    allowed = [expected, [*expected, "Normalize"]] if task == Task.EMBED else [expected]
    if modules and (after_transformer not in allowed or (output == "token_embeddings") != (task == Task.EMBED)):
        path = first_present(folders, "modules.json")
        raise InputError(f"{path}: cannot {task} with the modules {', '.join(modules)} on {output}")
    if task == Task.EMBED:
        _read_embedder(modules, settings, saved, width)
    else:
        saved.activation = _activation(folders, settings, is_classifier=output != "causal_logits")
    _refuse_others(settings, "model_type", "__version__", "requirements", "keep_in_fp32_modules")
    return saved


def _settings(folders: Sequence[Path]) -> JsonObject:
    return _optional(first_present(folders, "config_sentence_transformers.json"))


def _modules(folders: Sequence[Path]) -> dict[str, Path]:
    """Each one's config file, by its class, in the order in which they run."""
    if not is_present(path := first_present(folders, "modules.json")):
        return {}
    refuse_lfs_pointer(path)
    try:
        items = [JsonObject({**item}, str(path)) for item in json.loads(path.read_bytes())]
        listed = [(item, item.get("type").rpartition(".")[2], Path(item.get("path")).name) for item in items]
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not sentence-transformers' list of modules; download it again") from error
    modules: dict[str, Path] = {}
    for item, name, folder in listed:
        if name not in (("Pooling", "Normalize", "Dropout", "LogitScore") if modules else ("Transformer",)):
            raise InputError(f"{path}: the module {name} is not supported")
        if not item.get("type").startswith("sentence_transformers."):
            item.refuse("type", "a model's own code is never run")
        if name == "Transformer" and folder:
            item.refuse("path", "the transformer must be in the folder itself")
        if name in modules and name != "Dropout":
            item.refuse("type", "this module may be there only once")
        _refuse_others(item, "idx", "name", "kwargs")  # kwargs names a caller's arguments that the module takes
        modules[name] = path.parent / folder / "config.json"
    return modules


def _read_transformer(folders: Sequence[Path], saved: Saved) -> str:
    """Returns the name of its output."""
    entries = _optional(first_present(folders, "sentence_bert_config.json"))
    kind = entries.get("transformer_task", "feature-extraction")
    if not isinstance(kind, str) or kind not in _OUTPUTS:
        entries.refuse("transformer_task", f"only {', '.join(_OUTPUTS)} are supported")
    model_output, output = _OUTPUTS[kind]
    _expect(entries, "module_output_name", output)
    modalities = _inner(entries, "modality_config")
    for name in ("text", "message"):
        modality = _inner(modalities, name)
        _expect(modality, "method", "forward")
        _expect(modality, "method_output_name", model_output, [model_output])
        if name == "message" and name in modalities:
            saved.message_format = _expect(modality, "format", "auto", "flat", "structured")
        _refuse_others(modality)
    _refuse_others(modalities, *(key for key in modalities.unread() if {*key.split("+")} & {*_MEDIA}))
    for key in _LOADING_ARGUMENTS:
        _refuse_others(_inner(entries, key), *_WAYS_TO_LOAD)
    for key in ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"):
        _expect(entries, key, None)
    saved.lower_case, saved.max_length = entries.flag("do_lower_case"), _length(entries, "max_seq_length")
    if saved.max_length is None and saved.has_modules:
        saved.max_length = _length(_optional(first_present(folders, "tokenizer_config.json")), "model_max_length")
    _read_processing(_inner(entries, "processing_kwargs"), saved)
    _refuse_others(entries, "unpad_inputs")
    return output


def _read_processing(processing: JsonObject, saved: Saved) -> None:
    common, text, template = (_inner(processing, key) for key in ("common", "text", "chat_template"))
    for group in (common, text, template) if saved.message_format else (text, common):  # the last one wins
        saved.max_length = _length(group, "max_length") or saved.max_length
        _expect(group, "truncation", True, "longest_first")
        if group is not template:
            saved.special_tokens = group.flag("add_special_tokens", saved.special_tokens)
            _refuse_others(group, "logits_to_keep", *_BATCH_LAYOUT)
    if saved.message_format:
        _expect(template, "restore_suffix", True)
        for key in ("continue_final_message", "chat_template", "tools", "tokenizer_kwargs"):
            _expect(template, key, None, False)
        saved.template_variables = {key: value for key, value in template.unread().items() if key not in _BATCH_LAYOUT}
    _refuse_others(processing, *_MEDIA)


def _read_prompts(settings: JsonObject, saved: Saved) -> None:
    prompts, default = settings.get("prompts", {}), settings.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        settings.refuse("prompts", "must map names to texts")
    if default is not None and (not isinstance(default, str) or default not in prompts):
        settings.refuse("default_prompt_name", "names none of the prompts")
    saved.prompts, saved.default_prompt = {name: text or "" for name, text in prompts.items()}, default or ""


def _read_embedder(modules: dict[str, Path], settings: JsonObject, saved: Saved, width: int) -> None:
    if (dimensions := settings.count("truncate_dim", width)) < width:
        saved.dimensions = dimensions
    if "Pooling" in modules:
        saved.pooling = _pooling(_required(modules["Pooling"], "how to pool"), saved)
    if "Normalize" in modules:
        normalize = _optional(modules["Normalize"])  # older releases save none
        _expect(normalize, "module_input_name", "sentence_embedding")
        _expect(normalize, "module_output_name", "sentence_embedding")
        _refuse_others(normalize)
    similarity = settings.get("similarity_fn_name", "cosine")
    if modules and ("Normalize" not in modules or saved.dimensions):
        if similarity != "cosine":
            settings.refuse("similarity_fn_name", "it needs the vectors' lengths, and ours are all of unit length")
        _log.warning("the vectors will be of unit length, as sentence-transformers' are with normalize_embeddings=True")


def _pooling(entries: JsonObject, saved: Saved) -> str:
    flagged = [name for name in _POOLING_FLAGS if entries.flag(f"pooling_mode_{name}")]
    modes = entries.get("pooling_mode") or flagged or "mean"
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS:
        raise InputError(f"{entries.origin}: pooling by {mode} is not supported; only the last token, or the mean, is")
    # In a template, the library counts the prompt whatever this says.
    if not entries.flag("include_prompt", True) and _POOLINGS[mode] == "mean" and not saved.message_format:
        entries.refuse("include_prompt", "only the mean of all tokens is supported")
    _refuse_others(entries, "embedding_dimension", "word_embedding_dimension")
    return _POOLINGS[mode]


def _activation(folders: Sequence[Path], settings: JsonObject, is_classifier: bool) -> str:
    """Releases before 5.4 keep it in the model's config."""
    model = _optional(folders[-1] / "config.json")
    older = _inner(model, "sentence_transformers")
    _refuse_others(older, "activation_fn", "version")
    places = [(settings, "activation_fn"), (older, "activation_fn"), (model, "sbert_ce_default_activation_function")]
    for entries, key in places:
        if (path := entries.get(key)) is None:
            continue
        name = str(path).rpartition(".")[2]
        if not str(path).startswith("torch.") or name not in _ACTIVATIONS:
            entries.refuse(key, f"only torch's {' and '.join(_ACTIVATIONS)} are supported")
        # transformers leaves out id2label when there are two, and an adapter's head is not in the base's config.
        labels = model.get("num_labels") or len(model.get("id2label", "01"))
        if is_classifier and len(folders) == 1 and labels == 2:
            if name != "Identity":
                entries.refuse(key, "the score of two labels is the softmax of their logits, so it must be Identity")
            return "sigmoid"
        if name == "Identity":
            _log.warning(
                "%s: %s is Identity, so scores will be logits, as in sentence-transformers; "
                "for scores from 0 to 1, set it to torch.nn.Sigmoid",
                entries.origin,
                key,
            )
        return _ACTIVATIONS[name]
    return "sigmoid"


def _optional(path: Path) -> JsonObject:
    return JsonObject(read_optional_json(path), str(path))


def _required(path: Path, subject: str) -> JsonObject:
    if not is_present(path):
        raise InputError(f"{path}: missing, and it says {subject}; download sentence-transformers' whole folder")
    return JsonObject(read_json(path), str(path))


def _inner(entries: JsonObject, key: str) -> JsonObject:
    if not isinstance(values := entries.get(key, {}), dict):
        entries.refuse(key, "must be an object")
    return JsonObject(values, f"{entries.origin}: {key}")


def _length(entries: JsonObject, key: str) -> int | None:
    return None if entries.get(key) is None else entries.count(key, least=2)


def _expect(entries: JsonObject, key: str, default: Any, *others: Any) -> Any:
    if (value := entries.get(key, default)) not in (default, *others):
        entries.refuse(key, "this is not supported")
    return value


def _refuse_others(entries: JsonObject, *harmless: str) -> None:
    if unknown := entries.unread().keys() - harmless:
        entries.refuse(min(unknown), "this setting is not supported; remove it if it changes no result")
