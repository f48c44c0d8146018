"""Logprob entries that spell exactly the text that a client is shown."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from qwen_runtime.engine.sampling import Alternatives
from qwen_runtime.engine.transcript import Piece
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.text.parser import Part


class Entry(NamedTuple):
    spelling: bytes
    logprob: float | None  # a prompt's first token has none
    alternatives: list[tuple[bytes, float]]


class Speller:
    """Leaves out the tokens that are not shown, and cuts one that is shown in part."""

    def __init__(self, model: LoadedModel, content_only: bool) -> None:
        self._vocabulary, self._content_only = model.grammars.vocabulary, content_only
        self._added = model.encoder.style.added
        self._shown: list[str] = []  # for each character of the reply: itself, or nothing
        self._runs: deque[list[Piece]] = deque([[]])  # each spells whole characters, and the last is still open
        self._start = 0  # of the first run

    def entry(self, token: int, logprob: float | None, alternatives: Alternatives) -> Entry:
        return Entry(self._spelling(token), logprob, [(self._spelling(other), p) for other, p in alternatives])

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
        own = [self.entry(piece.token, piece.logprob, piece.alternatives) for piece in run]
        for kept in (own, own[:-1]):  # a stop id can close a run
            if b"".join(entry.spelling for entry in kept).decode(errors="replace") == text:
                return kept
        return [Entry(text.encode(), sum(entry.logprob or 0 for entry in own), own[0].alternatives)] if text else []

    def _spelling(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token].content).encode()
        return self._vocabulary.decode_bytes([token]) if token < self._vocabulary.vocab_size else b""
