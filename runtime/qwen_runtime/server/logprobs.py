"""Logprob entries that spell exactly the text that a client is shown."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from llguidance import LLTokenizer

from qwen_runtime.engine.request import Piece
from qwen_runtime.text.parser import Part


class Entry(NamedTuple):
    spelling: bytes
    logprob: float
    alternatives: list[tuple[bytes, float]]


class Speller:
    """Leaves out the tokens that are not shown, and cuts one that is shown in part."""

    def __init__(self, vocabulary: LLTokenizer, content_only: bool) -> None:
        self._vocabulary, self._content_only = vocabulary, content_only
        self._shown: list[str] = []  # for each character of the reply: itself, or nothing
        self._runs: deque[list[Piece]] = deque([[]])  # each spells whole characters, and the last is still open
        self._start = 0  # of the first run

    def entries(self, pieces: list[Piece], last: bool) -> Iterator[Entry]:
        for piece in pieces:
            for part in piece.parts if self._content_only else [Part("content", piece.text)]:
                self._shown += part.text if part.field == "content" else [""] * len(part.text)
            self._runs[-1].append(piece)
            if piece.decoded is not None:
                self._runs.append([])
        while self._runs and self._runs[0]:
            end = self._runs[0][-1].decoded
            if not last and (end is None or end > len(self._shown)):
                return
            yield from self._spell(self._runs.popleft(), "".join(self._shown[self._start : end]))
            self._start = end or 0

    def _spell(self, run: list[Piece], text: str) -> list[Entry]:
        spell = self._vocabulary.decode_bytes
        own = [
            Entry(spell([piece.token]), piece.logprob or 0, [(spell([other]), p) for other, p in piece.alternatives])
            for piece in run
        ]
        for kept in (own, own[:-1]):  # a stop id can close a run
            if b"".join(entry.spelling for entry in kept).decode(errors="replace") == text:
                return kept
        return [Entry(text.encode(), sum(entry.logprob for entry in own), own[0].alternatives)] if text else []
