"""A chat at the terminal."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from qwen_runtime.cli.progress import pieces_with_progress
from qwen_runtime.engine.request import Request
from qwen_runtime.errors import ContextFullError, InputError
from qwen_runtime.format.contract import Task
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.options import Options
from qwen_runtime.prepare.generation import make_request
from qwen_runtime.prepare.shortening import Conversation, with_room_to_answer
from qwen_runtime.text.image_sources import content_of

HISTORY_VARIABLE = "QWEN_ONNX_HISTORY"
_COMMANDS = ("/image", "/clear", "/help", "/exit")
_HELP = f"""\
Enter sends. Alt-Enter starts a new line, and a pasted block stays one turn.
Up and Ctrl-R recall what you typed, in earlier chats too; set {HISTORY_VARIABLE}= to keep none.
Ctrl-C   stop an answer
/image   FILE goes with your next message
/clear   start over
/help    show this
/exit    leave, as Ctrl-D does"""


def run_chat(model: LoadedModel, options: Mapping[str, Any], files: Sequence[Path] = ()) -> int:
    model.check_task(Task.GENERATE)
    if not model.metadata.chat_template:
        raise InputError("this model has no chat template, so it cannot chat; give --prompt")
    images = [_image_in(model, path) for path in files]
    _note("Ctrl-C stops an answer. /clear starts over. /exit or Ctrl-D leaves. /help says more.")
    history: Conversation = []
    read = _line_reader()
    while (line := _ask(read)) != "/exit":
        if line == "/help":
            print(_HELP, file=sys.stderr, flush=True)
        elif line == "/clear":
            history, images = [], []
            _note("The conversation is cleared.")
        elif line.split(maxsplit=1)[:1] == ["/image"]:
            images = [*images, *_attached(model, line.removeprefix("/image").strip())]
        elif _is_mistyped_command(line):
            _note(f"That is not a command, so it was not sent. The commands are {', '.join(_COMMANDS)}.")
        elif line:
            asked, images = question(line, images), []
            try:
                messages = with_room_to_answer(model.encoder, [*history, asked], options)
                request = make_request(model, messages, options)
            except ContextFullError as error:
                _note(f"That is too long: {error}. Send less, or restart with more --context.")
            except InputError as error:
                _note(str(error))
            else:
                if dropped := (len(history) + 1 - len(messages)) // 2:
                    turns = "turn is" if dropped == 1 else f"{dropped} turns are"
                    _note(f"The context is full, so the oldest {turns} dropped.")
                history = [*messages, {"role": "assistant", "content": _answer(model, request)}]
    return 0


def question(text: str, images: Sequence[Path | bytes]) -> dict[str, Any]:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def _attached(model: LoadedModel, name: str) -> list[bytes]:
    """A dragged file comes quoted."""
    path = Path(name).expanduser()
    if not os.path.exists(path):
        path = Path(name.strip("'\"").replace("\\ ", " ")).expanduser()
    try:
        content = _image_in(model, path)
    except InputError as error:
        _note(str(error) if name else "Give a file: /image FILE")
        return []
    _note("It will go with your next message.")
    return [content]


def _image_in(model: LoadedModel, path: Path) -> bytes:
    """Read now, so that a mistake shows at once and the file may change."""
    content: bytes = content_of(path, str(path), opens_paths=True)
    try:
        model.encoder.with_context(None).encode([question("", [content])], Options())
    except InputError as error:
        raise InputError(str(error).replace("image 1", str(path), 1)) from error
    return content


def _is_mistyped_command(line: str) -> bool:
    """A question may begin with a path, or with /think or /no_think, which Qwen3 reads itself."""
    word, *rest = line.lower().split(maxsplit=1) or [""]
    if not re.fullmatch(r"/[a-z?]*", word) or word == "/think":
        return False
    return not rest or bool(difflib.get_close_matches(word, _COMMANDS, cutoff=0.7))


def _line_reader() -> Callable[[], str]:
    # Imported late: only a chat needs it.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    from qwen_runtime.cli.history import ChatHistory

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    history = ChatHistory(os.environ.get(HISTORY_VARIABLE, os.path.join(click.get_app_dir("qwen-onnx"), "history")))
    session = PromptSession[str]("> ", history=history, key_bindings=keys)

    def read() -> str:
        line = session.prompt()
        if problem := history.take_problem():  # only now, when the editor has left the screen
            _note(f"What you type is not kept for later chats: {problem}. {HISTORY_VARIABLE} names another file.")
        return line

    return read


def _ask(read: Callable[[], str]) -> str:
    try:
        return read().strip()
    except KeyboardInterrupt:
        return ""
    except EOFError:
        return "/exit"


def _answer(model: LoadedModel, request: Request) -> str:
    text = ""
    with suppress(KeyboardInterrupt), closing(pieces_with_progress(model, request)) as pieces:
        for piece in pieces:
            text += piece.text
            print(piece.text, end="", flush=True)
    print()
    if request.finish_reason == "cancelled":
        _note("Stopped.")
    elif request.finish_reason == "length" and len(request.tokens) >= model.context:
        _note(f"The context of {model.context} tokens is full. The next turn drops the oldest ones.")
    elif request.finish_reason == "length":
        _note(f"Cut off at --max-new-tokens {request.options.max_new_tokens}.")
    return text


def _note(message: str) -> None:
    print(f"[{message}]", file=sys.stderr, flush=True)
