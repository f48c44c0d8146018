"""transformers takes only the vocabulary and the merges from tokenizer.json, and the rest from a class of its own."""

import json
import logging
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from qwen_export.read.jsonfile import read_optional_json
from qwen_export.read.jsonobject import JsonObject

_log = logging.getLogger("qwen_export")

_SPLITTING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "Qwen2Tokenizer": _SPLITTING % (r"\p{L}", r"\p{L}"),
    "Qwen3_5Tokenizer": _SPLITTING % (r"[\p{L}\p{M}]", r"\p{L}\p{M}"),  # a mark stays with its letter
}
AS_SAVED = "_split_as_saved"  # in the settings of a tokenizer that we have made ourselves
# For these types of model, it overrides the class that the files name.
_ALWAYS_THEIR_OWN = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")


def as_its_class_makes_it(tokenizer: Tokenizer, folder: Path, entries: JsonObject, family: str) -> Tokenizer:
    """A class that does not fit the vocabulary would make nonsense of it, so then the file stands."""
    name, saved = _class_name(folder, entries, family), json.loads(tokenizer.to_str())
    is_byte_level = '"ByteLevel"' in json.dumps([saved["pre_tokenizer"], saved["decoder"]])
    known = (*PATTERNS, "GPT2Tokenizer") if is_byte_level else ("LlamaTokenizer",)
    if name not in known or entries.get(AS_SAVED) or not isinstance(tokenizer.model, BPE):
        return tokenizer
    saved["model"] |= {"ignore_merges": False, "unk_token": None}
    saved["model"] |= {"byte_fallback": not is_byte_level, "fuse_unk": not is_byte_level}
    made, has_space = Tokenizer.from_str(json.dumps(saved)), entries.flag("add_prefix_space", not is_byte_level)
    made.normalizer = normalizers.NFC() if name in PATTERNS else None
    if is_byte_level:
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=has_space, use_regex=name not in PATTERNS)
        split = [pre_tokenizers.Split(Regex(PATTERNS[name]), "isolated")] if name in PATTERNS else []
        made.pre_tokenizer = pre_tokenizers.Sequence([*split, in_bytes]) if split else in_bytes
        made.decoder = decoders.ByteLevel()
    else:
        scheme = "never" if not has_space else "always" if entries.flag("legacy") else "first"
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_space else steps)
    _log.info("%s: text is split as transformers' %s splits it", folder, name)
    return made


def _class_name(folder: Path, entries: JsonObject, family: str) -> str:
    config = read_optional_json(folder / "config.json")  # an adapter's folder has none
    own = "Qwen3_5Tokenizer" if family.startswith("qwen3_5") else "Qwen2Tokenizer" if "qwen" in family else ""
    named = entries.get("tokenizer_class") or config.get("tokenizer_class")
    return own if not named or config.get("model_type") in _ALWAYS_THEIR_OWN else str(named).removesuffix("Fast")
