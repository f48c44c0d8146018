"""Render chat templates as transformers does, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata

Messages = Sequence[Mapping[str, Any]]


def render(
    metadata: Metadata,
    messages: Messages,
    tools: Sequence[Mapping[str, Any]] | None = None,
    think: bool | None = None,
    now: datetime | None = None,
) -> str:
    source = (tools and metadata.tool_chat_template) or metadata.chat_template
    if tools and "tools" not in source:
        raise InputError("this model's chat template has no place for tools")
    variables: dict[str, Any] = {"messages": messages, "tools": tools, "documents": None}
    variables["strftime_now"] = (now or datetime.now()).strftime
    if think is not None:  # templates tell unset from false
        variables["enable_thinking"] = think
    template = compile_template(source)
    try:
        return template.render(metadata.special_tokens | variables, add_generation_prompt=True)
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(f"the chat template failed on these messages: {error}") from error


@lru_cache(maxsize=8)
def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from error


class _GenerationTag(Extension):
    """{% generation %} marks text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter escapes for HTML and sorts keys; models were trained on neither.
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
