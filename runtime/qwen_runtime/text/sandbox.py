"""Jinja as transformers sets it up, with limits on a template's time and memory."""

import functools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from qwen_runtime.errors import ContextFullError, InputError

MAX_SECONDS = 2  # of the processor
MAX_CHARACTERS = 2**24  # of any one value, and of all output
_FAILED = "the chat template failed on these messages"

Made = TypeVar("Made")


@dataclass
class _Budget:
    deadline: float
    written: int = 0


_budget = ContextVar[_Budget]("budget")


def run_template(source: str, variables: Mapping[str, Any]) -> str:
    template = compile_template(source)
    _budget.set(_Budget(time.thread_time() + MAX_SECONDS))
    try:
        return template.render(variables)
    except ContextFullError:
        raise
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(f"{_FAILED}: {error}") from error


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> jinja2.Template:
    return _with_tree(source, lambda environment, tree: environment.from_string(tree))


@functools.lru_cache(maxsize=8)
def variables_of(source: str) -> frozenset[str]:
    """Those that it reads from its caller. Empty for a template that is not valid: rendering it says why."""
    try:
        return frozenset(_with_tree(source, lambda _, tree: meta.find_undeclared_variables(tree)))
    except InputError:
        return frozenset()


def _with_tree(source: str, use: Callable[[jinja2.Environment, nodes.Template], Made]) -> Made:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag], optimized=False
    )
    filters = environment.filters | {"tojson": _to_json}
    environment.filters = {name: _limited(function) for name, function in filters.items()}
    environment.filters |= {"timed": _timed, "counted": _counted, "small": _small}
    environment.globals["raise_exception"] = _raise
    try:
        return use(environment, _AddLimits().visit(environment.parse(source)).set_environment(environment))
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from error
    except (RecursionError, SyntaxError) as error:
        raise InputError("the chat template is nested too deeply") from error


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            _check(_size(left) * _size(right) if isinstance(left, int) != isinstance(right, int) else 0)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check(left.bit_length() * right * 1024)
        return _small(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _check(_largest_number(arguments, named) if isinstance(getattr(function, "__self__", None), str) else 0)
        return _small(super().call(context, function, *arguments, **named))


class _AddLimits(NodeTransformer):
    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = _through("timed", node.iter)
        return self.generic_visit(node)

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        node.nodes = [_through("counted", child) for child in node.nodes]
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _through("small", node)


class _GenerationTag(Extension):
    """{% generation %} marks text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _check(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise ContextFullError(f"{_FAILED}: it makes over {MAX_CHARACTERS} characters")
    if time.thread_time() > _budget.get().deadline:
        raise ContextFullError(
            f"{_FAILED}: it takes over {MAX_SECONDS} seconds; send fewer messages, or mend the template"
        )


def _size(value: Any) -> int:
    return abs(value) if isinstance(value, int) else len(value) if isinstance(value, str | list | tuple) else 0


def _largest_number(arguments: Iterable[Any], named: Mapping[str, Any]) -> int:
    """As an argument, it may be a width to pad to."""
    return max((value for value in (*arguments, *named.values()) if isinstance(value, int)), default=0)


def _small(value: Any) -> Any:
    _check(value.bit_length() * 1024 if isinstance(value, int) else _size(value))
    return value


def _limited(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*arguments: Any, **named: Any) -> Any:
        _check(_largest_number(arguments[1:], named) if function.__name__ in ("do_center", "do_indent") else 0)
        return _small(function(*arguments, **named))

    return run


@jinja2.pass_context  # or Jinja would call it while compiling
def _timed(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    return map(_small, items)


@jinja2.pass_context
def _counted(_: Context, value: Any) -> str:
    budget, text = _budget.get(), str(value)
    budget.written += len(text)
    _check(budget.written)
    return text


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter escapes for HTML and sorts keys; models were trained on neither.
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
