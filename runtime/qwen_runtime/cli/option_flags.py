"""A flag for each option of a generation that has a topic, made from its declaration."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, fields
from typing import Any

import click

from qwen_runtime.cli.common import Decorator, integers
from qwen_runtime.options import Options, kinds_of


def option_flags(topics: Mapping[str, Callable[..., Decorator]]) -> Decorator:
    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(fields(Options)):
            if option.metadata["topic"]:
                flag, settings = _form(option)
                function = topics[option.metadata["topic"]](flag, help=option.metadata["help"], **settings)(function)
        return function

    return add


def _form(option: Field[Any]) -> tuple[str, dict[str, Any]]:
    name, kind = option.name.replace("_", "-"), kinds_of(option)[0]
    if kind is bool and option.default is False:
        return f"--{name}", {"is_flag": True}
    if kind is bool:
        return f"--{name}/--no-{name}", {"default": None}
    if option.type == Sequence[str]:
        return f"--{name}", {"multiple": True, "metavar": "TEXT"}
    forms = {int: (int, "N"), float: (float, "X"), str: (str, "TEXT"), Sequence: (integers, "1,2,3")}
    parse, shown = forms.get(kind, (_json_object, "JSON"))
    return f"--{name}", {"type": parse, "metavar": shown}


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    raise click.BadParameter(f"{text!r:.60} is not a JSON object")
