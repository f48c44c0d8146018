"""Tools and the choice among them, from any protocol's form to the engine's options."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, Literal, TypeVar

from pydantic import Discriminator

from qwen_runtime.server.fields import Json, Strict


class Tool(Strict):
    def definition(self) -> Json:
        """Its name, description, parameters and strictness, under OpenAI's keys."""
        raise NotImplementedError


class BuiltInTool(Strict):
    """One that only the API's makers can run or describe. To offer it asks for nothing, so it is left out."""

    type: str

    def ignored(self, place: str = "") -> Iterator[str]:
        yield f"leaving out the built-in tool {self.type[:80]!a}"


AnyTool = TypeVar("AnyTool", bound=Tool)


class AllowedTools(Strict, Generic[AnyTool]):
    mode: Literal["auto", "required"]
    tools: list[AnyTool]


def kind_of_tool(default: str, *others: str) -> Discriminator:
    """For a union of tools, tagged with their types, and of "built-in" for any other."""

    def kind(tool: Any) -> str:
        given = (tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)) or default
        return given if given in (default, *others) else "built-in"

    return Discriminator(kind)


def tool_options(tools: Sequence[Tool] | None, choice: str | Json | Tool | AllowedTools[Any] | None) -> Json:
    """A tool is never chosen by its bare name, which may be that of a mode."""
    functions = [tool.definition() for tool in tools or ()]
    if isinstance(choice, AllowedTools):
        names = [tool.definition().get("name") for tool in choice.tools]
        functions, choice = [function for function in functions if function.get("name") in names], choice.mode
    return {
        "tools": [{"type": "function", "function": function} for function in functions] or None,
        "tool_choice": {"name": choice.definition().get("name")} if isinstance(choice, Tool) else choice,
    }
