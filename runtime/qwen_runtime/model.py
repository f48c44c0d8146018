"""The public API."""

import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qwen_runtime.backend.base import Floats
from qwen_runtime.backend.choose import DEFAULT_SLOTS
from qwen_runtime.errors import InputError
from qwen_runtime.loaded import Info, LoadedModel
from qwen_runtime.result import Result, result_of
from qwen_runtime.text.prompts import Prompt
from qwen_runtime.text.reply import Delta, deltas_of


class Model:
    """An exported model. Share it freely between threads: their requests are batched together.

    threads: for ONNX Runtime; by default, the cores that this process may use.
    device: "cpu" or "cuda"; by default, the one that the file was exported for.
    context: the longest sequence, in tokens; by default, the model's own limit.
    slots: how many requests run at once.
    cuda_graph: whether to capture the decode step on CUDA.
    kernels: "native", "stock", or "auto" for native wherever they can run.
    cache_type: "fp32", "fp16" or "int8" on native kernels; by default, the one that the export chose.
    cache_bytes: the most memory that the cache may take.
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
    ) -> None:
        self._loaded = LoadedModel(
            Path(path),
            threads=threads,
            device=device,
            context=context,
            slots=slots,
            cuda_graph=cuda_graph,
            kernels=kernels,
            cache_type=cache_type,
            cache_bytes=cache_bytes,
        )

    @property
    def info(self) -> Info:
        """What was loaded, and how it runs."""
        return self._loaded.info

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answer a string, token ids or chat messages. The options mirror ort-generate's flags."""
        request = self._loaded.request(prompt, options)
        return result_of(request, list(self._loaded.pieces(request)))

    def stream(self, prompt: Prompt, **options: Any) -> Generator[str, None, None]:
        """The text of generate(), piece by piece. Closing the generator cancels the request."""
        request = self._loaded.request(prompt, options)
        return (piece.text for piece in self._loaded.pieces(request) if piece.text)

    def stream_fields(self, prompt: Prompt, **options: Any) -> Generator[Delta, None, None]:
        """Like stream(), with the text parsed into reasoning, content and tool calls."""
        request = self._loaded.request(prompt, options)
        return (delta for piece in self._loaded.pieces(request) for delta in deltas_of(piece.parts))

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """float32 [tokens, vocabulary]: the logits after each token, with no id masked."""
        if len(token_ids) > self._loaded.context:
            raise InputError(f"{len(token_ids)} tokens do not fit a context of {self._loaded.context}")
        return np.concatenate(self._loaded.engine.score(self._loaded.encoder.check_ids(token_ids)))
