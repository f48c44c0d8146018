"""Texts to the readings that score, embed or rerank them, or to their ids alone."""

import sys
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar, cast

from qwen_runtime.cache.base import common_prefix
from qwen_runtime.engine.readings import Embedding, Relevance, Scoring
from qwen_runtime.errors import ContextFullError, InputError
from qwen_runtime.format.contract import Task
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.options import Options
from qwen_runtime.prepare.images import show_images
from qwen_runtime.prepare.privacy import keep_apart, shared_start
from qwen_runtime.text.prompts import Prompt
from qwen_runtime.text.retrieval import RetrievalEncoder

_Retrieval = TypeVar("_Retrieval", Embedding, Relevance)


def tokenize(model: LoadedModel, prompt: Prompt, given: Mapping[str, Any]) -> list[int]:
    """However long, so that a caller can see what does not fit."""
    options = Options.resolve({}, given)
    if model.metadata.task == Task.EMBED and isinstance(prompt, str) and not options.raw:
        return _retrieval(model, sys.maxsize, truncate=True).texts(prompt, None, None)[0]
    raw = options.raw or model.metadata.task != Task.GENERATE
    return model.encoder.with_context(None).encode(prompt, replace(options, raw=raw))


def make_scorings(
    model: LoadedModel, prompt: Prompt, continuations: Sequence[Any], given: Mapping[str, Any]
) -> list[Scoring]:
    model.check_task(Task.GENERATE)
    if isinstance(continuations, str) or not isinstance(continuations, Sequence):
        raise InputError("continuations must be a list of strings, or of lists of token ids")
    encoder, options = model.encoder, Options.resolve({}, given)
    encoded = encoder.prepare(prompt, options)
    start, scorings = encoded.ids, []
    for index, ending in enumerate(continuations):
        if isinstance(ending, str):
            ending = encoder.tokenize(ending) if options.allow_control_tokens else encoder.tokenize_as_text(ending)
        if not isinstance(ending, Sized) or len(ending) == 0:
            raise InputError(f"continuation {index} must be text or token ids, and not empty")
        if (length := len(start) + len(ending)) > model.context:
            raise ContextFullError(f"continuation {index} makes {length} tokens, and the context is {model.context}")
        scorings.append(Scoring(start + encoder.check_ids(cast(Sequence[int], ending)), len(start), model.sampled_ids))
        scorings[-1].adapter = model.adapter(options.adapter)
        show_images(model, encoded, scorings[-1])
    keep_apart(scorings, options.cache_salt, options.user, shared_start(model, prompt, options, start))
    return scorings


def make_embeddings(
    model: LoadedModel,
    texts: Any,
    instruction: str | None = None,
    dimensions: int | None = None,
    prompt_name: str | None = None,
    truncate: bool | int = False,
) -> list[Embedding]:
    """`truncate` may be a number of tokens."""
    model.check_task(Task.EMBED)
    width = model.metadata.hidden_size
    dimensions = model.metadata.embedding_size if dimensions is None else dimensions
    if isinstance(dimensions, bool) or not isinstance(dimensions, Integral) or not 1 <= dimensions <= width:
        raise InputError(f"dimensions must be from 1 to this model's {width}, not {dimensions!r}")
    encoded = _retrieval(model, model.context, truncate).texts(texts, instruction, prompt_name)
    return _keeping_prefix(
        [Embedding(ids, model.metadata.pooling, dimensions) for ids in encoded],
        lambda: _retrieval(model, model.context, True).texts("?", instruction, prompt_name),
    )


def make_relevances(
    model: LoadedModel, query: str, documents: Any, instruction: str | None = None, truncate: bool | int = False
) -> list[Relevance]:
    model.check_task(Task.RERANK)
    encoded = _retrieval(model, model.context, truncate).pairs(query, documents, instruction)
    return _keeping_prefix(
        [Relevance(ids, model.metadata.activation) for ids in encoded],
        lambda: _retrieval(model, model.context, True).pairs(query, "?", instruction),
    )


def _retrieval(model: LoadedModel, limit: int, truncate: bool | int) -> RetrievalEncoder:
    truncate = truncate or False
    if not isinstance(truncate, int) or truncate < 0:
        raise InputError(f"truncate must be true, false or a number of tokens, not {truncate!r:.40}")
    limit = limit if isinstance(truncate, bool) else min(limit, truncate)
    return RetrievalEncoder(model.metadata, model.encoder, limit, bool(truncate))


def _keeping_prefix(readings: list[_Retrieval], encode_another: Callable[[], list[list[int]]]) -> list[_Retrieval]:
    """Only what any other text would share stays in the cache: an instruction, or a query."""
    other: list[int] = []
    with suppress(InputError):
        [other] = encode_another()
    for reading in readings:
        reading.reusable = min(common_prefix(reading.tokens, other), reading.next_row)
        reading.marks = [reading.reusable]
    return readings
