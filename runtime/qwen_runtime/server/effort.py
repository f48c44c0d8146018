"""An effort of reasoning: a word for the template, and a budget after which the think block is closed."""

from qwen_runtime.format.contract import Task
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.options import Options
from qwen_runtime.server.fields import Json
from qwen_runtime.text.prompts import Prompt
from qwen_runtime.text.style import Effort

# The most tokens of thinking, and the largest share of the answer's room that they may take.
_BUDGETS = {"minimal": (64, 0.1), "low": (256, 0.2), "medium": (1024, 0.5), "high": (4096, 0.8)}
_HIGHEST_SHARE = 0.9


def with_effort(options: Json, effort: Effort | None, model: LoadedModel) -> Json:
    """What it changes in the prompt. The caller's own variables stand."""
    if effort is None:
        return options
    style = model.encoder.style
    if nearest := style.nearest_effort(effort):
        variables = {"reasoning_effort": nearest, **(options["chat_template_kwargs"] or {})}
        options = options | {"chat_template_kwargs": variables}
    return options | {"think": False if effort == "none" else style.thinks or None}


def with_budget(options: Json, effort: Effort | None, model: LoadedModel, prompt: Prompt) -> Json:
    """A share of the room that the prompt leaves. A budget in the options stands, unless it would take it all."""
    if effort is None or effort == "none":
        return options
    model.check_task(Task.GENERATE)
    asked = Options.resolve({}, options)
    room = min(asked.max_new_tokens, model.context - len(model.encoder.encode(prompt, asked)))
    most, share = _BUDGETS.get(effort, (room, _HIGHEST_SHARE))
    if asked.thinking_budget is not None:
        most, share = asked.thinking_budget, 1 if asked.thinking_budget < room else _HIGHEST_SHARE
    return options | {"thinking_budget": min(most, int(share * room))}
