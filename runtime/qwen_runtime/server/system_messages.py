"""System messages come in any number and place. Many templates take one, at the start."""

from contextlib import suppress

from qwen_runtime.errors import InputError
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.server.fields import Json
from qwen_runtime.text import chat
from qwen_runtime.text.messages import check_messages, joined

_TRIAL = [
    {"role": "system", "content": "?"},
    {"role": "user", "content": "\ue000"},
    {"role": "system", "content": "\ue001"},
]


def with_one_system_prompt(messages: list[Json]) -> list[Json]:
    """The system messages at the start become one."""
    count = next((index for index, item in enumerate(messages) if item["role"] != "system"), len(messages))
    text = joined(*(item["content"] for item in messages[:count]))
    return [{"role": "system", "content": text}, *messages[count:]] if text else messages[count:]


def for_template(messages: list[Json], model: LoadedModel) -> list[Json]:
    """If it cannot show a later system message in its place, that joins a user's or a tool's turn beside it.

    In the system prompt it would change all that follows, and so lose the cache. As a question of its own, it would
    make a template drop the thinking of the tool loop before it.
    """
    if all(message.get("role") not in ("system", "developer") for message in messages[1:]) or _shows_later(model):
        return messages
    turns: list[Json] = []
    unplaced = ""
    for message in with_one_system_prompt(check_messages(messages)):
        role, text = message["role"], message["content"]
        if role == "system" and turns and turns[-1]["role"] != "assistant":
            turns[-1]["content"] = joined(turns[-1]["content"], text)
        elif role == "system" and turns:
            unplaced = joined(unplaced, text)
        elif role == "assistant":
            turns, unplaced = [*turns, *_question(unplaced), message], ""
        else:
            turns, unplaced = [*turns, message | {"content": joined(unplaced, text)}], ""
    return turns + _question(unplaced)


def _shows_later(model: LoadedModel) -> bool:
    """Found by trial. A template may raise, skip it, or move it to the start."""
    with suppress(InputError):
        return "\ue001" in chat.render(model.metadata, _TRIAL).partition("\ue000")[2]
    return False


def _question(text: str) -> list[Json]:
    return [{"role": "user", "content": text}] if text else []
