"""Tools for a model whose template has none: they, their calls and their results become plain turns."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from qwen_runtime.text.messages import Message, joined
from qwen_runtime.text.schema import as_json

# Without the example, a model that was never trained on calls answers in words. A small one copies the example's
# value where the user gave none, so that value says as much. With no value, or a plain placeholder, it calls far less.
_INSTRUCTIONS = """\
You have these functions:
{functions}

If a function can answer the user, reply in JSON only, as in this example.
user
What time is it in Unspecified?
assistant
{{"name": "get_time", "parameters": {{"city": "Unspecified"}}}}"""
_AFTER_RESULTS = "Using this result, answer in words."  # or a small model calls again, for ever


def with_described_tools(messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    functions = ({key: value for key, value in tool.get("function", tool).items() if key != "strict"} for tool in tools)
    instructions = _INSTRUCTIONS.format(functions="\n".join(map(as_json, functions)))
    turns: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = [joined("The function returned: ", message["content"], separator="") for message in run]
            turns.append({"role": "user", "content": joined(joined(*results, separator="\n"), _AFTER_RESULTS)})
        else:
            turns += map(_plain, run)
    if turns[0]["role"] == "system":
        instructions = f"{turns.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *turns]


def _plain(message: Message) -> Message:
    calls = [call["function"] for call in message.get("tool_calls", [])]
    written = [as_json({"name": call["name"], "parameters": call["arguments"]}) for call in calls]
    return {"role": message["role"], "content": joined(message["content"], *written, separator="\n")}
