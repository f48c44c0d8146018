"""A reply as blocks of reasoning, content and calls, one after another, which is how the newer protocols put it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from qwen_runtime.engine.transcript import Piece, deltas_in
from qwen_runtime.server.call import Call, event, new_id
from qwen_runtime.server.fields import Json
from qwen_runtime.text.calls import ToolCall


@dataclass
class Block:
    kind: str  # reasoning, content or call
    index: int
    call: ToolCall | None = None
    texts: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockCall(Call):
    def __init__(self) -> None:
        self.blocks: list[Block] = []

    def whole(self) -> Json:
        for _ in self._advance(self.requests[0].transcript.pieces, last=True):
            pass
        return self._answer()

    def events(self, index: int, pieces: list[Piece], last: bool) -> Iterator[str]:
        return map(self._event, self._advance(pieces, last))

    def _event(self, data: Json) -> str:
        return event(data, named=True)

    def _advance(self, pieces: list[Piece], last: bool) -> Iterator[Json]:
        for delta in deltas_in(*pieces):
            kind = "call" if delta.tool_call else "reasoning" if delta.reasoning else "content"
            if kind == "call" or not self.blocks or self.blocks[-1].kind != kind:
                yield from self._begin(Block(kind, len(self.blocks), delta.tool_call))
            if text := delta.reasoning or delta.content:
                self.blocks[-1].texts.append(text)
                yield self._grown(self.blocks[-1], text)
        if last:
            if not self.blocks:  # clients take the first block without looking
                yield from self._begin(Block("content", 0))
            yield from self._ended(self.blocks[-1])

    def _begin(self, block: Block) -> Iterator[Json]:
        self.blocks.append(block)
        if block.index:
            yield from self._ended(self.blocks[-2])
        yield from self._begun(block)

    @abstractmethod
    def _begun(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _ended(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _answer(self) -> Json: ...
