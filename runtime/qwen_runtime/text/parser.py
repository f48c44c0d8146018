"""Split what a model wrote into reasoning, content and tool calls, as it streams."""

from typing import Literal, NamedTuple

from qwen_runtime.text.calls import CALL_END, CALL_START, CallStyle, Functions, ToolCall
from qwen_runtime.text.stream import start_of_partial

THINK_START, THINK_END = "<think>", "</think>"
MARKERS = (THINK_START, THINK_END, CALL_START, CALL_END)

Field = Literal["reasoning", "content", "calls", "layout"]  # layout is think markers, and the space around markers
Start = Literal["opening", "thinking", "reasoning", "content"]  # thinking is just after THINK_START

_ENDS_TRIED = 8  # the closing marker may also stand inside an argument


class Part(NamedTuple):
    field: Field
    text: str
    calls: tuple[ToolCall, ...] = ()


class ReplyParser:
    """The parts' texts add up to the input, and their fields do not depend on how it is cut into pieces.

    Text with no markers is content, unchanged. With no functions, calls are content too.
    """

    def __init__(self, style: CallStyle, functions: Functions, start: Start = "opening") -> None:
        self._style, self._functions = style, functions
        self._call_marker = [CALL_START] if functions and style.tagged else []
        self._read = {"opening": self._opening, "content": self._content}.get(start, self._reasoning)
        self._after_marker = start == "thinking"
        self._buffer, self._ended = "", False
        self._parts: list[Part] = []

    @property
    def thinking(self) -> bool:
        return self._read == self._reasoning

    def push(self, text: str, last: bool = False) -> list[Part]:
        self._buffer, self._ended, self._parts = self._buffer + text, last, []
        while self._read():  # a reader returns True when another, or itself, may get further
            pass
        return self._parts

    def _opening(self) -> bool:
        start = self._buffer.lstrip()
        if start.startswith(THINK_START):
            self._pass_marker(THINK_START)
            self._read = self._reasoning
        elif self._ended or not THINK_START.startswith(start):
            self._read = self._answer
        else:
            return False
        return True

    def _reasoning(self) -> bool:
        found = self._take_until("reasoning", [THINK_END, *self._call_marker])
        if found == THINK_END:
            self._pass_marker(THINK_END)
            self._read = self._answer
        elif found:
            self._read = self._calls_while_thinking
        return bool(found)

    def _calls_while_thinking(self) -> bool:
        """They are real if the reply ends with them, and otherwise just thought about."""
        rest, calls = self._buffer, []
        undecided = THINK_END not in rest
        while undecided and rest.lstrip().startswith(CALL_START):
            if (found := self._next_call(rest)) is None:
                return False
            rest, undecided = rest[found[0] :], bool(found[1])
            calls += found[1]
        if undecided and not self._ended and CALL_START.startswith(rest.lstrip()):
            return False
        if undecided and not rest.strip():
            self._give("calls", len(self._buffer), calls)
            self._read = self._content
        else:
            self._give("reasoning", self._buffer.index(CALL_START) + len(CALL_START))
            self._read = self._reasoning
        return True

    def _answer(self) -> bool:
        if self._functions and not self._style.tagged:
            if not self._ended and self._may_be_call(self._buffer):
                return False
            if calls := self._style.read(self._buffer, self._functions):
                self._give("calls", len(self._buffer), calls)
        self._read = self._content
        return True

    def _content(self) -> bool:
        if found := self._take_until("content", self._call_marker):
            self._read = self._call
        return bool(found)

    def _call(self) -> bool:
        if (found := self._next_call(self._buffer)) is None:
            return False
        length, calls = found
        self._give("calls" if calls else "content", length, calls)  # what is not a call stays visible
        self._read, self._after_marker = self._content, bool(calls)
        return True

    def _next_call(self, text: str) -> tuple[int, list[ToolCall]] | None:
        """How much of the text is a call, or else reaches past its false marker. None until that is known."""
        start = end = text.index(CALL_START) + len(CALL_START)
        if not self._may_be_call(text[start:]):
            return start, []
        for _ in range(_ENDS_TRIED):
            if (end := text.find(CALL_END, end)) < 0:
                if not self._ended:
                    return None
                calls = self._style.read(text[start:], self._functions)  # a stop may have taken the closing marker
                return (len(text), calls) if calls else (start, [])
            if calls := self._style.read(text[start:end], self._functions):
                return end + len(CALL_END), calls
            end += len(CALL_END)
        return start, []

    def _may_be_call(self, body: str) -> bool:
        return self._style.opening.startswith(body.lstrip()[: len(self._style.opening)])

    def _take_until(self, field: Field, markers: list[str]) -> str:
        """Give what surely precedes the first marker and the space before it. Returns that marker, if it is here."""
        if self._after_marker:
            self._give("layout", len(self._buffer) - len(self._buffer.lstrip()))
            self._after_marker = not self._buffer
        text = self._buffer
        cut, marker = min(((text.find(marker), marker) for marker in markers if marker in text), default=(0, ""))
        if marker or (markers and not self._ended):
            self._give(field, len(text[: cut if marker else start_of_partial(text, markers)].rstrip()))
        else:
            self._give(field, len(text))
        return marker

    def _pass_marker(self, marker: str) -> None:
        self._give("layout", self._buffer.index(marker) + len(marker))
        self._after_marker = True

    def _give(self, field: Field, length: int, calls: list[ToolCall] | None = None) -> None:
        if length:
            self._parts.append(Part(field, self._buffer[:length], tuple(calls or ())))
            self._buffer = self._buffer[length:]
