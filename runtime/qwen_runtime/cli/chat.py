"""A chat at the terminal."""

import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from qwen_runtime.engine.request import Request
from qwen_runtime.errors import ContextFullError, InputError
from qwen_runtime.loaded import LoadedModel


def run_chat(model: LoadedModel, options: Mapping[str, Any]) -> int:
    if not model.metadata.chat_template:
        raise InputError("this model has no chat template, so it cannot chat; give --prompt")
    with suppress(ImportError):  # Windows edits lines without it
        import readline  # noqa: F401
    _note("Ctrl-C stops an answer. /clear starts over. /exit or Ctrl-D leaves.")
    history: list[dict[str, str]] = []
    while (line := _ask()) != "/exit":
        if line == "/clear":
            history.clear()
            _note("The conversation is cleared.")
        elif line:
            question = {"role": "user", "content": line}
            try:
                request = model.request([*history, question], options)
            except ContextFullError as error:
                _note(f"The context is full: {error}. Send less, /clear to start over, or restart with more --context.")
            except InputError as error:
                _note(str(error))
            else:
                history += [question, {"role": "assistant", "content": _answer(model, request)}]
    return 0


def _ask() -> str:
    try:
        return input("> ").strip()
    except KeyboardInterrupt:
        print()
        return ""
    except EOFError:
        print()
        return "/exit"


def _answer(model: LoadedModel, request: Request) -> str:
    text = ""
    with suppress(KeyboardInterrupt), closing(model.pieces(request)) as pieces:
        for piece in pieces:
            text += piece.text
            print(piece.text, end="", flush=True)
    print()
    if request.finish_reason == "cancelled":
        _note("Stopped.")
    elif request.finish_reason == "length" and len(request.tokens) >= model.context:
        _note(f"The context of {model.context} tokens is full. /clear to start over, or restart with more --context.")
    elif request.finish_reason == "length":
        _note(f"Cut off at --max-new-tokens {request.options.max_new_tokens}.")
    return text


def _note(message: str) -> None:
    print(f"[{message}]", file=sys.stderr, flush=True)
