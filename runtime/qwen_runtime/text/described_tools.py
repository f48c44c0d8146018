"""Tools for a model whose template has none: they, their calls and their results become plain turns."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from qwen_runtime.text.messages import Message

# Without the example, a model that was never trained on calls answers in words.
_INSTRUCTIONS = """\
You have these functions:
{functions}

If a function can answer the user, reply in JSON only, as in this example.
user
What time is it in Rome?
assistant
{{"name": "get_time", "parameters": {{"city": "Rome"}}}}"""


def with_described_tools(messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    functions = ({key: value for key, value in tool.get("function", tool).items() if key != "strict"} for tool in tools)
    instructions = _INSTRUCTIONS.format(functions="\n".join(map(_as_json, functions)))
    turns: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            result = f"The function returned: {message['content']}"
            if turns and turns[-1]["role"] == "user":
                result = f"{turns.pop()['content']}\n{result}"
            turns.append({"role": "user", "content": result})
        else:
            calls = [call["function"] for call in message.get("tool_calls", [])]
            written = [_as_json({"name": call["name"], "parameters": call["arguments"]}) for call in calls]
            turns.append({"role": message["role"], "content": "\n".join(filter(None, [message["content"], *written]))})
    if turns[0]["role"] == "system":
        instructions = f"{turns.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *turns]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
