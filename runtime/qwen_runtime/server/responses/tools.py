"""This API's tools, all as plain functions for the model."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, Tag

from qwen_runtime.server.fields import Hint, Json, Strict
from qwen_runtime.server.tools import BuiltInTool, Tool, kind_of_tool

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _NamedTool(Tool):
    name: str
    description: str | None = None
    namespace: str | None = None
    allowed_callers: Hint = None  # the model is the only caller that there is
    defer_loading: Hint = None
    is_async: Hint = Field(alias="async", default=None)

    def definition(self) -> Json:
        return {"name": full_name(self.namespace, self.name), "description": self.description}


class Function(_NamedTool):
    type: Literal["function"]
    parameters: Json | None = None
    strict: bool | None = None
    output_schema: Hint = None

    def definition(self) -> Json:
        return super().definition() | {"parameters": self.parameters, "strict": self.strict}


class _Format(Strict):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class Custom(_NamedTool):
    """It takes one text. The model is told of its grammar, and not held to it."""

    type: Literal["custom"]
    format: _Format | None = None

    def definition(self) -> Json:
        words = [self.description]
        if self.format and self.format.definition:
            words.append(f"The input follows this {self.format.syntax} grammar:\n{self.format.definition}")
        return super().definition() | {"description": "\n".join(filter(None, words)), "parameters": _ONE_TEXT}


class _Namespace(Strict):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: list[Function | Custom]


OfferedTool = Annotated[
    Annotated[Function, Tag("function")]
    | Annotated[Custom, Tag("custom")]
    | Annotated[_Namespace, Tag("namespace")]
    | Annotated[BuiltInTool, Tag("built-in")],
    kind_of_tool("function", "custom", "namespace"),
]


class AdditionalTools(Strict):
    """An item of the input. Codex sends all of its tools so, when it takes the model for one of OpenAI's."""

    type: Literal["additional_tools"]
    tools: list[OfferedTool]
    id: Hint = None
    role: Hint = None


def added_by(items: list[Json]) -> list[AdditionalTools]:
    return [AdditionalTools.model_validate(item) for item in items if item.get("type") == "additional_tools"]


def flattened(tools: Sequence[OfferedTool]) -> Iterator[Function | Custom]:
    """A namespace's description goes with its first tool."""
    for tool in tools:
        if isinstance(tool, _Namespace):
            for index, inner in enumerate(tool.tools):
                words = "\n".join(filter(None, [None if index else tool.description, inner.description]))
                yield inner.model_copy(update={"namespace": tool.name, "description": words or None})
        elif not isinstance(tool, BuiltInTool):
            yield tool


def full_name(namespace: Any, name: Any) -> Any:
    return f"{namespace}.{name}" if namespace and name else name
