"""An export in memory: turns prompts into work and runs it. Model, the server and the commands build on it."""

import logging
import sys
from collections.abc import Callable, Generator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, cast

from qwen_runtime.backend.choose import Loading, open_backend
from qwen_runtime.backend.watch import WeightsWatch
from qwen_runtime.engine.constraint import Grammars
from qwen_runtime.engine.loop import Engine
from qwen_runtime.engine.readings import Embedding, Relevance, Scoring
from qwen_runtime.engine.request import Piece, Request
from qwen_runtime.engine.work import Work
from qwen_runtime.errors import ContextFullError, InputError
from qwen_runtime.format.modelfile import check_data_file, find_graph, read_metadata
from qwen_runtime.options import Options
from qwen_runtime.text.calls import functions_of
from qwen_runtime.text.chat import read_template
from qwen_runtime.text.parser import THINK_END, ReplyParser
from qwen_runtime.text.prompts import Encoded, Prompt, PromptEncoder
from qwen_runtime.text.reply import Reply
from qwen_runtime.text.retrieval import RetrievalEncoder
from qwen_runtime.text.stream import TextStream

_USES = {
    "generate": "generates text: use Model.generate, ort-generate or /v1/chat/completions",
    "embed": "makes embeddings: use Model.embed, ort-generate --batch or /v1/embeddings",
    "rerank": "reranks documents: use Model.rerank, ort-generate --batch or /v1/rerank",
}

_log = logging.getLogger("qwen_runtime")


@dataclass(frozen=True)
class Info:
    """What a Model is, and how it runs."""

    kernels: str  # "native" or "stock"
    precision: str
    device: str
    context: int  # the longest sequence, in tokens
    cache_type: str
    task: str  # "generate", "embed" or "rerank"
    vocab_size: int
    hidden_size: int  # the width of an embedding
    threads: int


class LoadedModel:
    def __init__(self, path: Path, chat_template: Path | str | None = None, **arguments: Any) -> None:
        """The arguments are the fields of Loading."""
        asked = Loading(**arguments)
        self.path = path = find_graph(path)
        metadata = read_metadata(path)
        if chat_template is not None:
            metadata = replace(metadata, chat_template=read_template(Path(chat_template)), tool_chat_template="")
        self.metadata, self.sampled_ids = metadata, metadata.sampled_ids or metadata.vocab_size
        check_data_file(path, metadata)
        watch = WeightsWatch(path, metadata)
        with ThreadPoolExecutor(1) as pool:  # a large tokenizer takes about as long to load as the weights
            encoder = pool.submit(PromptEncoder, metadata)
            try:
                with watch:
                    backend, self.context = open_backend(path, metadata, asked)
            finally:
                watch.rest()
        self.encoder = encoder.result()
        self.encoder.context = self.context
        self.grammars = Grammars(metadata, self.encoder)
        self.engine = Engine(backend, asked.slots, watch if backend.maps_weights else None)
        self.info = Info(
            kernels=backend.kernels,
            precision=metadata.precision,
            device=asked.device or metadata.device,
            context=self.context,
            cache_type=backend.cache_type,
            task=metadata.task,
            vocab_size=metadata.vocab_size,
            hidden_size=metadata.hidden_size,
            threads=backend.threads,
        )
        _log.info("loaded %s: %s", path, self.info)

    def check_task(self, task: str) -> None:
        self.engine.check_process()
        if (own := self.metadata.task) != task:
            remedy = "" if own != "generate" else f", or export a model with --task {task}"
            raise InputError(f"{self.path.name} cannot {task}. It {_USES.get(own, f'is made to {own}')}{remedy}")

    def tokenize(self, prompt: Prompt, given: Mapping[str, Any]) -> list[int]:
        """However long, so that a caller can see what does not fit."""
        options = Options.resolve({}, given)
        if self.metadata.task == "embed" and isinstance(prompt, str) and not options.raw:
            return self._retrieval(sys.maxsize, truncate=True).texts(prompt, None, None)[0]
        raw = options.raw or self.metadata.task != "generate"
        return self.encoder.with_context(None).encode(prompt, replace(options, raw=raw))

    def request(self, prompt: Prompt, given: Mapping[str, Any]) -> Request:
        return self.requests(prompt, given, 1)[0]

    def requests(self, prompt: Prompt, given: Mapping[str, Any], count: int) -> list[Request]:
        """With seeds that count up. Checks everything that can be checked before any work is done."""
        self.check_task("generate")
        options, style = Options.resolve(self.metadata.sampling, given), self.encoder.style
        encoded = self.encoder.prepare(prompt, options)
        if options.stop and self.encoder.tokenizer is None:
            raise InputError("stop strings need a tokenizer, and this export has none")
        if encoded.start == "thinking" and options.think is False:
            raise InputError("this model's chat template always thinks, so thinking cannot be turned off")
        for name in ("logit_bias", "stop_token_ids"):
            for token in getattr(options, name) or ():
                if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < self.sampled_ids:
                    raise InputError(f"{name} has {token!r:.40}, which is no token id from 0 to {self.sampled_ids - 1}")

        # Special tokens never reach the text, so a stop string that names one has to work by its id.
        stop_ids = {*self.encoder.hidden_ids(options.stop), *options.stop_token_ids}
        if not options.ignore_eos:
            stop_ids.update(self.metadata.stop_ids, style.turn_end_ids if encoded.chat else ())
        thinking = encoded.start in ("thinking", "reasoning")
        constrained = options.constrained or (options.offers_tools and not style.takes_tools)
        constraint = self.grammars.compile(options, thinking) if constrained else None
        thought_end = [] if options.thinking_budget is None else self.encoder.tokenize(f"\n{THINK_END}\n\n")
        seeds = [None if options.seed is None else options.seed + number for number in range(count)]
        return [
            Request(
                encoded.ids,
                replace(options, seed=seed),
                self._reply(encoded, options),
                stop_ids,
                self.context,
                self.sampled_ids,
                constraint and constraint.copy(),
                thought_end,
            )
            for seed in seeds
        ]

    def scorings(self, prompt: Prompt, continuations: Sequence[Any], given: Mapping[str, Any]) -> list[Scoring]:
        self.check_task("generate")
        if isinstance(continuations, str) or not isinstance(continuations, Sequence):
            raise InputError("continuations must be a list of strings, or of lists of token ids")
        encoder, options = self.encoder, Options.resolve({}, given)
        start, scorings = encoder.encode(prompt, options), []
        for index, ending in enumerate(continuations):
            if isinstance(ending, str):
                ending = encoder.tokenize(ending) if options.allow_control_tokens else encoder.tokenize_as_text(ending)
            if not isinstance(ending, Sized) or len(ending) == 0:
                raise InputError(f"continuation {index} must be text or token ids, and not empty")
            if (length := len(start) + len(ending)) > self.context:
                raise ContextFullError(f"continuation {index} makes {length} tokens, and the context is {self.context}")
            scorings.append(
                Scoring(start + encoder.check_ids(cast(Sequence[int], ending)), len(start), self.sampled_ids)
            )
        return scorings

    def embeddings(
        self,
        texts: Any,
        instruction: str | None = None,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool | int = False,
    ) -> list[Embedding]:
        """`truncate` may be a number of tokens."""
        self.check_task("embed")
        width = self.metadata.hidden_size
        dimensions = self.metadata.embedding_size if dimensions is None else dimensions
        if isinstance(dimensions, bool) or not isinstance(dimensions, Integral) or not 1 <= dimensions <= width:
            raise InputError(f"dimensions must be from 1 to this model's {width}, not {dimensions!r}")
        encoded = self._retrieval(self.context, truncate).texts(texts, instruction, prompt_name)
        return [Embedding(ids, self.metadata.pooling, dimensions) for ids in encoded]

    def relevances(
        self, query: str, documents: Any, instruction: str | None = None, truncate: bool | int = False
    ) -> list[Relevance]:
        self.check_task("rerank")
        encoded = self._retrieval(self.context, truncate).pairs(query, documents, instruction)
        return [Relevance(ids, self.metadata.activation) for ids in encoded]

    def run(self, works: Sequence[Work]) -> None:
        """To their end. Leaving early, by any route, cancels them."""
        try:
            for work in works:
                self.engine.submit(work)
            for work in works:
                self.engine.run_until(partial(getattr, work, "finish_reason"))
                if work.error is not None:
                    raise work.error
        finally:
            for work in works:
                self.engine.cancel(work)

    def pieces(self, request: Request, on_step: Callable[[], object] = lambda: None) -> Generator[Piece, None, None]:
        """Run a request. Leaving early, by any route, cancels it."""

        def has_news() -> object:
            on_step()
            return request.pieces or request.finish_reason

        try:
            self.engine.submit(request)
            while True:
                self.engine.run_until(has_news)
                if not request.pieces:
                    break
                yield request.pieces.popleft()
        finally:
            self.engine.cancel(request)
        if request.error is not None:
            raise request.error

    def _retrieval(self, limit: int, truncate: bool | int) -> RetrievalEncoder:
        truncate = truncate or False
        if not isinstance(truncate, int) or truncate < 0:
            raise InputError(f"truncate must be true, false or a number of tokens, not {truncate!r:.40}")
        limit = limit if isinstance(truncate, bool) else min(limit, truncate)
        return RetrievalEncoder(self.metadata, self.encoder, limit, bool(truncate))

    def _reply(self, encoded: Encoded, options: Options) -> Reply:
        tokenizer, style = self.encoder.tokenizer, self.encoder.style
        before = encoded.ids if options.continue_final_message or not encoded.chat else []
        parser = ReplyParser(
            style.calls, functions_of(options.functions if options.offers_tools else []), encoded.start
        )
        return Reply(tokenizer and TextStream(tokenizer, style.hidden, before), parser, options.stop, encoded.chat)
