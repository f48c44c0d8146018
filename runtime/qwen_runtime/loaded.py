"""An export in memory: turns prompts into requests and drives them. Model and the commands build on it."""

from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from qwen_runtime.backend.session import Session
from qwen_runtime.backend.stock import StockBackend
from qwen_runtime.engine.constraint import Grammars
from qwen_runtime.engine.loop import Engine
from qwen_runtime.engine.request import Piece, Request
from qwen_runtime.errors import ContextFullError, InputError
from qwen_runtime.format.modelfile import check_data_file, find_graph, read_metadata
from qwen_runtime.options import Options
from qwen_runtime.text.prompts import Prompt, PromptEncoder
from qwen_runtime.text.stream import TextStream

DEFAULT_SLOTS = 8


class LoadedModel:
    def __init__(
        self,
        path: Path,
        *,
        threads: int | None = None,
        device: str | None = None,
        context: int | None = None,
        slots: int = DEFAULT_SLOTS,
        cuda_graph: bool = True,
        profile_prefix: Path | None = None,
    ) -> None:
        self.path = path = find_graph(path)
        self.metadata = metadata = read_metadata(path)
        check_data_file(path, metadata)
        if context is not None and not (isinstance(context, int) and 2 <= context <= metadata.max_positions):
            raise InputError(f"context must be from 2 to this model's {metadata.max_positions} tokens, not {context}")
        if not isinstance(slots, int) or slots < 1:
            raise InputError(f"slots must be 1 or more, not {slots}")
        self.context = context or metadata.max_positions
        device = device or metadata.device
        with ThreadPoolExecutor(1) as pool:  # a large tokenizer takes about as long to load as the weights
            encoder = pool.submit(PromptEncoder, metadata)
            session = Session(
                path,
                metadata,
                device=device,
                threads=threads,
                capture=cuda_graph and device == "cuda",
                profile_prefix=profile_prefix,
            )
        self.encoder = encoder.result()
        self.grammars = Grammars(metadata, self.encoder.tokenizer)
        self.engine = Engine(StockBackend(session, slots, context), slots)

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
