"""The public API."""

import gc
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from qwen_runtime.engine.driver import Driver
from qwen_runtime.engine.engine import CLOSED
from qwen_runtime.engine.readings import AllLogits
from qwen_runtime.engine.transcript import Piece, deltas_in
from qwen_runtime.errors import InputError, QwenOnnxError
from qwen_runtime.format.contract import Task
from qwen_runtime.hub.find import find_model
from qwen_runtime.loaded import Info, LoadedModel
from qwen_runtime.options import GenerateOptions
from qwen_runtime.prepare.generation import make_request
from qwen_runtime.prepare.reading import make_embeddings, make_relevances, make_scorings, tokenize
from qwen_runtime.result import Result, result_of
from qwen_runtime.runners.base import Floats
from qwen_runtime.runners.loading import DEFAULT_SLOTS, Loading
from qwen_runtime.streams import AsyncStream, Stream
from qwen_runtime.system.memory import return_freed_memory
from qwen_runtime.text.prompts import Prompt
from qwen_runtime.text.reply import Delta


class Model:
    """An exported model. Share it freely between threads and tasks: their requests are batched together.

    path: of an export, or a hub id as a string. A checkpoint's id needs the export that a command has kept for it.
    threads: for ONNX Runtime; by default, the cores that this process may use.
    device: "cpu", "cuda" or "webgpu"; by default the CPU, unless the file was exported for CUDA.
    context: the longest sequence, in tokens; by default, the model's own limit.
    slots: how many requests run at once.
    cuda_graph: whether to capture decoding steps on a GPU.
    kernels: "native", "stock", or "auto" for native wherever they can run.
    cache_type: "fp32", "fp16" or "int8" on native kernels; by default, the one that the export chose.
    cache_bytes: the most memory that the cache may take.
    draft: a smaller export with the same tokenizer, whose guesses save steps and change no answer.
    adapters: files from export-onnx --for, by the names that a request's `adapter` may give.
    cache_dir: a folder in which the cache outlives the process. It holds what users typed.
    cache_dir_bytes: the most that this folder may hold; by default, 10 GiB.
    image_tokens: an image is scaled down to about this many; by default, 1,024.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        threads: int | None = None,
        device: str | None = None,
        context: int | None = None,
        slots: int = DEFAULT_SLOTS,
        cuda_graph: bool = True,
        kernels: str = "auto",
        cache_type: str | None = None,
        cache_bytes: int | None = None,
        draft: str | os.PathLike[str] | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_bytes: int | None = None,
        image_tokens: int | None = None,
    ) -> None:
        file, self._name = find_model(path)
        drafter = find_model(draft) if draft and isinstance(draft, str | os.PathLike) else None
        settings: dict[str, Any] = {"threads": threads, "device": device, "context": context, "slots": slots}
        settings |= {"cuda_graph": cuda_graph, "kernels": kernels, "cache_type": cache_type, "cache_bytes": cache_bytes}
        settings |= {"cache_dir_bytes": cache_dir_bytes, "image_tokens": image_tokens}
        asked = Loading(**settings, draft=drafter.path if drafter else draft, adapters=adapters, cache_dir=cache_dir)
        self._open: LoadedModel | None = LoadedModel(file, asked, opens_paths=True)
        self._settings: dict[str, Any] = settings | {  # for a pickle, which may be loaded in another folder
            "draft": drafter and drafter.name,
            "adapters": adapters and {name: Path(each).absolute() for name, each in adapters.items()},
            "cache_dir": cache_dir and Path(cache_dir).expanduser().absolute(),
        }
        self._info, self._driver = self._open.info, Driver()

    @property
    def info(self) -> Info:
        """What was loaded, and how it runs."""
        return self._info

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Result:
        """Answer a string, token ids or chat messages. The options mirror ort-generate's flags."""
        loaded = self._loaded
        request = make_request(loaded, prompt, options)
        loaded.engine.finish([request])
        return result_of(request)

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream[str]:
        """The text of generate(), piece by piece, and then its `result`. Closing it cancels the request."""
        return Stream(self._loaded, make_request(self._loaded, prompt, options), _texts)

    def stream_fields(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream[Delta]:
        """Like stream(), with the text parsed into reasoning, content and tool calls."""
        return Stream(self._loaded, make_request(self._loaded, prompt, options), deltas_in)

    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Result:
        """generate() for asyncio. Cancelling the task ends the request within a step."""
        stream = self.astream(prompt, **options)
        async for _ in stream:
            pass
        return stream.result

    def astream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncStream[str]:
        return AsyncStream(self._loaded, self._driver, partial(make_request, self._loaded, prompt, options), _texts)

    def astream_fields(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncStream[Delta]:
        return AsyncStream(self._loaded, self._driver, partial(make_request, self._loaded, prompt, options), deltas_in)

    def tokenize(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> list[int]:
        """The ids that generate() would feed, even if they pass the context."""
        return tokenize(self._loaded, prompt, options)

    def score(
        self, prompt: Prompt, continuations: Sequence[str | Sequence[int]], **options: Unpack[GenerateOptions]
    ) -> list[float]:
        """The summed log-probability of each continuation as the start of the answer. The prompt is computed once."""
        scorings = make_scorings(self._loaded, prompt, continuations, options)
        self._loaded.engine.finish(scorings)
        return [sum(scoring.logprobs) for scoring in scorings]

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """float32 [tokens, vocabulary]: the logits after each token, with no id masked."""
        loaded = self._loaded
        loaded.check_task(Task.GENERATE)
        if len(token_ids) > loaded.context:
            raise InputError(f"{len(token_ids)} tokens do not fit a context of {loaded.context}")
        reading = AllLogits(loaded.encoder.check_ids(token_ids), loaded.metadata.vocab_size)
        loaded.engine.finish([reading])
        return reading.logits

    def embed(
        self,
        texts: Iterable[str | Sequence[int]],
        instruction: str | None = None,
        dimensions: int | None = None,
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Floats:
        """float32 [texts, dimensions], each of unit length. Give queries an instruction, and documents none."""
        embeddings = make_embeddings(self._loaded, texts, instruction, dimensions, prompt_name, truncate)
        self._loaded.engine.finish(embeddings)
        vectors = np.array([embedding.vector for embedding in embeddings], np.float32)
        return vectors.reshape(-1, dimensions or self._loaded.metadata.embedding_size)

    def rerank(
        self, query: str, documents: Iterable[str], instruction: str | None = None, *, truncate: bool = False
    ) -> list[float]:
        """A score for each document, in the order given: from 0 to 1, unless the model was saved to give logits."""
        relevances = make_relevances(self._loaded, query, documents, instruction, truncate)
        self._loaded.engine.finish(relevances)
        return [relevance.score for relevance in relevances]

    def close(self) -> None:
        """Give the memory back. Requests that are running fail."""
        loaded, self._open = self._open, None
        if loaded is not None:
            loaded.close()
            del loaded
            gc.collect()
            return_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Model, **self._settings), (self._name,)

    def __repr__(self) -> str:
        return f"<Model {self._name!r}: {self._info}>"

    @property
    def _loaded(self) -> LoadedModel:
        if self._open is None:
            raise QwenOnnxError(CLOSED)
        return self._open


def _texts(piece: Piece) -> list[str]:
    return [piece.text] if piece.text else []
