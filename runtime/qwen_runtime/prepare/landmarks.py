"""Where a conversation's later prompts will part from this one, so that the cache can be ready to go on from there."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from qwen_runtime.cache.base import common_prefix
from qwen_runtime.errors import InputError
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.options import Options
from qwen_runtime.text.prompts import Prompt

_ANSWER_OPENING = 6  # tokens, such as an empty think block, that a template drops from the turns that are past
_LONG_PROMPT = 2048  # tokens
_QUESTION_SHARE = 0.04  # of a long first prompt; agents put pages of their own before the question
_QUESTION = {"role": "user", "content": "?"}


def landmarks(model: LoadedModel, prompt: Prompt, options: Options, ids: list[int]) -> list[int]:
    end = len(ids) - _ANSWER_OPENING
    messages = [each for each in prompt if isinstance(each, Mapping)] if isinstance(prompt, Sequence) else []
    if not (model.metadata.recurrent_layers and messages):
        return [end]

    def parting(before_question: list[Mapping[str, object]]) -> int:
        with suppress(InputError):
            return common_prefix(ids, model.encoder.with_context(None).encode([*before_question, _QUESTION], options))
        return end

    marks = set()
    if messages[-1].get("role") == "tool":  # a template may show a loop's thinking only until the next question
        marks.add(parting(messages))
    if len(ids) >= _LONG_PROMPT:  # then the start of another conversation is worth a snapshot too
        marks.add(parting(messages[:1] if messages[0].get("role") in ("system", "developer") else []))
        if all(each.get("role") != "assistant" for each in messages):
            marks.add(int(len(ids) * (1 - _QUESTION_SHARE)))
    return [*sorted(mark for mark in marks if _ANSWER_OPENING < mark < end - _ANSWER_OPENING), end]
