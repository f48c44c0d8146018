"""Messages and tools, as clients send them, to the form that a model's template takes."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from qwen_runtime.errors import InputError
from qwen_runtime.text.calls import CALL_END, CALL_START, ToolCall
from qwen_runtime.text.schema import as_json
from qwen_runtime.text.style import CallForm, Style

Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def check_message(given: Any, index: int) -> Message:
    """Its content is a string, or parts if it has images. Its calls are whole, and nulls are left out."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(f"message {index} needs a role and a content")
    if given["role"] not in _ROLES:  # templates skip a role that they do not know, without a word
        raise InputError(f"message {index} has role {given['role']!r}; use system, user, assistant or tool")
    if unsupported := [key for key in ("function_call", "audio") if given.get(key)]:
        raise InputError(f"message {index}: {unsupported[0]} is not supported")
    message = without_nulls(given) | {"role": _ROLES[given["role"]]}
    content = message.get("content", "" if message["role"] in ("assistant", "tool") else None)
    if isinstance(content, list | tuple):
        content = [_check_part(part, index) for part in content]
        if all("text" in part for part in content):
            content = "".join(part["text"] for part in content)
        elif message["role"] not in ("user", "tool"):
            raise InputError(f"message {index}: only a user's message or a tool's result can hold an image")
    elif not isinstance(content, str):
        raise _not_content(index)
    if content == "" and not isinstance(content := message.get("refusal", ""), str):
        raise _not_content(index)
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant" or not isinstance(calls, list | tuple):
            raise InputError(f"message {index}: tool_calls must be a list, in an assistant's message")
        message["tool_calls"] = [_check_call(call, index, number) for number, call in enumerate(calls)]
    return message | {"content": content}


def check_tools(tools: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Those for the template. A null is the same as a key that is left out."""
    return [
        without_nulls(tool) | ({"function": without_nulls(tool["function"])} if "function" in tool else {})
        for tool in tools
        if not tool.get("defer_loading")  # it may be called, but a message is what describes it
    ]


def in_form(message: Message, style: Style, tools: bool) -> list[Message]:
    """Messages that the template will show. Only one that has calls, or is the result of one, changes."""
    if not message.keys() & {"tool_calls", "tool_call_id"}:
        return [message]
    form = style.call_form(tools)
    if "tool_calls" not in message:
        return [message | {"tool_call_id": _id_in_form(message["tool_call_id"], form)}]
    calls, rest = message["tool_calls"], {key: value for key, value in message.items() if key != "tool_calls"}
    if form is None:
        texts = [f"{CALL_START}\n{_as_text(call['function'])}\n{CALL_END}" for call in calls]
        return [rest | {"content": "\n".join(filter(None, [rest["content"], *texts]))}]
    calls = [_call_in_form(call, form) for call in calls]
    groups = [calls] if form.several else [[call] for call in calls]
    turns = [rest | {"content": "" if form.with_content else None, "tool_calls": group} for group in groups]
    if form.with_content:
        turns[0]["content"] = rest["content"]
    return [rest, *turns] if rest["content"] and not form.with_content else turns


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def joined(*contents: Any, separator: str = "\n\n") -> Any:
    """Texts, or lists of parts, as one content."""
    given = list(filter(None, contents))
    if all(isinstance(content, str) for content in given):
        return separator.join(given)
    spaced = [each for content in given for each in (separator, content)][1:]
    return [part for each in spaced for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)]


def text_in(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _check_part(part: Any, index: int) -> dict[str, Any]:
    """An image may come in transformers' forms, or in OpenAI's."""
    if not isinstance(part, Mapping):
        raise _not_content(index)
    if "video" in str(part.get("type")) or "video" in part:
        raise InputError(f"message {index}: video is not supported")
    if isinstance(text := part.get("text", part.get("refusal")), str):
        return {"type": "text", "text": text}
    sources = (part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None)
    source = next(sources, None) if part.get("type", "image") in ("image", "image_url") else None
    if (source := source.get("url") if isinstance(source, Mapping) else source) is None:
        raise _not_content(index)
    return {"type": "image", "image": source}


def _not_content(index: int) -> InputError:
    return InputError(f"the content of message {index} must be text, or a list of text parts and images")


def _check_call(given: Any, index: int, number: int) -> dict[str, Any]:
    """OpenAI's form, or a bare name and arguments as a Result has them. The arguments become an object."""
    call = vars(given) if isinstance(given, ToolCall) else given
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"tool call {number} of message {index} needs a function with a name")
    function = {"name": function["name"], "arguments": _decoded(function.get("arguments", function.get("parameters")))}
    return {"id": call.get("id") or f"call{index:03}{number:02}", "type": "function", "function": function}


def _decoded(arguments: Any) -> Any:
    """Some clients encode them twice. What a model once got wrong is shown as it was."""
    with suppress(ValueError, RecursionError):
        while isinstance(arguments, str):
            value = json.loads(arguments.strip() or "{}", strict=False)
            _as_text(value).encode()  # an escape may stand for half a character
            arguments = value
    return arguments or {}


def _call_in_form(call: dict[str, Any], form: CallForm) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not form.any_arguments and not isinstance(arguments, Mapping):
        arguments = {"arguments": arguments}
    function = call["function"] | {"arguments": _as_text(arguments) if form.arguments_as_text else arguments}
    return call | {"id": _id_in_form(call["id"], form), "function": function}


def _id_in_form(given: Any, form: CallForm | None) -> str:
    if form is None or form.any_id or re.fullmatch("[A-Za-z0-9]{9}", str(given)):
        return str(given)
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)
