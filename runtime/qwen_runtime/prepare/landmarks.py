"""Where a conversation's later prompts will part from this one, so that the cache can be ready to go on from there."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from qwen_runtime.cache.base import common_prefix
from qwen_runtime.errors import InputError
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.options import Options
from qwen_runtime.text.prompts import Prompt

_ANSWER_OPENING = 6  # tokens, such as an empty think block, that a template drops from the turns that are past


def landmarks(model: LoadedModel, prompt: Prompt, options: Options, ids: list[int]) -> list[int]:
    marks = [len(ids) - _ANSWER_OPENING]
    if model.metadata.recurrent_layers and (messages := _tool_loop(prompt)):
        # A template may show the thinking of a loop's steps only until the next question.
        with suppress(InputError):
            later = model.encoder.with_context(None).encode([*messages, {"role": "user", "content": "?"}], options)
            if (parting := common_prefix(ids, later)) < marks[0] - _ANSWER_OPENING:
                marks.insert(0, parting)
    return marks


def _tool_loop(prompt: Prompt) -> list[Mapping[str, object]]:
    """The messages, if they end with a tool's result."""
    messages = [each for each in prompt if isinstance(each, Mapping)] if isinstance(prompt, Sequence) else []
    return messages if messages and messages[-1].get("role") == "tool" else []
