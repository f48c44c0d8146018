"""Python's side of the cases in tests/cases, which the library's own tests read too."""

import dataclasses
import functools
import itertools
import json
from pathlib import Path

from qwen_runtime.errors import ContextFullError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.options import Options
from qwen_runtime.prepare.generation import _reply
from qwen_runtime.prepare.shortening import with_room_to_answer
from qwen_runtime.text.images import ImageReader
from qwen_runtime.text.prompts import PromptEncoder
from qwen_runtime.text.reply import deltas_of

FOLDER = Path(__file__).with_name("cases")


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text("utf-8"))


@functools.cache
def metadata_of(template):
    sizes = {"layers": 1, "kv_heads": 1, "head_dim": 1, "vocab_size": 320, "max_positions": 2048}
    return Metadata(**sizes, tokenizer=json.dumps(read("tokenizer")), **read("templates")[template])


def kind_of(error):
    """As the library names it."""
    return "context_full" if isinstance(error, ContextFullError) else "bad_request"


def outcome(case):
    """The prompt, with each added token as its id; or, if the model `writes` something, the events."""
    metadata, request = metadata_of(case.get("template", "qwen")), dict(case["request"])
    encoder, prompt = (
        PromptEncoder(metadata, case.get("context", 2048)),
        request.pop("prompt", request.pop("messages", None)),
    )
    encoder.images = ImageReader(metadata, opens_paths=True) if metadata.vision else None
    if request.pop("drop_turns", False):
        prompt = with_room_to_answer(encoder, prompt, request)
    options = Options.resolve({}, request)
    encoded, tokenizer = encoder.prepare(prompt, options), encoder.tokenizer
    if "writes" not in case:
        runs = itertools.groupby(encoded.ids, lambda token: token in encoder.style.added)
        return [part for added, run in runs for part in (run if added else [tokenizer.decode(list(run))])]
    reply, tokens, events = _reply(encoder, encoded, options), tokenizer.encode(case["writes"]).ids, []
    for index, token in enumerate([*tokens, None]):
        _, parts = reply.push(token, last=token is None, may_stop=index >= options.min_tokens)
        for delta in deltas_of(parts):
            [(field, value)] = [(field, value) for field, value in dataclasses.asdict(delta).items() if value]
            if field != "tool_call" and events and field in events[-1]:
                events[-1][field] += value
            else:
                events.append({field: value})
        if reply.stop_string:
            return [*events, "stopped"]
    return events
