"""What a batch's result was made from, as short hashes, so that --resume can tell when that has changed."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qwen_runtime.cli.batch_input import Line
from qwen_runtime.format.integrity import weights_id
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.runners.loading import Loading

Provenance = dict[str, str]

KEY, INPUT = "made_from", "input"  # in a record; and in what that holds, for its own line
_SHAPING = ("device", "cache_type", "context", "image_tokens")  # the other ways of loading change no answer


def of_batch(model: LoadedModel, loading: Loading, options: Mapping[str, Any]) -> Provenance:
    """The model, and each flag that can change an answer. `options` are those that were given."""
    entries = replace(model.metadata, data_file="", verification={}).to_entries()  # its files may be renamed
    flags = {name: value for name, value in options.items() if name != "speculate"}
    flags |= {name: getattr(loading, name) for name in _SHAPING}
    flags["adapter"] = {name: each.salt.hex() for name, each in model.adapters.items()} or None
    given = {f"--{name.replace('_', '-')}": value for name, value in flags.items() if value is not None}
    return {
        name: _hash(value)
        for name, value in {"model": [weights_id(model.path, model.metadata), entries], **given}.items()
    }


def of_line(line: Line) -> str:
    """It does not follow how the line is spelt, only what it holds."""
    return _hash([{name: value for name, value in line.fields.items() if value is not None}, line.error])


def _hash(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=4).hexdigest()
