"""Token ids to text as they come, and stop strings."""

from collections.abc import Collection, Sequence
from itertools import compress

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"
_CONTEXT = 4  # tokens that hold at least one whole character
_LONGEST_WINDOW = 12


class TextStream:
    """Pieces whose concatenation is what these tokens add to the decoding of those `before` them.

    The DecodeStream of tokenizers repeats a prompt that ends inside a character, and cannot give what it still holds.
    """

    def __init__(self, tokenizer: Tokenizer, hidden: Collection[int], before: Sequence[int] = ()) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        # Some decoders treat a first token apart, so the window never starts empty again.
        self._window = [token for token in before if token not in hidden][-_CONTEXT:]
        self._given = self._decode()  # of the window's text
        self.settled = True  # whether all of the tokens' text has been given

    def push(self, token: int) -> str:
        if token in self._hidden or (name := self._tokenizer.id_to_token(token)) is None:
            return ""
        self._window.append(token)
        if len(name) == 6 and name.startswith("<0x"):  # SentencePiece decodes a run of bytes as a whole
            self.settled = False
            return ""
        text = self._decode()
        self.settled = not text.endswith(_INCOMPLETE)
        fresh = self._give(text.removesuffix(_INCOMPLETE))
        if len(self._window) > _LONGEST_WINDOW:
            del self._window[:-_CONTEXT]
            self._given = self._decode().removesuffix(_INCOMPLETE)
        return fresh

    def finish(self) -> str:
        self.settled = True
        return self._give(self._decode())

    def _decode(self) -> str:
        return self._tokenizer.decode(self._window, skip_special_tokens=False)

    def _give(self, text: str) -> str:
        # The two differ only if the tokens before ended inside a character.
        start = len(self._given)
        while not text.startswith(self._given[:start]):
            start -= 1
        if start < len(text):
            self._given = text
        return text[start:]


class StopFilter:
    """Lets text through up to the first stop string, and holds back what may yet become one."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop, self._held = stop, ""
        self.stopped = ""  # by this string

    def push(self, fresh: str, last: bool = False, may_stop: bool = True) -> str:
        """A stop string counts if it ends in text that `may_stop`, wherever it began."""
        if self.stopped or not self._stop:
            return "" if self.stopped else fresh
        text = self._held + fresh
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stop)
        if may_stop and (found := [(position, stop) for position, stop in starts if position >= 0]):
            position, self.stopped = min(found)
            return text[:position]
        cut = len(text) if last else start_of_partial(text, self._stop)
        self._held = text[cut:]
        return text[:cut]


class SpelledStopFilter:
    """For stop strings that name special tokens. It sees those by their names, and lets only the other text through."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._filter, self._is_shown = StopFilter(stop), list[bool]()  # for each character that it holds

    @property
    def stopped(self) -> str:
        return self._filter.stopped

    def push(self, fresh: str, hidden_name: str, last: bool, may_stop: bool) -> str:
        self._is_shown += [True] * len(fresh) + [False] * len(hidden_name)
        passed = self._filter.push(fresh + hidden_name, last, may_stop)
        shown = "".join(compress(passed, self._is_shown))
        del self._is_shown[: len(passed)]
        return shown


def start_of_partial(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending of the text that could begin a marker starts; len(text) if there is none."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker)), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        earliest = earliest if start < 0 else start
    return earliest
