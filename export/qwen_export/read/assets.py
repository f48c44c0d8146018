"""Gather what travels in the file beside the graph: tokenizer, chat template, stop ids and sampling defaults."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import BPE

from qwen_export.model.config import Config
from qwen_export.read.config import text_settings
from qwen_export.read.families import FAMILIES
from qwen_export.read.jsonfile import first_present, is_present, read_optional_json, refuse_lfs_pointer
from qwen_export.read.jsonobject import JsonObject
from qwen_export.read.sampling import read_sampling
from qwen_export.read.task import with_task
from qwen_export.read.tokenizer_class import as_its_class_makes_it
from qwen_runtime.errors import InputError
from qwen_runtime.for_export import check_template, read_template, turn_end_ids
from qwen_runtime.format.contract import Metadata, Task
from qwen_runtime.format.textfile import read_text

_log = logging.getLogger("qwen_export")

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
    found = (_templates(folder, has_processor=bool(FAMILIES[config.family].sections)) for folder in folders)
    templates = {"default": read_template(template)} if template else next(filter(None, found), {})
    chat_template = templates.get("default", "") if config.task == Task.GENERATE else ""
    sampling = read_sampling(
        generation if has_generation_file else model, has_generation_file, config.family, chat_template
    )
    metadata = Metadata(
        layers=config.layers,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_positions,
        stop_ids=sorted(_stop_ids(model) | _stop_ids(generation)),
        sampling=sampling,
        special_tokens=special_tokens,
        chat_template=templates.get("default", ""),
        tool_chat_template=templates.get("tool_use", ""),
    )
    if net := config.delta_net:
        conv, recurrent = map(list, net.state_shapes)
        metadata = replace(metadata, recurrent_layers=list(net.layers), conv_shape=conv, recurrent_shape=recurrent)
    tokenizer = _tokenizer(first_present(folders, "tokenizer.json").parent, tokenizer_config, config.family)
    if tokenizer is None:
        return metadata, None
    _add_named_tokens(tokenizer, [*special_tokens.values(), *_extra_tokens(tokenizer_config, tokenizer)])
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


def _tokenizer(folder: Path, entries: JsonObject, family: str) -> Tokenizer | None:
    path = folder / "tokenizer.json"
    if not is_present(path):
        if any((folder / name).exists() for name in ("vocab.json", "tokenizer.model")):
            raise InputError(f"{path}: missing; load the tokenizer in transformers and call save_pretrained to make it")
        _log.warning("%s is missing, so the export will take and give token ids only", path)
        return None
    refuse_lfs_pointer(path)
    data = path.read_bytes()
    try:
        tokenizer = Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path}: not a tokenizer ({error}); download it again") from error
    _add_listed_tokens(tokenizer, entries)
    return as_its_class_makes_it(tokenizer, folder, entries, family)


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


def _extra_tokens(entries: JsonObject, tokenizer: Tokenizer) -> Iterator[str]:
    for key in ("extra_special_tokens", "additional_special_tokens"):
        extra = entries.get(key, [])
        for token in extra.values() if isinstance(extra, dict) else extra:
            if isinstance(token, str) and tokenizer.token_to_id(token) is None:
                raise InputError(f"{entries.origin}: {key} has {token!r}, with no id; save the tokenizer again")
            if isinstance(token, str):
                yield token


def _add_named_tokens(tokenizer: Tokenizer, names: list[str]) -> None:
    """transformers never splits one that the config names, even if it is only a word of the vocabulary."""
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens(
        [name for name in names if name not in added and tokenizer.token_to_id(name) is not None]
    )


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


def _templates(folder: Path, has_processor: bool) -> dict[str, str]:
    entries = _object_in(folder / "tokenizer_config.json")
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    templates = {name: _read_checkpoint_text(path) for name, path in files.items() if is_present(path)}
    if has_processor and is_present(older := folder / "chat_template.json"):  # which a processor takes before any other
        entries, templates = _object_in(older), {}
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
