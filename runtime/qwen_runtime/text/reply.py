"""Split Qwen's text into reasoning, content and tool calls, as it streams."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from qwen_runtime.text.stream import start_of_partial

THINK_START, THINK_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Delta:
    """One field's next part. A tool call comes whole."""

    reasoning: str = ""
    content: str = ""
    tool_call: ToolCall | None = None


class ReplyParser:
    """The fields do not depend on how the text is cut into pieces. Text with no markers is content, unchanged."""

    def __init__(self, inside_think: bool = False, tools: bool = False) -> None:
        self._read = self._reasoning if inside_think else self._opening
        self._tools = tools
        self._buffer = ""
        self._trim = inside_think  # whitespace that follows a marker is layout
        self._ended = False

    def parse(self, pieces: Iterable[str]) -> Iterator[Delta]:
        for piece in pieces:
            yield from self.push(piece)
        yield from self.push("", last=True)

    def push(self, text: str, last: bool = False) -> list[Delta]:
        self._buffer, self._ended = self._buffer + text, last
        deltas: list[Delta] = []
        while self._read(deltas):  # each reader returns True when it hands over to another
            pass
        return [delta for delta in deltas if delta != Delta()]

    def _opening(self, deltas: list[Delta]) -> bool:
        start = self._buffer.lstrip()
        if start.startswith(THINK_START):
            self._buffer, self._read, self._trim = start.removeprefix(THINK_START), self._reasoning, True
        elif self._ended or not THINK_START.startswith(start):
            self._read = self._content
        else:
            return False
        return True

    def _reasoning(self, deltas: list[Delta]) -> bool:
        text, found = self._take_until(THINK_END)
        deltas.append(Delta(reasoning=text))
        if found:
            self._buffer, self._read, self._trim = self._buffer.lstrip().removeprefix(THINK_END), self._content, True
        return found

    def _content(self, deltas: list[Delta]) -> bool:
        text, found = self._take_until(CALL_START if self._tools else None)
        deltas.append(Delta(content=text))
        if found:
            self._read = self._call
        return found

    def _call(self, deltas: list[Delta]) -> bool:
        body = self._buffer.partition(CALL_START)[2]
        # The closing marker may also stand inside an argument's string, so try each one.
        ends = [index for index in range(len(body)) if body.startswith(CALL_END, index)] if CALL_END in body else []
        for end in [*ends, len(body)] if self._ended else ends:
            if (call := _tool_call(body[:end])) is not None:
                deltas.append(Delta(tool_call=call))
                self._buffer, self._read, self._trim = body[end + len(CALL_END) :], self._content, True
                return True
        if not self._ended:
            return False
        # What is not a call stays visible as content.
        broken, marker, self._buffer = self._buffer.partition(CALL_END)
        deltas.append(Delta(content=broken + marker))
        self._read, self._trim = self._content, False
        return True

    def _take_until(self, marker: str | None) -> tuple[str, bool]:
        """The text that surely precedes the marker and the whitespace before it, and whether the marker is here."""
        text = self._buffer.lstrip() if self._trim else self._buffer
        cut, found = len(text), marker is not None and marker in text
        if marker is not None and (found or not self._ended):
            cut = len(text[: text.index(marker) if found else start_of_partial(text, [marker])].rstrip())
        self._buffer, self._trim = text[cut:], self._trim and not text
        return text[:cut], found


def _tool_call(text: str) -> ToolCall | None:
    try:
        call = json.loads(text)
        arguments = call.get("arguments", {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (AttributeError, ValueError, RecursionError):
        return None
    return (
        ToolCall(call["name"], arguments) if isinstance(call.get("name"), str) and isinstance(arguments, dict) else None
    )
