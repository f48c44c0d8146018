"""ort-generate"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qwen_runtime.cli.batch import run_batch
from qwen_runtime.cli.chat import run_chat
from qwen_runtime.cli.common import Parser, add_model_arguments, integers, model_arguments, read_text, run_command
from qwen_runtime.errors import InputError
from qwen_runtime.loaded import DEFAULT_SLOTS, LoadedModel
from qwen_runtime.options import DEFAULT_NEW_TOKENS, Options
from qwen_runtime.result import Result, result_of
from qwen_runtime.text.prompts import MAX_PROMPT_CHARACTERS, Prompt


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), _generate, argv)


def _parser() -> Parser:
    switch = argparse.BooleanOptionalAction
    parser = Parser("ort-generate", "Generate text from an exported model.")
    add_model_arguments(parser)
    parser.add_argument("--context", type=int, metavar="N", help="tokens in the cache; default: what the request needs")
    parser.add_argument("--slots", type=int, default=DEFAULT_SLOTS, metavar="N", help="batch lines that run at once")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")

    prompt = parser.add_argument_group("prompt (default: standard input, or a chat at a terminal)")
    source = prompt.add_mutually_exclusive_group()
    source.add_argument("--prompt", metavar="TEXT")
    source.add_argument("--prompt-file", type=Path, metavar="FILE", help="UTF-8 text")
    source.add_argument("--prompt-ids", type=integers, metavar="1,2,3", help="token ids, fed as they are")
    source.add_argument("--batch", type=Path, metavar="FILE", help="JSON Lines of prompts; prints a result a line")
    prompt.add_argument("--raw", action="store_true", help="do not apply the chat template")
    prompt.add_argument("--system", metavar="TEXT", help="the system message")
    prompt.add_argument("--think", action=switch, help="turn Qwen3's thinking on or off")

    sampling = parser.add_argument_group("sampling (defaults come from the checkpoint)")
    sampling.add_argument("--temperature", type=float, metavar="T", help="0 is greedy")
    sampling.add_argument("--top-k", type=int, metavar="K", help="0 is off")
    sampling.add_argument("--top-p", type=float, metavar="P", help="1 is off")
    sampling.add_argument("--min-p", type=float, metavar="P", help="0 is off")
    sampling.add_argument("--repetition-penalty", type=float, metavar="R", help="1 is off")
    sampling.add_argument("--presence-penalty", type=float, metavar="P", help="0 is off")
    sampling.add_argument("--frequency-penalty", type=float, metavar="P", help="0 is off")
    sampling.add_argument("--seed", type=int, metavar="S")

    output = parser.add_argument_group("output")
    output.add_argument("--max-new-tokens", type=int, metavar="N", help=f"default: {DEFAULT_NEW_TOKENS}")
    output.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    output.add_argument("--ignore-eos", action="store_true", help="do not end at the model's stop ids")
    output.add_argument("--json-schema", type=Path, metavar="FILE", help="hold the answer to this JSON schema")
    output.add_argument("--regex", metavar="PATTERN", help="hold the answer to this regular expression")
    output.add_argument("--speculate", action=switch, help="draft tokens by prompt lookup (default: on)")
    return parser


def _generate(arguments: argparse.Namespace) -> int:
    names = {item.name for item in dataclasses.fields(Options)}
    options: dict[str, Any] = {name: value for name, value in vars(arguments).items() if name in names}
    if arguments.json_schema is not None:
        options["json_schema"] = _read_schema(arguments.json_schema)
    Options.resolve({}, options)  # refuse a bad value before the model loads
    prompt = None if arguments.batch else _read_prompt(arguments)
    if prompt is None and not arguments.batch and (arguments.raw or arguments.json):
        raise InputError("--raw and --json need a prompt; they do not apply to a chat")
    model = LoadedModel(arguments.model, context=arguments.context, slots=arguments.slots, **model_arguments(arguments))
    if prompt is None:
        return run_batch(model, arguments.batch, options) if arguments.batch else run_chat(model, options)
    request = model.request(prompt, options)
    text = ""
    for piece in model.pieces(request):
        text += piece.text
        if not arguments.json:
            print(piece.text if model.encoder.tokenizer else f"{piece.token} ", end="", flush=True)
    result = result_of(request, text)
    print(json.dumps(dataclasses.asdict(result)) if arguments.json else "", flush=True)
    if not arguments.json:
        print(_statistics(result), file=sys.stderr)
    return 0


def _read_schema(path: Path) -> Any:
    try:
        schema = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error
    if not isinstance(schema, dict):
        raise InputError(f"{path}: a JSON schema must be an object")
    return schema


def _read_prompt(arguments: argparse.Namespace) -> Prompt | None:
    """None means that someone is at the terminal."""
    prompt: Prompt | None = arguments.prompt if arguments.prompt_ids is None else arguments.prompt_ids
    if prompt is not None:
        return prompt
    if arguments.prompt_file is None and sys.stdin.isatty():
        return None
    # The newline that ends a file, or an echo, is not part of what its author meant.
    text = read_text(arguments.prompt_file, MAX_PROMPT_CHARACTERS + 2).removesuffix("\n")
    if len(text) > MAX_PROMPT_CHARACTERS:
        size = f"{arguments.prompt_file.stat().st_size} bytes" if arguments.prompt_file else "too much text"
        raise InputError(f"the prompt has {size}, and the limit is {MAX_PROMPT_CHARACTERS} characters")
    return text


def _statistics(result: Result) -> str:
    count = len(result.token_ids)
    rate = f" at {(count - 1) / result.decode_seconds:.1f} a second" if count > 1 else ""
    return (
        f"[{result.prompt_tokens} prompt tokens in {result.prefill_seconds:.2f} s; "
        f"{count} new tokens{rate}; finish: {result.finish_reason}]"
    )
