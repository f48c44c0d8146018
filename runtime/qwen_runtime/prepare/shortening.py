"""Make a conversation fit by leaving out its oldest turns."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from qwen_runtime.errors import ContextFullError
from qwen_runtime.options import Options
from qwen_runtime.text.prompts import PromptEncoder

Conversation = list[dict[str, Any]]


def fits(encoder: PromptEncoder, messages: Conversation, given: Mapping[str, Any], tokens: int) -> bool:
    try:
        encoder.with_context(tokens + 1).encode(messages, Options.resolve({}, given))
    except ContextFullError:
        return False
    return True


def newest_turns(encoder: PromptEncoder, messages: Conversation, given: Mapping[str, Any], tokens: int) -> Conversation:
    """As many as fit in these tokens. A turn begins with a question. The last stays, and so does a system prompt."""
    system = messages[:1] if messages[0]["role"] in ("system", "developer") else []
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [len(system)]
    first = bisect_left(starts[:-1], True, key=lambda start: fits(encoder, system + messages[start:], given, tokens))
    return system + messages[starts[first] :]


def with_room_to_answer(encoder: PromptEncoder, messages: Conversation, given: Mapping[str, Any]) -> Conversation:
    """What is left after a drop has to be read again, so one drop frees half of the context."""
    context = encoder.context
    assert context is not None
    room = min(Options.resolve({}, given).max_new_tokens, context // 4)
    if fits(encoder, messages, given, context - room):
        return messages
    return newest_turns(encoder, messages, given, context // 2)
