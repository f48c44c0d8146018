"""Messages and tools, as clients send them, to the form that a model's template takes."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from qwen_runtime.errors import InputError
from qwen_runtime.text.calls import CALL_END, CALL_START, ToolCall
from qwen_runtime.text.parts import Part, UnreadableError, is_given, left_out_kind, read_part, text_part
from qwen_runtime.text.schema import as_json
from qwen_runtime.text.style import CallForm, Style

Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_REASONING_KEYS = ("reasoning_content", "reasoning")


def check_messages(given: Sequence[Any]) -> list[Message]:
    """A content is a string, or parts if it has images. Calls are whole, and what holds nothing is left out."""
    for index, message in enumerate(given):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"message {index} needs a role and a content")
        if message["role"] not in _ROLES:  # templates skip a role that they do not know, without a word
            raise InputError(f"message {index} has role {message['role']!r}; use system, user, assistant or tool")
    asked = newest_question(given)
    return [_check_message(message, index, index != asked) for index, message in enumerate(given)]


def newest_question(messages: Sequence[Mapping[str, Any]]) -> int | None:
    """The index of what the user has just sent. A fault there is refused; any other would end the conversation."""
    roles = {index: each.get("role") for index, each in enumerate(messages)}
    turns = [index for index, role in roles.items() if role not in ("system", "developer")]
    if turns and roles[turns[-1]] == "assistant":  # it is being continued
        turns.pop()
    # Where a tool's result cannot hold an image, agents send that in a user's turn right after it.
    is_asked = turns and roles[turns[-1]] == "user" and roles.get(turns[-1] - 1) != "tool"
    return turns[-1] if is_asked else None


def settled(parts: list[Part]) -> Any:
    """A string, unless there are images. Neighbouring texts become one, or a control token could be typed in halves."""
    merged: list[Part] = []
    for are_images, run in itertools.groupby(parts, lambda part: part["type"] == "image"):
        own = list(run)
        merged += own if are_images else [text_part(text_in(own))]
    return merged if any(part["type"] == "image" for part in merged) else text_in(merged)


def _check_message(given: Mapping[str, Any], index: int, is_past: bool) -> Message:
    role = _ROLES[given["role"]]
    message = without_nulls(given) | {"role": role}
    try:
        parts = _parts_of(message, is_past and role != "system")
        if role not in ("user", "tool") and any(part["type"] == "image" for part in parts):
            raise InputError("only a user's message or a tool's result can hold an image")
        thoughts = text_in([part for part in parts if part["type"] == "reasoning"])
        if reasoning := _reasoning_of(message) or thoughts:
            message |= dict.fromkeys(_REASONING_KEYS, reasoning)  # templates read one or the other
        if thoughts and role != "assistant":
            raise InputError("only an assistant's message can hold reasoning")
    except InputError as error:
        raise InputError(f"message {index}: {error}") from error
    if calls := message.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise InputError(f"message {index}: tool_calls must be a list, in an assistant's message")
        message["tool_calls"] = [_check_call(call, index, number) for number, call in enumerate(calls)]
    for key in ("name", "function_call", "audio", *_REASONING_KEYS):
        if not is_given(message.get(key)):
            message.pop(key, None)
    return message | {"content": settled([part for part in parts if part["type"] != "reasoning"])}


def _parts_of(message: Message, may_leave_out: bool) -> list[Part]:
    for key in ("function_call", "audio", "images", "tools"):
        if is_given(message.get(key)):
            raise InputError(f"{key} is not supported in a message")
    content = message.get("content", "" if message["role"] in ("assistant", "tool") else None)
    parts = []
    for given in content if isinstance(content, list | tuple) else [_as_string(content)]:
        try:
            parts.append(read_part(given))
        except UnreadableError as error:
            if not may_leave_out:
                raise
            parts.append(left_out_kind(error))
    is_empty = all(part.get("text") == "" for part in parts)
    return [text_part(_as_string(message.get("refusal", "")))] if is_empty else parts


def _as_string(content: Any) -> str:
    if not isinstance(content, str):
        raise InputError("content must be text, or a list of text parts and images")
    return content


def _reasoning_of(message: Message) -> str:
    """Under the names that DeepSeek, vLLM, ollama, OpenRouter and LiteLLM give it."""
    texts = {message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str)} - {""}
    if len(texts) > 1:
        raise InputError("its reasoning and reasoning_content differ; give one of them")
    if texts:
        return str(texts.pop())
    if isinstance(thinking := message.get("thinking"), str) and thinking:
        return thinking
    blocks = message.get("reasoning_details") or message.get("thinking_blocks")
    listed = [block for block in blocks if isinstance(block, Mapping)] if isinstance(blocks, list) else []
    return "".join(str(block.get("text") or block.get("thinking") or "") for block in listed)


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


def _check_call(given: Any, index: int, number: int) -> dict[str, Any]:
    """OpenAI's form, or a bare name and arguments as a Result has them. The arguments become an object."""
    call = vars(given) if isinstance(given, ToolCall) else given
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            call = {"id": call.get("id"), "name": name, "arguments": {"input": text}}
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
