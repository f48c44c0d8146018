"""A GGUF's vocabulary as the files of a tokenizer. It only names its splitting pattern, so the name must be known."""

import json
import re
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from qwen_export.read.jsonobject import JsonObject
from qwen_export.read.tokenizer_class import AS_SAVED, PATTERNS
from qwen_runtime.errors import InputError


class Splitting(NamedTuple):
    pattern: str = ""  # in place of GPT-2's
    parts_digits: bool = False
    composes: bool = False  # to NFC
    is_llama_3: bool = False  # which begins with a BOS, and takes a whole word as one token if it has it


_QWEN2 = Splitting(PATTERNS["Qwen2Tokenizer"], composes=True)
_LLAMA_3 = Splitting(_QWEN2.pattern.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), is_llama_3=True)
_SPLITTINGS = {
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": Splitting(PATTERNS["Qwen3_5Tokenizer"], composes=True),
    "llama-bpe": _LLAMA_3,
    "llama3": _LLAMA_3,
    "smaug-bpe": Splitting(_LLAMA_3.pattern),
    "smollm": Splitting(parts_digits=True),
    "gpt-2": Splitting(),
}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|eom_id|>")  # the file has one EOS, and llama.cpp stops at these by name
_FILLER = re.compile(r"\[PAD\d+\]")
_UNSUPPORTED = ("normalizer.lowercase", "normalizer.strip_accents", "add_space_prefix", "remove_extra_whitespaces")


def tokenizer_files(settings: JsonObject) -> tuple[dict[str, Any], list[int]]:
    """By their names in a checkpoint; and the stop ids."""
    if settings.get("tokenizer.ggml.model") != "gpt2":
        settings.refuse("tokenizer.ggml.model", "only byte-level tokenizers are read from GGUF; export the original")
    if (splitting := _SPLITTINGS.get(str(settings.get("tokenizer.ggml.pre")))) is None:
        settings.refuse("tokenizer.ggml.pre", f"the known ways to split text are {', '.join(_SPLITTINGS)}")
    for key in filter(settings.get, (f"tokenizer.ggml.{name}" for name in _UNSUPPORTED)):
        settings.refuse(key, "this changes how text is split, and is not supported")
    tokenizer = _tokenizer(settings, splitting)

    def named(kind: str) -> str | None:
        if (key := f"tokenizer.ggml.{kind}_token_id") not in settings:
            return None
        token: str | None = tokenizer.id_to_token(min(settings.count(key, least=0), 2**31))
        return token if token or kind not in ("eos", "eot") else settings.refuse(key, "the file has no such token")

    def added(kind: str, default: bool) -> list[str]:
        if not settings.flag(key := f"tokenizer.ggml.add_{kind}_token", default):
            return []
        return [named(kind) or settings.refuse(key, "the file has no such token")]

    before, after = added("bos", splitting.is_llama_3), added("eos", False)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*["before"] * len(before), "$A", *["after"] * len(after)],
        special_tokens=[
            {"id": place, "ids": [tokenizer.token_to_id(token)], "tokens": [token]}
            for place, tokens in (("before", before), ("after", after))
            for token in tokens
        ],
    )
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = [{"name": name, "template": settings.get(key)} for name, key in keys.items() if key in settings]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", AS_SAVED: True, "chat_template": templates}
    # An id that training has left behind may be an ordinary word's, which a name would make special.
    words = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    config |= {name: token for name, kind in _NAMED.items() if (token := named(kind)) in words}
    ends = map(tokenizer.token_to_id, filter(None, [*map(named, ("eos", "eot", "eom")), *_ENDS]))
    files = {"tokenizer.json": json.loads(tokenizer.to_str()), "tokenizer_config.json": config}
    listed = settings.get("tokenizer.ggml.eos_token_ids", [])  # ollama's
    return files, [number for number in ends if number is not None] + (listed if isinstance(listed, list) else [listed])


def _tokenizer(settings: JsonObject, splitting: Splitting) -> Tokenizer:
    tokens, kinds, merges = (settings.get(f"tokenizer.ggml.{name}") for name in ("tokens", "token_type", "merges"))
    try:
        # The converter fills the vocabulary up to the table's size.
        real = [(n, *pair) for n, pair in enumerate(zip(tokens, kinds, strict=True)) if not _FILLER.fullmatch(pair[0])]
        if len(vocabulary := {token: number for number, token, _ in real}) != len(real):
            raise ValueError("a token comes twice")
        pairs = [tuple(merge.split(" ")) for merge in merges]
        tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=splitting.is_llama_3))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{settings.origin}: its vocabulary is damaged ({error!s:.200}); download it again") from error
    added = [(token, kind) for _, token, kind in real if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)]
    tokenizer.add_tokens(
        [AddedToken(text, normalized=False, special=kind == TokenType.CONTROL) for text, kind in added]
    )
    if settings.flag("tokenizer.ggml.normalizer.nfc", splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    steps: list[Any] = [pre_tokenizers.Split(Regex(splitting.pattern), "isolated")] if splitting.pattern else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] if splitting.parts_digits else []
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer
