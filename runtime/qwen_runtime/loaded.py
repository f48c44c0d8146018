"""An export in memory: turns prompts into requests and drives them. Model and the commands build on it."""

from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qwen_runtime.backend.choose import Loading, open_backend
from qwen_runtime.backend.watch import WeightsWatch
from qwen_runtime.engine.constraint import Grammars
from qwen_runtime.engine.loop import Engine
from qwen_runtime.engine.request import Piece, Request
from qwen_runtime.errors import InputError
from qwen_runtime.format.modelfile import check_data_file, find_graph, read_metadata
from qwen_runtime.options import Options
from qwen_runtime.text.calls import functions_of
from qwen_runtime.text.parser import ReplyParser
from qwen_runtime.text.prompts import Encoded, Prompt, PromptEncoder
from qwen_runtime.text.reply import Reply
from qwen_runtime.text.stream import TextStream


@dataclass(frozen=True)
class Info:
    kernels: str  # "native" or "stock"
    precision: str
    device: str
    context: int  # the longest sequence, in tokens
    cache_type: str


class LoadedModel:
    def __init__(self, path: Path, **arguments: Any) -> None:
        """The arguments are the fields of Loading."""
        asked = Loading(**arguments)
        self.path = path = find_graph(path)
        self.metadata = metadata = read_metadata(path)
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
        device = asked.device or metadata.device
        self.info = Info(backend.kernels, metadata.precision, device, self.context, backend.cache_type)

    def request(self, prompt: Prompt, given: Mapping[str, Any]) -> Request:
        return self.requests(prompt, given, 1)[0]

    def requests(self, prompt: Prompt, given: Mapping[str, Any], count: int) -> list[Request]:
        """With seeds that count up. Checks everything that can be checked before any work is done."""
        self.engine.check_process()
        options, style = Options.resolve(self.metadata.sampling, given), self.encoder.style
        encoded = self.encoder.prepare(prompt, options)
        if options.stop and self.encoder.tokenizer is None:
            raise InputError("stop strings need a tokenizer, and this export has none")
        if encoded.start == "thinking" and options.think is False:
            raise InputError("this model's chat template always thinks, so thinking cannot be turned off")
        # Special tokens never reach the text, so a stop string that names one has to work by its id.
        stop_ids = set(self.encoder.hidden_ids(options.stop))
        if not options.ignore_eos:
            stop_ids.update(self.metadata.stop_ids, style.turn_end_ids if encoded.chat else ())
        thinking = encoded.start in ("thinking", "reasoning")
        constraint = self.grammars.compile(options, thinking) if options.constrained else None
        seeds = [None if options.seed is None else options.seed + number for number in range(count)]
        return [
            Request(
                encoded.ids,
                replace(options, seed=seed),
                self._reply(encoded, options),
                stop_ids,
                self.context,
                constraint and constraint.copy(),
            )
            for seed in seeds
        ]

    def _reply(self, encoded: Encoded, options: Options) -> Reply:
        tokenizer, style = self.encoder.tokenizer, self.encoder.style
        before = encoded.ids if options.continue_final_message or not encoded.chat else []
        parser = ReplyParser(
            style.calls, functions_of(options.functions if options.offers_tools else []), encoded.start
        )
        return Reply(tokenizer and TextStream(tokenizer, style.hidden, before), parser, options.stop, encoded.chat)

    def pieces(self, request: Request) -> Generator[Piece, None, None]:
        """Run a request. Leaving early, by any route, cancels it."""
        try:
            self.engine.submit(request)
            while True:
                self.engine.run_until(lambda: request.pieces or request.finish_reason)
                if not request.pieces:
                    break
                yield request.pieces.popleft()
        finally:
            self.engine.cancel(request)
        if request.error is not None:
            raise request.error
