"""A string, messages or token ids to the checked ids that the model is fed."""

import copy
import logging
from collections.abc import Mapping, Sequence
from numbers import Integral
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from qwen_runtime.errors import ContextFullError, InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.options import Options
from qwen_runtime.text import chat
from qwen_runtime.text.described_tools import with_described_tools
from qwen_runtime.text.escaping import Escaper
from qwen_runtime.text.images import ImageReader, Images
from qwen_runtime.text.messages import Message, check_messages, check_tools, in_form, newest_question, text_in
from qwen_runtime.text.parser import THINK_END, THINK_START, Start
from qwen_runtime.text.pictures import Picture
from qwen_runtime.text.style import Style

Prompt = str | Sequence[int] | chat.Messages

MAX_PROMPT_CHARACTERS = 2**21
MAX_MESSAGES = 2**13
_SLICE = 2**16  # characters that are tokenized at a time, to see if a long text can fit
_MOST_NOTICES = 16
_TOKENS_PER_CUT = 16  # a cut between slices adds fewer than this

_log = logging.getLogger("qwen_runtime")


class Encoded(NamedTuple):
    ids: list[int]
    chat: bool  # whether the template made them
    start: Start  # where in a reply they end
    pictures: Mapping[int, Picture] = MappingProxyType({})  # by their first tokens


class PromptEncoder:
    """With a `context`, it refuses a prompt that leaves no room in it, and does not tokenize much more than fits."""

    def __init__(self, metadata: Metadata, context: int | None = None) -> None:
        self._metadata, self.context = metadata, context
        self._told: set[str] = set()
        self.images: ImageReader | None = None
        try:
            self.tokenizer = Tokenizer.from_str(metadata.tokenizer) if metadata.tokenizer else None
        except Exception as error:
            raise InputError(f"the tokenizer in this export cannot be read: {error}") from error
        self.style = Style(metadata, self.tokenizer)
        self.escaper = self.tokenizer and Escaper(self.tokenizer, self.style)

    def with_context(self, context: int | None) -> "PromptEncoder":
        other = copy.copy(self)
        other.context = context
        return other

    def encode(self, prompt: Prompt, options: Options) -> list[int]:
        return self.prepare(prompt, options).ids

    def prepare(self, prompt: Prompt, options: Options) -> Encoded:
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InputError(f"a prompt is a string, token ids or messages, not {type(prompt).__name__}")
        if not prompt:
            raise InputError("the prompt is empty: it has 0 tokens and needs at least 1")
        _check_size(len(prompt))
        if isinstance(prompt, str) and not options.raw and self._metadata.chat_template:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt[0], Mapping):
            return self._encode_chat(prompt, options)
        if isinstance(prompt, str):
            _refuse_chat_options(options, "a raw prompt" if options.raw else "a model with no chat template")
            ids = self._encode_raw(prompt, options)
        else:
            _refuse_chat_options(options, "token ids")
            ids = self._fitting(prompt)
        ending = self.tokenizer.decode(ids[-16:], skip_special_tokens=False) if self.tokenizer else ""
        return Encoded(ids, False, _start_after(ending))

    def check_ids(self, ids: Sequence[Any]) -> list[int]:
        size = self._metadata.vocab_size
        if len(ids) == 0:
            raise InputError("the prompt is empty: it has 0 tokens and needs at least 1")
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < size:
                raise InputError(f"token id {token!r} is outside the vocabulary of {size} (0 to {size - 1})")
        return [int(token) for token in ids]

    def detokenize(self, ids: Sequence[Any]) -> str:
        if self.tokenizer is None:
            raise InputError("this export has no tokenizer, so ids have no text")
        return str(self.tokenizer.decode(self.check_ids(ids), skip_special_tokens=False)) if ids else ""

    def _encode_raw(self, text: str, options: Options) -> list[int]:
        ids, bos = self.tokenize(text), self._metadata.bos_ids
        if not options.raw:
            self._tell_once("this model has no chat template, so the prompt is used raw")
        return self._fitting(ids if ids[: len(bos)] == bos else bos + ids)

    def _encode_chat(self, given: Sequence[Any], options: Options) -> Encoded:
        if options.raw or not self._metadata.chat_template:
            cause = "raw turns off" if options.raw else "this model lacks"
            raise InputError(f"messages need the chat template, which {cause}; give a string")
        images, placed = Images(_conversation(given, options), self.images, self._tell_once), None
        while placed is None:
            text, start = self._render(images.messages(), options)
            ids = self.tokenize(text) if options.allow_control_tokens else self.tokenize_escaped(text)
            placed = images.place(ids, self._check_room)
        ids, pictures = placed
        return Encoded(self._fitting(ids), True, start, pictures)

    def _render(self, messages: list[Message], options: Options) -> tuple[str, Start]:
        tools = check_tools(options.tools or ()) if options.offers_tools else None
        variables, escaper = options.chat_template_kwargs, self.escaper
        try:
            if escaper and not options.allow_control_tokens:
                messages = [_escaped(escaper, message, self.style) for message in messages]
                tools, variables = escaper.escape([tools, variables])
            if tools and not self.style.takes_tools:
                messages, tools = with_described_tools(messages, tools), None
            messages = [turn for message in messages for turn in in_form(message, self.style, bool(tools))]
        except (RecursionError, TypeError) as error:
            raise InputError(f"the messages and tools must be plain JSON values, not nested deeply: {error}") from error
        # A constrained answer starts at once, unless thinking is asked for.
        think = False if options.constrained and options.think is None else options.think
        continued = options.continue_final_message
        text = chat.render(self._metadata, messages, tools, think, variables=variables, continued=continued)
        # A client that cuts a tool's output by UTF-16 units can leave half of an emoji there for good.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return text, _start_after(text, messages[-1]["content"] if continued else "")

    def _tell_once(self, notice: str) -> None:
        if notice not in self._told and len(self._told) < _MOST_NOTICES:
            self._told.add(notice)
            _log.warning("%s", notice)

    def tokenize_escaped(self, text: str) -> list[int]:
        escaper = self.escaper
        ids = self.tokenize(escaper.unescape(text) if escaper else text)
        return escaper.tokenize(text) if escaper and not escaper.is_faithful(text, ids) else ids

    def tokenize_as_text(self, text: str) -> list[int]:
        """No control token in it is real."""
        _check_size(len(text))
        return self.tokenize_escaped(self.escaper.escape(text) if self.escaper else text)

    def tokenize(self, text: str) -> list[int]:
        if (tokenizer := self.tokenizer) is None:
            raise InputError("this export has no tokenizer; give token ids (--prompt-ids)")
        check_text(text, "the prompt")

        def tokenize(part: str) -> list[int]:
            # The batch call alone lets go of the GIL, so a long prompt does not stall other requests.
            ids: list[int] = tokenizer.encode_batch_fast([part], add_special_tokens=False)[0].ids
            return ids

        least = 0
        for start in range(0, len(text) - _SLICE if self.context else 0, _SLICE):
            least += len(tokenize(text[start : start + _SLICE])) - _TOKENS_PER_CUT
            self._check_room(least, "over ")
        return tokenize(text)

    def _fitting(self, ids: Sequence[Any]) -> list[int]:
        self._check_room(len(ids))
        return self.check_ids(ids)

    def _check_room(self, count: int, about: str = "") -> None:
        if self.context and count >= self.context:
            words = f"has {about}{count} tokens, which leaves no room to answer in a context of {self.context}"
            raise ContextFullError(f"the prompt {words}", count, self.context)


def check_text(text: str, label: str) -> None:
    _check_size(len(text), label)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{label} is not valid Unicode at character {error.start}") from error


def _conversation(given: Sequence[Any], options: Options) -> list[Message]:
    if len(given) > MAX_MESSAGES:
        raise ContextFullError(f"there are {len(given)} messages, and the limit is {MAX_MESSAGES}")
    messages = check_messages(given)
    if (asked := newest_question(messages)) is not None:
        check_text(text_in(messages[asked]["content"]), "the prompt")
    if options.system is not None:
        if messages[0]["role"] == "system":
            raise InputError("the system message is given twice: as an option and in the messages")
        messages.insert(0, {"role": "system", "content": options.system})
    if options.continue_final_message and "tool_calls" in messages[-1]:
        raise InputError("a message with tool calls cannot be continued; leave out continue_final_message")
    if options.continue_final_message and not isinstance(messages[-1]["content"], str):
        raise InputError("a message with images cannot be continued; leave out continue_final_message")
    _check_size(sum(len(text_in(message["content"])) for message in messages))
    return messages


def _escaped(escaper: Escaper, message: Message, style: Style) -> Message:
    content = escaper.escape(message["content"], style.markers if message["role"] == "assistant" else ())
    return {**escaper.escape(message | {"content": ""}), "content": content}


def _start_after(prompt: str, begun: str = "") -> Start:
    """Some templates open the think block themselves. `begun` is the content of a message that is continued."""
    if prompt.rstrip().endswith(THINK_START):
        return "thinking"
    if begun.lstrip().startswith(THINK_START) and THINK_END not in begun:
        return "reasoning"
    return "content" if begun else "opening"


def _check_size(characters: int, label: str = "the prompt") -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise ContextFullError(f"{label} has {characters} characters, and the limit is {MAX_PROMPT_CHARACTERS}")


def _refuse_chat_options(options: Options, case: str) -> None:
    for name in ("system", "tools", "think", "continue_final_message", "chat_template_kwargs"):
        # Not thinking is what a prompt without a template does already.
        if getattr(options, name):
            raise InputError(f"{name} works through the chat template, so it cannot apply to {case}")
