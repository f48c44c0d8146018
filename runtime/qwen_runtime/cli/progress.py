"""A progress bar while a long prompt is read."""

import sys
from collections.abc import Generator
from contextlib import closing

from qwen_runtime.engine.request import Request
from qwen_runtime.engine.transcript import Piece
from qwen_runtime.loaded import LoadedModel

_LONG_PROMPT = 512  # tokens


def pieces_with_progress(model: LoadedModel, request: Request) -> Generator[Piece, None, None]:
    if request.prompt_tokens < _LONG_PROMPT or not sys.stderr.isatty():
        yield from model.engine.pieces(request)
        return
    from tqdm import tqdm  # a short prompt should not wait for this import

    with tqdm(desc="reading the prompt", total=request.prompt_tokens, unit="token", leave=False) as bar:

        def show() -> None:
            bar.update(request.computed_tokens - bar.n)

        with closing(model.engine.pieces(request, show)) as pieces:
            for piece in pieces:
                bar.close()
                yield piece
