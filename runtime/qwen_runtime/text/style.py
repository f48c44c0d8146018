"""The one place that decides how a model thinks, calls tools and ends its turn, from its template and tokenizer."""

import re
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.text import chat
from qwen_runtime.text.calls import CALL_START, BareJsonCalls, CallStyle, JsonCalls, XmlCalls
from qwen_runtime.text.parser import MARKERS, THINK_START

_TAG = re.compile(r"<.+>|\[.+\]")
_QUESTION = {"role": "user", "content": "?"}


class CallForm(NamedTuple):
    """What a template needs of a past call if it is to show it."""

    arguments_as_text: bool
    with_content: bool  # it takes text and calls in one message; if not, the content must be None
    several: bool  # it takes more than one call in a message


class Style:
    def __init__(self, metadata: Metadata, tokenizer: Tokenizer | None) -> None:
        self._metadata = metadata
        self.added = added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        templates = metadata.chat_template + metadata.tool_chat_template
        # Tokens that give a conversation its structure. Other added tokens are just words.
        self.control = {
            token.content: number
            for number, token in added.items()
            if token.special
            or token.content in MARKERS
            or token.content.startswith("<|")
            or (_TAG.fullmatch(token.content) and token.content in templates)
        }
        # These have no text in a reply. Markers have, however the tokenizer holds them.
        self.hidden = {number for number, token in added.items() if token.special and token.content not in MARKERS}
        tool_template = chat.template_for(metadata, tools=True)
        self.takes_tools = "tools" in tool_template  # if not, they are described in the system message
        self.calls = _call_style(tool_template) if self.takes_tools else BareJsonCalls()
        self.can_skip_thinking = "enable_thinking" in templates
        self.thinks = self.can_skip_thinking or THINK_START in templates
        self._forms: dict[bool, CallForm | None] = {}

    @cached_property
    def turn_end_ids(self) -> list[int]:
        """The token that follows an assistant's words. Tuned base models often list it nowhere else."""
        text = self._try([_QUESTION, {"role": "assistant", "content": "\ue000"}, _QUESTION])
        after = text.partition("\ue000")[2].lstrip()
        found = [name for name in self.control if after.startswith(name) and name not in MARKERS]
        return [self.control[max(found, key=len)]] if found else []

    def call_form(self, tools: bool) -> CallForm | None:
        """Found by trial. None if the template shows past calls in no form."""
        if tools not in self._forms:
            forms = [CallForm(text, content, False) for content in (True, False) for text in (False, True)]
            form = next((form for form in forms if self._shows(form, 1, tools)), None)
            self._forms[tools] = form and form._replace(several=self._shows(form, 2, tools))
        return self._forms[tools]

    def _shows(self, form: CallForm, count: int, tools: bool) -> bool:
        calls = []
        for number in range(count):
            arguments = f'{{"key": "value{number}"}}' if form.arguments_as_text else {"key": f"value{number}"}
            calls.append(
                {"id": f"call0000{number}", "type": "function", "function": {"name": "f", "arguments": arguments}}
            )
        turn = {"role": "assistant", "content": "" if form.with_content else None, "tool_calls": calls}
        function = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
        text = self._try([_QUESTION, turn], [{"type": "function", "function": function}] if tools else None)
        return all(f"value{number}" in text for number in range(count)) and "'key'" not in text and '\\"key' not in text

    def _try(self, messages: chat.Messages, tools: list[dict[str, Any]] | None = None) -> str:
        try:
            return chat.render(self._metadata, messages, tools)
        except InputError:
            return ""


def _call_style(template: str) -> CallStyle:
    if XmlCalls.opening in template and "<parameter=" in template:
        return XmlCalls()
    return BareJsonCalls() if CALL_START not in template and re.search(r'parameters\\?":', template) else JsonCalls()
