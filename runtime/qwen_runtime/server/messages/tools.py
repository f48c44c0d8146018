"""Tools. One that is deferred is described where a message refers to it, so the start of the prompt never changes."""

from typing import Annotated, Any, Literal

from pydantic import Tag

from qwen_runtime.server.fields import Hint, Json
from qwen_runtime.server.problems import refusal
from qwen_runtime.server.tools import BuiltInTool, Tool, kind_of_tool
from qwen_runtime.text.messages import without_nulls
from qwen_runtime.text.schema import as_json


class CustomTool(Tool):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: Hint = None  # the model is the only caller that there is
    cache_control: Hint = None
    input_examples: Hint = None
    eager_input_streaming: Hint = None

    def definition(self) -> Json:
        return {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }


OfferedTool = Annotated[
    Annotated[CustomTool, Tag("custom")] | Annotated[BuiltInTool, Tag("built-in")], kind_of_tool("custom")
]


class Toolbox:
    """Those of one request, as its messages change them."""

    def __init__(self, offered: list[OfferedTool]) -> None:
        self._known = {tool.name: tool for tool in offered if isinstance(tool, CustomTool)}
        # Without the built-in search that was meant to find them, deferred tools would never be seen.
        self._defers = not any(isinstance(tool, BuiltInTool) and "tool_search" in tool.type for tool in offered)

    def for_options(self) -> list[Json] | None:
        return [
            {
                "type": "function",
                "function": tool.definition(),
                "defer_loading": (self._defers and tool.defer_loading) or None,
            }
            for tool in self._known.values()
        ] or None

    def as_text(self, block: Any, place: str) -> Any:
        """A block about a tool becomes a text block. Any other stays as it is."""
        match block:
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}:
                tool = CustomTool.model_validate(definition).model_copy(update={"defer_loading": True})
                self._known.setdefault(tool.name, tool)
                return _described(tool)
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"type": "tool_reference", "name": str(name)},
            }:
                if name not in self._known:
                    raise refusal(place, f"Tool reference {name!r:.80} not found in available tools")
                return _described(self._known[name])
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                return {"type": "text", "text": f"The tool {name} can no longer be called."}
        return block


def _described(tool: CustomTool) -> Json:
    return {"type": "text", "text": f"This tool can now be called: {as_json(without_nulls(tool.definition()))}"}
