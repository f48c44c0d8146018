"""The one place that decides how a model thinks, calls tools and ends its turn, from its template and tokenizer."""

import json
import re
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from tokenizers import Tokenizer

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.text import chat
from qwen_runtime.text.calls import CALL_START, BareJsonCalls, CallStyle, JsonCalls, XmlCalls
from qwen_runtime.text.parser import MARKERS, THINK_START
from qwen_runtime.text.sandbox import variables_of

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_TAG = re.compile(r"<.+>|\[.+\]")
_FRAMING = re.compile(r"pad\b|reserved|endoftext|_of_text|im_(start|end)|vision_|header_id|eo[mt]_id|python_tag")
_GROUNDING = re.compile(r"<\|(object_ref|box|quad)_(start|end)\|>")
_QUESTION = {"role": "user", "content": "?"}


class CallForm(NamedTuple):
    """What a template needs of a past call if it is to show it."""

    arguments_as_text: bool
    with_content: bool  # it takes text and calls in one message; if not, the content must be None
    several: bool = False  # it takes more than one call in a message
    any_arguments: bool = False  # it shows arguments that are not an object
    any_id: bool = False  # if not, an id must be nine letters and digits


class Style:
    def __init__(self, metadata: Metadata, tokenizer: Tokenizer | None) -> None:
        self._metadata = metadata
        self.added = added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        templates = metadata.chat_template + metadata.tool_chat_template + metadata.input_template
        # Tokens that give a conversation its structure. Other added tokens are just words.
        self.control = {
            token.content: number
            for number, token in added.items()
            if token.special
            or token.content in MARKERS
            or token.content.startswith("<|")
            or (_TAG.fullmatch(token.content) and token.content in templates)
        }
        # Think and call markers always have text, however the tokenizer holds them.
        special = {token.content for token in added.values() if token.special} - {*MARKERS}
        named = {*metadata.special_tokens.values(), *(added[n].content for n in metadata.stop_ids if n in added)}
        framing = {name for name in special if name in named or name in templates or _FRAMING.search(name)}
        framing -= {name for name in special if _GROUNDING.fullmatch(name)}
        self.markers = {*MARKERS, *(special - framing)}  # an answer may hold these
        self.special, self._framing = ({self.control[name] for name in names} for names in (special, framing))
        self._forms: dict[bool, CallForm | None] = {}

    def hidden(self, skip_special_tokens: bool | None) -> set[int]:
        """The ids that have no text in a reply. By default, those that frame a conversation and carry no answer."""
        return {None: self._framing, True: self.special, False: set()}[skip_special_tokens]

    @cached_property
    def takes_tools(self) -> bool:
        """If not, they are described in the system message."""
        return "tools" in variables_of(chat.template_for(self._metadata, tools=True))

    @cached_property
    def calls(self) -> CallStyle:
        return _call_style(chat.template_for(self._metadata, tools=True)) if self.takes_tools else BareJsonCalls()

    @property
    def can_skip_thinking(self) -> bool:
        return self._reads("enable_thinking")

    @property
    def thinks(self) -> bool:
        return self.can_skip_thinking or THINK_START in self._metadata.chat_template + self._metadata.tool_chat_template

    def nearest_effort(self, effort: Effort) -> Effort | None:
        """Of those that the template takes as reasoning_effort, if any. Of two as near, the higher."""
        taken = [other for other in reversed(self._efforts) if other != "none" or effort == "none"]
        return min(taken, key=lambda other: abs(_EFFORTS.index(other) - _EFFORTS.index(effort)), default=None)

    @cached_property
    def _efforts(self) -> list[Effort]:
        """Found by trial. A template may refuse a word that it does not know, or treat it as its default."""
        if not self._reads("reasoning_effort"):
            return []
        texts = {word: self._try([_QUESTION], reasoning_effort=word, enable_thinking=True) for word in (*_EFFORTS, "?")}
        named = set(re.findall(r"\w+", self._metadata.chat_template))
        return [word for word in _EFFORTS if texts[word] and (texts[word] != texts["?"] or word in named)]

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
            forms = [CallForm(text, content) for content in (True, False) for text in (False, True)]
            form = next((form for form in forms if self._shows(form, tools, {"key": "value0"})), None)
            self._forms[tools] = form and form._replace(
                several=self._shows(form, tools, {"key": "value0"}, {"key": "value1"}),
                any_arguments=self._shows(form, tools, "value0") and self._shows(form, tools, ["value0"]),
                any_id=self._shows(form, tools, {"key": "value0"}, id_prefix="call_"),
            )
        return self._forms[tools]

    def to_entry(self) -> dict[str, Any]:
        """For the file, so that a host without Python need not judge the template."""
        forms = [form and form._asdict() for form in map(self.call_form, (False, True))]
        return {"takes_tools": self.takes_tools, "calls": self.calls.name, "call_forms": forms}

    def _shows(self, form: CallForm, tools: bool, *arguments: Any, id_prefix: str = "call0000") -> bool:
        calls = [
            {"id": f"{id_prefix}{number}", "type": "function", "function": {"name": "f", "arguments": given}}
            for number, given in enumerate(map(json.dumps, arguments) if form.arguments_as_text else arguments)
        ]
        turn = {"role": "assistant", "content": "" if form.with_content else None, "tool_calls": calls}
        function = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
        text = self._try([_QUESTION, turn], [{"type": "function", "function": function}] if tools else None)
        return all(f"value{n}" in text for n in range(len(calls))) and "'key'" not in text and '\\"key' not in text

    def _reads(self, variable: str) -> bool:
        return any(variable in variables_of(chat.template_for(self._metadata, tools)) for tools in (False, True))

    def _try(self, messages: chat.Messages, tools: list[dict[str, Any]] | None = None, **variables: Any) -> str:
        try:
            return chat.render(self._metadata, messages, tools, variables=variables)
        except InputError:
            return ""


def _call_style(template: str) -> CallStyle:
    if XmlCalls.opening in template and "<parameter=" in template:
        return XmlCalls()
    return BareJsonCalls() if CALL_START not in template and re.search(r'parameters\\?":', template) else JsonCalls()
