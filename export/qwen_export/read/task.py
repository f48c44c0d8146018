"""Whether a checkpoint generates, embeds or reranks, and what the file must say for the last two."""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from qwen_export.read.input_form import for_embedder, for_reranker
from qwen_export.read.jsonfile import first_present, read_json, read_optional_json
from qwen_export.read.saved_modules import read_saved, saved_answer_ids, saved_task
from qwen_export.read.tensors import HEAD, SCORE
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata, Task

_log = logging.getLogger("qwen_export")


def infer_task(folders: Sequence[Path], tensors: Collection[str]) -> Task:
    path = folders[-1] / "config.json"
    architectures = [str(name) for name in read_json(path).get("architectures") or []]
    # An adapter may make a classifier of a model that generates.
    generates = len(folders) == 1 and any(name.endswith("ForCausalLM") for name in architectures)
    if SCORE in tensors and not generates:
        return Task.RERANK
    if task := saved_task(folders):
        return task
    if any(name.endswith("SequenceClassification") for name in architectures):
        raise InputError(f"{path}: names {architectures[0]}, but the checkpoint has no {SCORE}")
    if not any(name.endswith("Model") for name in architectures):
        return Task.GENERATE
    tokenizer = _saved_tokenizer(folders)
    if HEAD not in tensors or (tokenizer and tokenizer.encode("a").sequence_ids[-1:] == [None]):
        return Task.EMBED
    _log.warning("%s: has no head of its own, so this may be an embedding model; if so, pass --task embed", path)
    return Task.GENERATE


def answer_ids(folders: Sequence[Path]) -> list[int]:
    """Those of no and yes, or the one token whose logit is the score."""
    if saved := saved_answer_ids(folders):
        size = read_json(folders[-1] / "config.json").get("vocab_size")
        if isinstance(size, int) and max(saved) >= size:
            raise InputError(f"{folders[0]}: LogitScore names the token {max(saved)}, and the model has {size}")
        return saved
    tokenizer = _saved_tokenizer(folders)
    ids: list[Any] = [tokenizer and tokenizer.token_to_id(word) for word in ("no", "yes")]
    if None in ids:
        raise InputError(f"{folders[0]}: a reranker needs a tokenizer in which yes and no are one token each")
    return ids


def with_task(
    metadata: Metadata, folders: Sequence[Path], task: Task, tokenizer: Tokenizer | None, template_is_given: bool
) -> Metadata:
    """It may change the tokenizer."""
    if task == Task.GENERATE:
        return replace(metadata, end_ids=[], truncation_side="right")
    if tokenizer is None:
        raise InputError(f"{folders[0] / 'tokenizer.json'}: missing, and a model cannot {task} without it")
    path = first_present(folders, "tokenizer_config.json")
    if read_optional_json(path).get("split_special_tokens"):
        raise InputError(f"{path}: split_special_tokens is not supported for a model that is to {task}")
    if metadata.truncation_side not in ("left", "right"):
        raise InputError(f"{path}: truncation_side must be left or right")
    saved = read_saved(folders, task, metadata.hidden_size)
    if saved.lower_case:
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    metadata = replace(
        metadata if saved.special_tokens else replace(metadata, bos_ids=[], end_ids=[]),
        task=task,
        pooling=saved.pooling,
        dimensions=saved.dimensions,
        activation=saved.activation,
        prompts=saved.prompts,
        default_prompt=saved.default_prompt,
        max_positions=min(metadata.max_positions, saved.max_length or metadata.max_positions),
    )
    if task == Task.EMBED:
        metadata = for_embedder(metadata, folders, saved, template_is_given)
    else:
        metadata = for_reranker(metadata, folders, saved, template_is_given, tokenizer)
    return replace(metadata, chat_template="", tool_chat_template="", sampling={})


def _saved_tokenizer(folders: Sequence[Path]) -> Tokenizer | None:
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(read_json(first_present(folders, "tokenizer.json"))))
    except Exception:  # reading the assets says what is wrong with it
        return None
    tokenizer.no_padding()
    return tokenizer
