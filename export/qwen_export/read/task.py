"""Whether a checkpoint generates, embeds or reranks, and how its texts must be put for the last two."""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from qwen_export.read.jsonfile import first_present, is_present, read_json, read_optional_json
from qwen_export.read.jsonobject import JsonObject
from qwen_export.read.tensors import HEAD, SCORE
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.format.textfile import read_json_text

_log = logging.getLogger("qwen_export")

_POOLINGS = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}
# What Qwen3-Reranker was trained on.
_RERANK_PROMPTS = {
    "before": "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n',
    "pair": "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}",
    "after": "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    "instruction": "Given a web search query, retrieve relevant passages that answer the query",
}


def infer_task(folders: Sequence[Path], tensors: Collection[str]) -> str:
    path = folders[-1] / "config.json"
    architectures = [str(name) for name in read_json(path).get("architectures") or []]
    # An adapter may make a classifier of a model that generates.
    generates = len(folders) == 1 and any(name.endswith("ForCausalLM") for name in architectures)
    if (SCORE in tensors and not generates) or _settings(folders).get("model_type") == "CrossEncoder":
        return "rerank"
    if is_present(first_present(folders, "modules.json")):
        return "embed"
    if any(name.endswith("SequenceClassification") for name in architectures):
        raise InputError(f"{path}: names {architectures[0]}, but the checkpoint has no {SCORE}")
    if not any(name.endswith("Model") for name in architectures):
        return "generate"
    tokenizer = _saved_tokenizer(folders)
    if HEAD not in tensors or (tokenizer and tokenizer.encode("a").sequence_ids[-1:] == [None]):
        return "embed"
    _log.warning("%s: has no head of its own, so this may be an embedding model; if so, pass --task embed", path)
    return "generate"


def answer_ids(folders: Sequence[Path]) -> list[int]:
    """Those of no and yes."""
    saved = read_optional_json(first_present(folders, "1_LogitScore/config.json"))
    if saved:
        ids: list[Any] = [saved.get(f"{truth}_token_id") for truth in ("false", "true")]
    else:
        tokenizer = _saved_tokenizer(folders)
        ids = [tokenizer and tokenizer.token_to_id(word) for word in ("no", "yes")]
    if not all(type(token) is int for token in ids):
        raise InputError(f"{folders[0]}: a reranker needs a tokenizer in which yes and no are one token each")
    return ids


def with_task(metadata: Metadata, folders: Sequence[Path], task: str) -> Metadata:
    if task == "generate":
        return replace(metadata, end_ids=[])
    if not metadata.tokenizer:
        raise InputError(f"{folders[0] / 'tokenizer.json'}: missing, and a model cannot {task} without it")
    metadata = replace(metadata, task=task, chat_template="", tool_chat_template="", sampling={})
    if task == "rerank":
        if Tokenizer.from_str(metadata.tokenizer).token_to_id("<|im_start|>") is None:
            raise InputError(f"{folders[0]}: only rerankers with Qwen3-Reranker's prompt are supported")
        return replace(metadata, prompts=_RERANK_PROMPTS, end_ids=[])
    settings = _settings(folders)
    prompts, default = settings.get("prompts", {}), settings.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        settings.refuse("prompts", "must map names to texts")
    if default is not None and (not isinstance(default, str) or default not in prompts):
        settings.refuse("default_prompt_name", "names none of the prompts")
    path = first_present(folders, "sentence_bert_config.json")
    lengths = JsonObject(read_optional_json(path), str(path))
    if lengths.flag("do_lower_case"):
        lengths.refuse("do_lower_case", "this is not supported")
    return replace(
        metadata,
        pooling=_pooling(folders),
        prompts={name: text or "" for name, text in prompts.items()},
        default_prompt=default or "",
        max_positions=min(metadata.max_positions, lengths.count("max_seq_length", metadata.max_positions, least=2)),
    )


def _settings(folders: Sequence[Path]) -> JsonObject:
    path = first_present(folders, "config_sentence_transformers.json")
    return JsonObject(read_optional_json(path), str(path))


def _saved_tokenizer(folders: Sequence[Path]) -> Tokenizer | None:
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(read_json_text(first_present(folders, "tokenizer.json")))
    except Exception:  # reading the assets says what is wrong with it
        return None
    tokenizer.no_padding()
    return tokenizer


def _pooling(folders: Sequence[Path]) -> str:
    if not is_present(path := first_present(folders, "modules.json")):
        return "last"
    try:
        modules = {item["type"].rpartition(".")[2]: Path(item["path"]).name for item in json.loads(path.read_bytes())}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not sentence-transformers' list of modules; download it again") from error
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise InputError(f"{path}: the module {min(others)} is not supported")
    path = path.parent / modules.get("Pooling", "1_Pooling") / "config.json"
    if not is_present(path):
        raise InputError(f"{path}: missing, and it says how to pool; download sentence-transformers' whole folder")
    saved = read_json(path)
    modes = saved.get("pooling_mode") or [
        key.removeprefix("pooling_mode_") for key, on in saved.items() if key.startswith("pooling_mode_") and on
    ]
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS or (_POOLINGS[mode] == "mean" and saved.get("include_prompt") is False):
        raise InputError(f"{path}: pooling by {mode} is not supported; only the last token, or the mean of all, is")
    return _POOLINGS[mode]
