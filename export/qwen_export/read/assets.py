"""Gather what travels in the file beside the graph: tokenizer, chat template, stop ids and sampling defaults."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import BPE

from qwen_export.model.config import Config
from qwen_export.read.config import text_settings
from qwen_export.read.jsonfile import first_present, is_present, read_optional_json, refuse_lfs_pointer
from qwen_export.read.jsonobject import JsonObject
from qwen_export.read.task import with_task
from qwen_runtime.errors import InputError
from qwen_runtime.for_export import check_sampling, check_template, read_template, turn_end_ids
from qwen_runtime.format.contract import Metadata, Task
from qwen_runtime.format.textfile import read_json_text, read_text

_log = logging.getLogger("qwen_export")

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_DEFAULT_TOP_K = 50  # transformers', under do_sample
# Settings of transformers' generate() that change no token, or that are read apart.
_NO_NOTICE = re.compile(
    r"_.*|.*_version|(bos|eos|pad)_token_id|do_sample|use_cache|cache_.*|output_.*|return_.*|max_length"
)
_NEUTRAL_AT_ONE = re.compile(r"num_.*|typical_p|.*(length|repetition)_penalty|guidance_scale")
# Those that an old config.json may hold among the model's own.
_GENERATION_KEY = re.compile(r"num_beams|typical_p|.*_cutoff|top_h|.*ngram_size|min_.*|.*suppress_tokens|bad_words_ids")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_assets(folder: Path, config: Config, adapter: Path | None = None, template: Path | None = None) -> Metadata:
    """An adapter's files win over the base's, and a template that is given wins over both."""
    folders = [adapter, folder] if adapter else [folder]
    metadata, tokenizer = _read_for_text(folders, config, template)
    metadata = with_task(metadata, folders, config.task, tokenizer, template_is_given=template is not None)
    if tokenizer is None:
        return metadata
    tokenizer.post_processor = None
    return replace(metadata, tokenizer=tokenizer.to_str())


def _read_for_text(folders: list[Path], config: Config, template: Path | None) -> tuple[Metadata, Tokenizer | None]:
    generation_file = first_present(folders, "generation_config.json")
    model, generation, tokenizer_config = (
        _object_in(path)
        for path in (folders[-1] / "config.json", generation_file, first_present(folders, "tokenizer_config.json"))
    )
    has_generation_file = is_present(generation_file)
    legacy_tokens = read_optional_json(first_present(folders, "special_tokens_map.json"))
    special_tokens = _special_tokens(tokenizer_config, legacy_tokens)
    found = (_templates(folder, _object_in(folder / "tokenizer_config.json")) for folder in folders)
    templates = {"default": read_template(template)} if template else next(filter(None, found), {})
    metadata = Metadata(
        layers=config.layers,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_positions,
        stop_ids=sorted(_stop_ids(model) | _stop_ids(generation)),
        sampling=_sampling(generation if has_generation_file else model, has_generation_file),
        special_tokens=special_tokens,
        chat_template=templates.get("default", ""),
        tool_chat_template=templates.get("tool_use", ""),
    )
    if net := config.delta_net:
        conv, recurrent = map(list, net.state_shapes)
        metadata = replace(metadata, recurrent_layers=list(net.layers), conv_shape=conv, recurrent_shape=recurrent)
    tokenizer = _tokenizer(first_present(folders, "tokenizer.json").parent, tokenizer_config)
    if tokenizer is None:
        return metadata, None
    side = tokenizer_config.get("truncation_side", (tokenizer.truncation or {}).get("direction", "right"))
    # Training leaves these behind, and each would alter prompts in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, BPE):
        tokenizer.model.dropout = None
    stop_ids = set(metadata.stop_ids)
    if eos := special_tokens.get("eos_token"):
        if (eos_id := tokenizer.token_to_id(eos)) is None:
            tokenizer_config.refuse("eos_token", "tokenizer.json has no such token")
        stop_ids.add(eos_id)
    # The post-processor's BOS is kept apart, so that no host adds it on top of a template's own.
    probe = tokenizer.encode("a")
    bos_ids = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
    end_ids = probe.ids[len(bos_ids) + probe.sequence_ids.count(0) :]
    if end_ids and config.task == Task.GENERATE:
        _log.warning(
            "the tokenizer ends every text with %s, as for training or embedding; prompts will not get it",
            probe.tokens[-1],
        )
    size = max(tokenizer.get_vocab().values()) + 1
    if size > config.vocab_size:
        _log.warning(
            "the tokenizer has %d ids and the model %d; a prompt with the rest is refused", size, config.vocab_size
        )
    metadata = replace(
        metadata,
        sampled_ids=min(size, config.vocab_size),
        stop_ids=sorted(stop_ids),
        turn_end_ids=turn_end_ids(metadata, tokenizer),
        bos_ids=bos_ids,
        end_ids=end_ids,
        truncation_side=side,
    )
    return metadata, tokenizer


def _object_in(path: Path) -> JsonObject:
    return JsonObject(text_settings(read_optional_json(path)), str(path))


def _tokenizer(folder: Path, entries: JsonObject) -> Tokenizer | None:
    path = folder / "tokenizer.json"
    if not is_present(path):
        if any((folder / name).exists() for name in ("vocab.json", "tokenizer.model")):
            raise InputError(f"{path}: missing; load the tokenizer in transformers and call save_pretrained to make it")
        _log.warning("%s is missing, so the export will take and give token ids only", path)
        return None
    refuse_lfs_pointer(path)
    text = read_json_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path}: not a tokenizer ({error}); download it again") from error
    _add_listed_tokens(tokenizer, entries)
    return tokenizer


def _read_checkpoint_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    return read_text(path)


def _add_listed_tokens(tokenizer: Tokenizer, entries: JsonObject) -> None:
    """transformers adds the tokens that only tokenizer_config.json lists."""
    key = "added_tokens_decoder"
    try:
        listed = sorted((int(number), token["content"], token) for number, token in entries.get(key, {}).items())
    except (AttributeError, KeyError, TypeError, ValueError):
        entries.refuse(key, "must map ids to tokens")
    known = tokenizer.get_added_tokens_decoder()
    for number, content, token in listed:
        if number not in known and isinstance(content, str):
            tokenizer.add_tokens([AddedToken(content, **{flag: bool(token.get(flag)) for flag in _TOKEN_FLAGS})])
        if tokenizer.id_to_token(number) != content:
            raise InputError(f"{entries.origin}: {key} gives id {number} to {content!r}, but tokenizer.json does not")
    for key in ("extra_special_tokens", "additional_special_tokens"):
        extra = entries.get(key, [])
        for token in extra.values() if isinstance(extra, dict) else extra:
            if isinstance(token, str) and tokenizer.token_to_id(token) is None:
                raise InputError(f"{entries.origin}: {key} has {token!r}, with no id; save the tokenizer again")


def _special_tokens(entries: JsonObject, legacy: dict[str, Any]) -> dict[str, str]:
    tokens = {}
    for name in ("bos_token", "eos_token", "unk_token", "pad_token"):
        token = entries.get(name) if name in entries else legacy.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str):
            tokens[name] = token
        elif token is not None:
            entries.refuse(name, "must be a token's text")
    return tokens


def _templates(folder: Path, entries: JsonObject) -> dict[str, str]:
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    templates = {name: _read_checkpoint_text(path) for name, path in files.items() if is_present(path)}
    if "default" not in templates and (listed := entries.get("chat_template")):
        if isinstance(listed, list) and all(isinstance(item, dict) for item in listed):
            listed = {item.get("name"): item.get("template") for item in listed}
        named = listed if isinstance(listed, dict) else {"default": listed}
        if "default" not in named or not all(isinstance(text, str) for text in named.values()):
            entries.refuse("chat_template", "must be text, or a list of named templates with one named default")
        templates = {name: named[name] for name in files if name in named} | templates
    for text in templates.values():
        check_template(text)
    return templates


def _stop_ids(entries: JsonObject) -> set[int]:
    value = entries.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(number) in (int, float) and number >= 0 and number % 1 == 0 for number in ids):
        entries.refuse("eos_token_id", "must be a token id or a list of them")
    return {int(number) for number in ids}


def _sampling(entries: JsonObject, all_about_generation: bool) -> dict[str, Any]:
    defaults = {name: value for name in _SAMPLING if (value := entries.get(name)) is not None}
    if "top_k" in defaults:
        defaults["top_k"] = max(0, entries.count("top_k", least=-1))  # vLLM's users write -1 for off
    try:
        check_sampling(defaults)
    except InputError as error:
        raise InputError(f"{entries.origin}: {error}") from error
    defaults["temperature"] = defaults.get("temperature", 1.0) if entries.flag("do_sample") else 0.0
    if entries.flag("do_sample") and "top_k" not in entries:  # a null turns it off
        defaults["top_k"] = _DEFAULT_TOP_K
    for key, value in entries.unread().items():
        relevant = not _NO_NOTICE.fullmatch(key) if all_about_generation else _GENERATION_KEY.fullmatch(key)
        if relevant and value and not (value == 1 and _NEUTRAL_AT_ONE.fullmatch(key)):
            _log.warning("%s: %s is not applied by the runtime", entries.origin, key)
    return {name: value if name == "top_k" else float(value) for name, value in defaults.items()}
