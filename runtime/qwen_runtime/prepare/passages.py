"""A file of text, or of chats as trainers keep them, to the ids that a model is scored or calibrated on."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from qwen_runtime.cache.base import common_prefix
from qwen_runtime.errors import InputError
from qwen_runtime.format.textfile import read_text
from qwen_runtime.options import Options
from qwen_runtime.text.messages import Message, check_messages
from qwen_runtime.text.prompts import MAX_PROMPT_CHARACTERS, PromptEncoder

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORMS = 'give each line "messages", "conversations", "prompt" and "completion", "instruction" and "output", or "text"'


class Passage(NamedTuple):
    ids: list[int]
    start: int  # of those that are scored


class Chat(NamedTuple):
    place: str  # in its file
    messages: list[Message]
    tools: Any


def read_corpus(path: Path) -> str | list[Chat]:
    """Of its first MAX_PROMPT_CHARACTERS characters. A file of JSON records is never taken for prose."""
    text = read_text(path, MAX_PROMPT_CHARACTERS)
    if not (records := list(_records(path, text))):
        return text
    if all(isinstance(record, dict) and record.keys() & {"text"} and not _turns(record) for record in records):
        return "\n\n".join(str(record["text"]) for record in records)
    return [_chat(record, f"{path}: record {number}") for number, record in enumerate(records, 1)]


def answers(chat: Chat, encoder: PromptEncoder) -> Iterator[Passage]:
    """Each of the assistant's turns, to its closing token, after the prompt that the model would have had for it."""
    for index, message in enumerate(chat.messages):
        if index and message["role"] == "assistant":
            has_thought = "reasoning_content" in message or "</think>" in message["content"]
            options = {"tools": chat.tools, "think": None if has_thought else False}
            try:
                prompt, ids = (
                    encoder.encode(chat.messages[:end], Options.resolve({}, options)) for end in (index, index + 1)
                )
                if ends := [place for place, token in enumerate(ids) if token in encoder.style.turn_end_ids]:
                    ids = ids[: ends[-1] + 1]
                else:
                    options["continue_final_message"] = True
                    ids = encoder.encode(chat.messages[: index + 1], Options.resolve({}, options))
            except InputError as error:
                raise InputError(f"{chat.place}: {error}") from error
            if 0 < (start := common_prefix(prompt, ids)) < len(ids):
                yield Passage(ids, start)


def _records(path: Path, text: str) -> Iterator[Any]:
    """Of JSON Lines, or of one JSON array of objects. None for prose."""
    decoder, is_cut = json.JSONDecoder(), len(text) == MAX_PROMPT_CHARACTERS
    is_array = text.lstrip().startswith("[") and path.suffix != ".jsonl" and "\n[" not in text
    position, between = text.index("[") + 1 if is_array else 0, " \t\n,]" if is_array else " \t\n"
    count = 0
    while True:
        while position < len(text) and text[position] in between:
            position += 1
        if position == len(text):
            return
        record = None
        with suppress(ValueError, RecursionError):
            record, position = decoder.raw_decode(text, position)
        if not isinstance(record, dict) and not (isinstance(record, list) and record and isinstance(record[0], dict)):
            if (is_cut and count) or (count == 0 and path.suffix not in (".json", ".jsonl")):
                return
            raise InputError(f"{path}: record {count + 1} is not a JSON object")
        count += 1
        yield record


def _turns(record: Any) -> Any:
    match record:
        case list():
            return record
        case {"messages": list(turns)} | {"conversations": list(turns)}:
            return turns
        case {"prompt": list(prompt), "completion": list(completion)}:
            return prompt + completion
        case {"prompt": str(question), "completion": str(answer)}:
            return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        case {"instruction": str(question), "output": str(answer)}:
            asked = "\n\n".join(filter(None, [question, record.get("input")]))
            return _turns({"prompt": asked, "completion": answer})
    return None


def _chat(record: Any, place: str) -> Chat:
    if not (turns := _turns(record)):
        raise InputError(f"{place} is no chat; {_FORMS}")
    fields = record if isinstance(record, dict) else {}
    system = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
    try:
        tools = json.loads(fields["tools"] or "null") if isinstance(fields.get("tools"), str) else fields.get("tools")
        return Chat(place, check_messages([*system, *map(_in_openais_form, turns)]), tools)
    except ValueError as error:
        raise InputError(f"{place}: {error}") from error


def _in_openais_form(turn: Any) -> Any:
    if isinstance(turn, Mapping) and isinstance(speaker := turn.get("from"), str):
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}
    return turn
