"""/v1/embeddings as OpenAI has it, and /v1/rerank in the shape that Cohere, Jina and vLLM share."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from qwen_runtime.engine.readings import Embedding, Relevance
from qwen_runtime.engine.work import Work
from qwen_runtime.format.contract import Task
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.prepare.privacy import keep_apart
from qwen_runtime.prepare.reading import make_embeddings, make_relevances
from qwen_runtime.server.call import Call, new_id
from qwen_runtime.server.fields import Body, Count, Hint, Json, Strict
from qwen_runtime.server.problems import refusal
from qwen_runtime.text.cutting import first_ids

MAX_TEXTS = 2048


class _RetrievalBody(Body):
    instruction: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: Count | Literal[-1] | None = None  # vLLM's; -1 is the context

    @property
    def cut(self) -> bool | int:
        return self.truncate_prompt_tokens == -1 or self.truncate_prompt_tokens or bool(self.truncate)


class EmbeddingsBody(_RetrievalBody):
    input: str | list[str] | list[int] | list[list[int]]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] | None = None
    prompt_name: str | None = None


class _Spans(Strict):
    mode: Literal["disabled"]
    threshold: Hint = None
    max_spans: Hint = None


class RerankBody(_RetrievalBody):
    query: str
    documents: Annotated[list[str | Json], Field(max_length=MAX_TEXTS)]
    top_n: Annotated[int, Field(ge=0)] | None = None  # 0 is all
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_tokens_per_doc: Count | None = None
    relevant_spans: _Spans | None = None
    max_chunks_per_doc: Hint = None  # a document is always read in one piece
    priority: Hint = None


class EmbeddingsCall(Call):
    task = Task.EMBED
    readings: Sequence[Embedding]

    def __init__(self, body: EmbeddingsBody) -> None:
        self._body = body

    def prepare(self, model: LoadedModel, name: str) -> None:
        body, self._name = self._body, name
        given: Any = body.input
        texts = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
        if not 1 <= len(texts) <= MAX_TEXTS:
            raise refusal("input", f"there are {len(texts)} texts; send from 1 to {MAX_TEXTS}")
        self.readings = make_embeddings(model, texts, body.instruction, body.dimensions, body.prompt_name, body.cut)
        keep_apart(self.readings, body.cache_salt, body.identity())

    def whole(self) -> Json:
        packed = self._body.encoding_format == "base64"
        vectors = (reading.vector.astype("<f4") for reading in self.readings)
        values = (base64.b64encode(vector.tobytes()).decode() if packed else vector.tolist() for vector in vectors)
        data = [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]
        return {"object": "list", "model": self._name, "data": data, "usage": _usage(self.readings)}


class RerankCall(Call):
    task = Task.RERANK
    readings: Sequence[Relevance]

    def __init__(self, body: RerankBody) -> None:
        self._body = body
        self._documents = [{"text": each} if isinstance(each, str) else each for each in body.documents]

    def prepare(self, model: LoadedModel, name: str) -> None:
        model.check_task(Task.RERANK)
        body, self._name = self._body, name
        texts = [self._text(index) for index in range(len(self._documents))]
        if body.max_tokens_per_doc:
            texts = [_beginning(model, text, body.max_tokens_per_doc) for text in texts]
        self.readings = make_relevances(model, body.query, texts, body.instruction, body.cut)
        keep_apart(self.readings, body.cache_salt, body.identity())

    def _text(self, index: int) -> str:
        if isinstance(document := self._body.documents[index], str):
            return document
        names = self._body.rank_fields or ["text"]
        if missing := [name for name in names if not isinstance(document.get(name), str)]:
            raise refusal(f"documents.{index}", f"it needs a string under {missing[0]!r:.40}")
        return "\n".join(document[name] for name in names)

    def whole(self) -> Json:
        results = []
        for index, reading in sorted(enumerate(self.readings), key=lambda pair: -pair[1].score):
            shown = {} if self._body.return_documents is False else {"document": self._documents[index]}
            results.append({"index": index, "relevance_score": reading.score, **shown})
        best = results[: self._body.top_n or None]
        return {"id": new_id("rerank-"), "model": self._name, "results": best, "usage": _usage(self.readings)}


def _beginning(model: LoadedModel, text: str, tokens: int) -> str:
    ids, _ = first_ids(model.encoder.with_context(None).tokenize_as_text, text, tokens)
    return model.encoder.detokenize(ids[:tokens]) if len(ids) > tokens else text


def _usage(readings: Sequence[Work]) -> Json:
    return dict.fromkeys(["prompt_tokens", "total_tokens"], sum(reading.prompt_tokens for reading in readings))
