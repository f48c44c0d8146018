"""How an embedder's text, or a reranker's query and document, become the model's input."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from qwen_export.read.jsonfile import first_present, read_json, read_optional_json
from qwen_export.read.saved_modules import Saved
from qwen_runtime.errors import InputError
from qwen_runtime.for_export import render_input
from qwen_runtime.format.contract import Metadata

_log = logging.getLogger("qwen_export")

# What Qwen3-Reranker was trained on.
_QWEN_PARTS = {
    "before": "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n',
    "pair": "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}",
    "after": "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    "instruction": "Given a web search query, retrieve relevant passages that answer the query",
}
# By these, sentence-transformers takes a template to want each content as a list of parts.
_WANTS_PARTS = re.compile(r"""content\[0\]|\.type|'type'|"type"|message\.content\[""")
_NAMES_THE_QUERY = re.compile(r"""(["'])query\1""")
_PAIR = ["query", "document"]
_AWKWARD_TEXTS = ["", "a", " \n<think>Aa</think> \"&'\t北\n\n" * 4096]  # a template that alters texts alters these


def for_embedder(metadata: Metadata, folders: Sequence[Path], saved: Saved, template_is_given: bool) -> Metadata:
    if not saved.message_format:
        if template_is_given:
            _log.warning("--chat-template is not applied: this embedder does not put its texts in a template")
        return metadata
    metadata = _with_template(metadata, folders, saved)
    if not _shows(metadata, ["user"]):
        raise InputError(f"{folders[0]}: modality_config has message, but no chat template shows a user's text")
    for_tasks = (replace(metadata, input_variables={"task": task} | metadata.input_variables) for task in _PAIR)
    if len({render_input(each, "", {"user": "a"}) for each in (metadata, *for_tasks)}) > 1:
        raise InputError(f"{folders[0]}: the chat template depends on the variable task, which is not supported")
    return metadata


def for_reranker(
    metadata: Metadata, folders: Sequence[Path], saved: Saved, template_is_given: bool, tokenizer: Tokenizer
) -> Metadata:
    config = read_json(folders[-1] / "config.json")
    templated = _with_template(metadata, folders, saved)
    # Before 5.4, the library saved no modules, and left its mark in the model's config.
    is_theirs = saved.has_modules or "sentence_transformers" in config
    must_use_template = template_is_given or bool(saved.message_format)
    if not must_use_template and (saved.has_modules or (is_theirs and not metadata.chat_template)):
        metadata = _side_by_side(metadata, tokenizer, saved.special_tokens)
        ending = metadata.end_ids
    elif _shows(templated, _PAIR) and (must_use_template or is_theirs or _is_for_pairs(templated)):
        metadata = _as_qwen_parts(templated) or templated
        ending = tokenizer.encode(render_input(templated, "", dict.fromkeys(_PAIR, "a")), add_special_tokens=False).ids
    elif must_use_template:
        raise InputError(
            f"{folders[0]}: the chat template does not show messages of the roles query and document, so "
            "sentence-transformers cannot rank with it either; give one that does with --chat-template"
        )
    elif tokenizer.token_to_id("<|im_start|>") is None:
        raise InputError(f"{folders[0]}: has no template for a query and a document; give one with --chat-template")
    else:
        if is_theirs:
            _log.warning("%s: has no template for a query and a document, so Qwen3-Reranker's is used", folders[0])
        return _in_parts(metadata, metadata.prompts.get(metadata.default_prompt) or _QWEN_PARTS["instruction"])
    is_classifier = any(str(name).endswith("Classification") for name in config.get("architectures") or [])
    if is_classifier and ending[-1:] == [config.get("pad_token_id")]:
        raise InputError(f"{folders[0]}: each pair ends in pad_token_id, which transformers skips; it is not supported")
    return metadata


def _with_template(metadata: Metadata, folders: Sequence[Path], saved: Saved) -> Metadata:
    template, form = metadata.chat_template, saved.message_format
    if form in ("", "auto"):
        form = "structured" if _WANTS_PARTS.search(template) else "flat"
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in read_optional_json(first_present(folders, "tokenizer_config.json")).items()
        if name.endswith("_token") and isinstance(token, str | dict) and name not in metadata.special_tokens
    }
    variables = tokens | saved.template_variables
    # A template writes its own special tokens.
    return replace(
        metadata, input_template=template, input_format=form, input_variables=variables, bos_ids=[], end_ids=[]
    )


def _shows(metadata: Metadata, roles: list[str]) -> bool:
    contents = dict.fromkeys(roles, "one")
    try:
        text = render_input(metadata, "", contents)
        return all(render_input(metadata, "", contents | {role: "other"}) != text for role in roles)
    except InputError:
        return False


def _is_for_pairs(metadata: Metadata) -> bool:
    """A template for chat may show any role."""
    return bool(_NAMES_THE_QUERY.search(metadata.input_template)) or not _shows(metadata, ["user"])


def _in_parts(metadata: Metadata, instruction: str) -> Metadata:
    prompts = _QWEN_PARTS | {"instruction": instruction}
    plain = replace(metadata, input_template="", input_format="", input_variables={}, truncation_side="right")
    return replace(plain, prompts=prompts, default_prompt="", end_ids=[])


def _as_qwen_parts(metadata: Metadata) -> Metadata | None:
    """If the template is Qwen3-Reranker's: older runtimes know that one, so the file need not shut them out."""
    default = metadata.prompts.get(metadata.default_prompt, "")
    instruction = default or _QWEN_PARTS["instruction"]
    for text in _AWKWARD_TEXTS:
        pair = {"query": text, "document": text[1:]}
        inside = _QWEN_PARTS["pair"].format(instruction=text or instruction, **pair)
        try:
            if render_input(metadata, text or default, pair) != _QWEN_PARTS["before"] + inside + _QWEN_PARTS["after"]:
                return None
        except InputError:
            return None
    # In parts, an instruction is all text, and a cut is on the right.
    return _in_parts(metadata, instruction) if metadata.truncation_side == "right" and "<" not in default else None


def _side_by_side(metadata: Metadata, tokenizer: Tokenizer, special_tokens: bool) -> Metadata:
    probe = tokenizer.encode("a", "a", add_special_tokens=special_tokens)
    added = "".join("+" if is_added else "a" for is_added in probe.special_tokens_mask)
    length = len(tokenizer.encode("a", add_special_tokens=False).ids)
    first = added.index("a")
    second = added.index("a", first + length)
    bos, separator, end = probe.ids[:first], probe.ids[first + length : second], probe.ids[second + length :]
    return replace(metadata, input_format="pair", bos_ids=bos, separator_ids=separator, end_ids=end)
