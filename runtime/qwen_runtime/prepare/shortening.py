"""Make a conversation fit by leaving out its oldest turns."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from qwen_runtime.errors import ContextFullError
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.options import Options

Conversation = list[dict[str, Any]]


def fits(model: LoadedModel, messages: Conversation, given: Mapping[str, Any], tokens: int) -> bool:
    try:
        model.encoder.with_context(tokens + 1).encode(messages, Options.resolve({}, given))
    except ContextFullError:
        return False
    return True


def newest_turns(model: LoadedModel, messages: Conversation, given: Mapping[str, Any], tokens: int) -> Conversation:
    """As many as fit in these tokens. A turn begins with a question. The last stays, and so does a system prompt."""
    system = messages[:1] if messages[0]["role"] == "system" else []
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [len(system)]
    first = bisect_left(starts[:-1], True, key=lambda start: fits(model, system + messages[start:], given, tokens))
    return system + messages[starts[first] :]
