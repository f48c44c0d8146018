"""An export in memory: turns prompts into requests and drives them. Model and the commands build on it."""

from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qwen_runtime.backend.choose import Loading, open_backend
from qwen_runtime.engine.constraint import Grammars
from qwen_runtime.engine.loop import Engine
from qwen_runtime.engine.request import Piece, Request
from qwen_runtime.errors import ContextFullError, InputError
from qwen_runtime.format.modelfile import check_data_file, find_graph, read_metadata
from qwen_runtime.options import Options
from qwen_runtime.text.prompts import Prompt, PromptEncoder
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
        with ThreadPoolExecutor(1) as pool:  # a large tokenizer takes about as long to load as the weights
            encoder = pool.submit(PromptEncoder, metadata)
            backend, self.context = open_backend(path, metadata, asked)
        self.encoder = encoder.result()
        self.grammars = Grammars(metadata, self.encoder.tokenizer)
        self.engine = Engine(backend, asked.slots)
        device = asked.device or metadata.device
        self.info = Info(backend.kernels, metadata.precision, device, self.context, backend.cache_type)

    def request(self, prompt: Prompt, given: Mapping[str, Any]) -> Request:
        """Check everything that can be checked before any work is done."""
        options = Options.resolve(self.metadata.sampling, given)
        ids = self.encoder.encode(prompt, options)
        if len(ids) >= self.context:
            raise ContextFullError(
                f"the prompt has {len(ids)} tokens, which leaves no room to answer in a context of {self.context}"
            )
        if options.stop and self.encoder.tokenizer is None:
            raise InputError("stop strings need a tokenizer, and this export has none")
        text = TextStream(self.encoder.tokenizer, options.stop)
        inside_think = self.encoder.ends_inside_think(ids)
        if inside_think and options.think is False:
            raise InputError("this model's chat template always thinks, so thinking cannot be turned off")
        # Special tokens never reach the text, so a stop string that names one has to work by its id.
        stop_ids = {*self.encoder.special_ids(options.stop), *(() if options.ignore_eos else self.metadata.stop_ids)}
        constraint = self.grammars.compile(options, inside_think) if options.constrained else None
        return Request(ids, options, text, stop_ids, self.context, constraint, inside_think)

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
            request.cancel()
        if request.error is not None:
            raise request.error
