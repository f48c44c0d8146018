"""Token ids to text as they come, and stop strings."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"


class TextStream:
    """Pieces whose concatenation equals one-shot decoding, cut before the first stop string."""

    def __init__(self, tokenizer: Tokenizer | None, stop: Sequence[str] = ()) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._window: list[int] = []  # the last settled tokens, for context, then the unsettled ones
        self._settled = 0
        self._taken = 0  # characters of the window's text that have been passed on
        self._held = ""  # text that may yet become a stop string
        self.stopped = False

    def push(self, token: int) -> str:
        if self._tokenizer is None:
            return ""
        self._window.append(token)
        if self._in_byte_run(self._tokenizer, token):
            return ""
        text = self._tokenizer.decode(self._window)
        certain = text.rstrip(_INCOMPLETE)
        fresh = certain[self._taken :]
        self._taken += len(fresh)
        if fresh and certain == text:
            # Some decoders treat a first token apart, so the window never starts empty again.
            self._window = self._window[self._settled :]
            self._settled = len(self._window)
            self._taken = len(self._tokenizer.decode(self._window))
        return self._release(fresh, final=False)

    def finish(self) -> str:
        if self._tokenizer is None or self.stopped:
            return ""
        return self._release(self._tokenizer.decode(self._window)[self._taken :], final=True)

    @staticmethod
    def _in_byte_run(tokenizer: Tokenizer, token: int) -> bool:
        """SentencePiece decodes a run of <0xNN> tokens as a whole, and skipped special tokens do not end one."""
        name = tokenizer.id_to_token(token) or ""
        return (len(name) == 6 and name.startswith("<0x")) or (name.startswith("<") and not tokenizer.decode([token]))

    def _release(self, fresh: str, final: bool) -> str:
        text = self._held + fresh
        if found := [position for stop in self._stop if (position := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        cut = len(text) if final else start_of_partial(text, self._stop)
        self._held = text[cut:]
        return text[:cut]


def start_of_partial(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending of the text that could begin a marker starts; len(text) if there is none."""
    longest = max(map(len, markers), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
