"""ort-generate"""

import dataclasses
import json
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from qwen_runtime.cli import provenance
from qwen_runtime.cli.batch import run_batch
from qwen_runtime.cli.chat import question, run_chat
from qwen_runtime.cli.common import (
    MODEL,
    PATH,
    Command,
    fetch_model,
    integers,
    model_option,
    refuse_together,
    serving_options,
    topic,
)
from qwen_runtime.cli.option_flags import option_flags
from qwen_runtime.cli.progress import pieces_with_progress
from qwen_runtime.cli.resume import earlier_results
from qwen_runtime.engine.grammar import MAX_GRAMMAR_CHARACTERS
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Task
from qwen_runtime.format.textfile import read_text
from qwen_runtime.loaded import Info, LoadedModel
from qwen_runtime.options import Options
from qwen_runtime.prepare.generation import make_request
from qwen_runtime.result import Result, result_of
from qwen_runtime.runners.loading import DEFAULT_SLOTS, Loading
from qwen_runtime.text.prompts import MAX_PROMPT_CHARACTERS, Prompt

_prompt = topic("Prompt (default: standard input, or a chat at a terminal)")
_sampling = topic("Sampling (defaults come from the checkpoint)")
_output = topic("Output")


@click.command("ort-generate", cls=Command)
@click.argument("model", type=MODEL)
@serving_options
@model_option("--context", type=int, metavar="N", help="the longest sequence; default: what the request needs")
@model_option("--slots", type=int, default=DEFAULT_SLOTS, metavar="N", help="batch lines that run at once")
@_prompt("--prompt", metavar="TEXT")
@_prompt("--prompt-file", type=PATH, metavar="FILE", help="UTF-8 text")
@_prompt("--prompt-ids", type=integers, metavar="1,2,3", help="token ids, fed as they are")
@_prompt("--image", "images", type=PATH, multiple=True, metavar="FILE", help="goes before the prompt; may be repeated")
@_prompt("--batch", type=PATH, metavar="FILE", help="JSON Lines of requests, for any task; prints a result a line")
@_prompt("--resume", is_flag=True, help="with --batch and >> FILE: skip the lines whose results are in that file")
@_prompt("--chat-template", type=PATH, metavar="FILE", help="Jinja, in place of the export's")
@option_flags({"prompt": _prompt, "sampling": _sampling, "output": _output})
@_output("--json-schema", "schema_file", type=PATH, metavar="FILE", help="hold the answer to this JSON schema")
@_output("--json", "as_json", is_flag=True, help="print the result as one JSON object")
def _command(
    model: str,
    prompt: str | None,
    prompt_file: Path | None,
    prompt_ids: list[int] | None,
    images: tuple[Path, ...],
    batch: Path | None,
    resume: bool,
    schema_file: Path | None,
    as_json: bool,
    **flags: Any,
) -> int:
    """Generate text from MODEL: a file written by export-onnx, or a hub id such as Qwen/Qwen3-0.6B.

    A hub id may end in @REVISION or :FILE. A checkpoint is exported the first time; @main looks for a newer one.
    """
    refuse_together({"--prompt": prompt, "--prompt-file": prompt_file, "--prompt-ids": prompt_ids, "--batch": batch})
    refuse_together(
        {
            "--image": images or None,
            "--prompt-ids": prompt_ids,
            "--batch": batch,
            "--raw": flags["raw"] if images and flags["raw"] else None,
        }
    )
    if resume and batch is None:
        raise click.UsageError("--resume needs --batch")
    option_names = {item.name for item in dataclasses.fields(Options)}
    options = {name: value for name, value in flags.items() if name in option_names}
    template, adapters = flags.pop("chat_template"), flags["adapters"]
    if len(adapters) > 1 and batch is None:
        raise click.UsageError('several adapters need --batch, whose lines each name one as "adapter"')
    loading = Loading(**{name: value for name, value in flags.items() if name not in option_names})
    if schema_file is not None:
        options["json_schema"] = _read_schema(schema_file)
    Options.resolve({}, options)  # refuse a bad value before the model loads
    if (prompt, prompt_ids, prompt_file) != (None, None, None):
        _mention_unread_input(prompt_file, schema_file)

    def load() -> LoadedModel:
        draft = loading.draft and fetch_model(loading.draft)
        loaded = LoadedModel(fetch_model(model), dataclasses.replace(loading, draft=draft), template, opens_paths=True)
        return loaded.adapted(next(iter(adapters))) if len(adapters) == 1 else loaded

    if batch is not None:
        with earlier_results(resume) as earlier:
            loaded = load()
            if loaded.metadata.task != Task.GENERATE:
                _refuse_given({*option_names, "schema_file"}, loaded.metadata.task)
            given_options = {
                name: options[name] for name in options if _is_given(name.replace("json_schema", "schema_file"))
            }
            return run_batch(loaded, batch, options, earlier, provenance.of_batch(loaded, loading, given_options))
    given: Prompt | None = prompt if prompt_ids is None else prompt_ids
    if given is None and prompt_file is None and sys.stdin.isatty():
        if options["raw"] or as_json:
            raise InputError("--raw and --json need a prompt; they do not apply to a chat")
        return run_chat(load(), options, images)
    if given is None:
        given = _read_prompt(prompt_file)
    if images and isinstance(given, str):
        given = [question(given, images)]
    return _answer(load(), given, options, as_json)


main = _command.run


def _answer(model: LoadedModel, prompt: Prompt, options: dict[str, Any], as_json: bool) -> int:
    request = make_request(model, prompt, options)
    for piece in pieces_with_progress(model, request):
        if not as_json:
            print(piece.text if model.encoder.tokenizer else f"{piece.token} ", end="", flush=True)
    result = result_of(request)
    print(json.dumps(dataclasses.asdict(result)) if as_json else "", flush=True)
    if not as_json:
        print(_statistics(result, model.info), file=sys.stderr)
    return 0


def _is_given(parameter: str) -> bool:
    return click.get_current_context().get_parameter_source(parameter) is not ParameterSource.DEFAULT


def _refuse_given(names: set[str], task: Task) -> None:
    for flag in click.get_current_context().command.params:
        if flag.name in names and _is_given(flag.name):
            spellings = "/".join(flag.opts + flag.secondary_opts)
            raise InputError(f"{spellings} is for models that generate, and this one was made to {task}")


def _mention_unread_input(*files: Path | None) -> None:
    """It stays unread, since a script may be feeding its own loop from there."""
    with suppress(OSError, ValueError, AttributeError):  # there may be no standard input
        status = os.fstat(sys.stdin.fileno())
        has_text = stat.S_ISFIFO(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size > 0)
        if has_text and not any(file and os.path.samestat(status, file.stat()) for file in files):
            print(
                "ort-generate: standard input is not read when a prompt is given; "
                'to send both, pipe the text and give the instruction as --system "..."',
                file=sys.stderr,
            )


def _read_schema(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(4 * MAX_GRAMMAR_CHARACTERS + 1)
    if len(data) > 4 * MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"{path}: longer than the limit of {MAX_GRAMMAR_CHARACTERS} characters")
    try:
        schema = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error
    if not isinstance(schema, dict):
        raise InputError(f"{path}: a JSON schema must be an object")
    return schema


def _read_prompt(path: Path | None) -> str:
    # The newline that ends a file, or an echo, is not part of what its author meant.
    text = read_text(path, MAX_PROMPT_CHARACTERS + 2).removesuffix("\n")
    if len(text) > MAX_PROMPT_CHARACTERS:
        size = f"{path.stat().st_size} bytes" if path else "too much text"
        raise InputError(f"the prompt has {size}, and the limit is {MAX_PROMPT_CHARACTERS} characters")
    return text


def _statistics(result: Result, info: Info) -> str:
    count = len(result.token_ids)
    rate = f" at {(count - 1) / result.decode_seconds:.1f} a second" if count > 1 else ""
    guesses = f"{result.accepted_tokens} of {result.drafted_tokens} guesses accepted; " if result.drafted_tokens else ""
    return (
        f"[{result.prompt_tokens} prompt tokens in {result.prefill_seconds:.2f} s; "
        f"{count} new tokens{rate}; {guesses}{info.kernels} kernels; finish: {result.finish_reason}]"
    )
