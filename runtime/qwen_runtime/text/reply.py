"""One reply, from token ids to its text and its fields, up to any stop string."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from qwen_runtime.text.calls import ToolCall
from qwen_runtime.text.parser import MARKERS, Part, ReplyParser
from qwen_runtime.text.stream import SpelledStopFilter, StopFilter, TextStream


@dataclass(frozen=True)
class Delta:
    """One field's next part. A tool call comes whole."""

    reasoning: str = ""
    content: str = ""
    tool_call: ToolCall | None = None


class Reply:
    """In a chat, stop strings apply to the content, except for those that name a marker or a special token."""

    def __init__(
        self, stream: TextStream | None, parser: ReplyParser, stop: Sequence[str], chat: bool, hidden: Mapping[int, str]
    ) -> None:
        """`hidden` has the names of the tokens that the stream gives no text."""
        self._stream, self._parser, self._hidden = stream, parser, hidden
        spelled = [text for text in stop if "<|" in text or any(name in text for name in hidden.values())]
        stop = [text for text in stop if text not in spelled]
        self._spelled_filter = SpelledStopFilter(spelled)
        self._content_stops = [text for text in stop if chat and not any(marker in text for marker in MARKERS)]
        self._text_filter = StopFilter([text for text in stop if text not in self._content_stops])
        self._content_filter = StopFilter(self._content_stops)
        self._length = 0

    @property
    def stop_string(self) -> str:
        """The one that ended it, if any."""
        return self._spelled_filter.stopped or self._text_filter.stopped or self._content_filter.stopped

    @property
    def thinking(self) -> bool:
        return self._parser.thinking

    @property
    def decoded(self) -> int | None:
        """How many characters the tokens so far spell, with any past a stop; None if they end inside one."""
        return self._length if self._stream is None or self._stream.settled else None

    def push(self, token: int | None, last: bool, may_stop: bool = True) -> tuple[str, list[Part]]:
        """The text and the parts that became final. None is a token with no text."""
        if self._stream is None:
            return "", []
        text = ("" if token is None else self._stream.push(token)) + (self._stream.finish() if last else "")
        self._length += len(text)
        text = self._spelled_filter.push(text, "" if token is None else self._hidden.get(token, ""), last, may_stop)
        last = last or bool(self._spelled_filter.stopped)
        text = self._text_filter.push(text, last, may_stop)
        last = last or bool(self._text_filter.stopped)
        parts = self._parser.push(text, last)
        if not self._content_stops:
            return text, parts
        parts = list(self._until_stop(parts, last, may_stop))
        return "".join(part.text for part in parts), parts

    def _until_stop(self, parts: list[Part], last: bool, may_stop: bool) -> Iterator[Part]:
        for part in [*parts, Part("layout", "")] if last else parts:
            is_content = part.field == "content"
            if text := self._content_filter.push(part.text if is_content else "", not is_content, may_stop):
                yield Part("content", text)
            if self._content_filter.stopped:
                return
            if part.text and not is_content:
                yield part


def deltas_of(parts: Iterable[Part]) -> Iterator[Delta]:
    for part in parts:
        if part.field == "reasoning":
            yield Delta(reasoning=part.text)
        elif part.field == "content":
            yield Delta(content=part.text)
        yield from (Delta(tool_call=call) for call in part.calls)
