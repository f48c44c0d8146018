"""A string, messages or token ids to the checked ids that the model is fed."""

import logging
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.options import Options
from qwen_runtime.text import chat
from qwen_runtime.text.reply import THINK_START

Prompt = str | Sequence[int] | chat.Messages

MAX_PROMPT_CHARACTERS = 2**21

_log = logging.getLogger("qwen_runtime")


class PromptEncoder:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._told_of_no_template = False
        try:
            self.tokenizer = Tokenizer.from_str(metadata.tokenizer) if metadata.tokenizer else None
        except Exception as error:
            raise InputError(f"the tokenizer in this export cannot be read: {error}") from error

    def encode(self, prompt: Prompt, options: Options) -> list[int]:
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InputError(f"a prompt is a string, token ids or messages, not {type(prompt).__name__}")
        if not prompt:
            raise InputError("the prompt is empty: it has 0 tokens and needs at least 1")
        _check_size(len(prompt))
        if isinstance(prompt, str):
            if not options.raw and self._metadata.chat_template:
                return self._encode_chat([{"role": "user", "content": prompt}], options)
            _refuse_chat_options(options, "a raw prompt" if options.raw else "a model with no chat template")
            ids = self._encode_raw(prompt)
            if not options.raw and not self._told_of_no_template:
                self._told_of_no_template = True
                _log.warning("this model has no chat template, so the prompt is used raw")
            return ids
        if isinstance(prompt[0], Mapping):
            return self._encode_chat(prompt, options)
        _refuse_chat_options(options, "token ids")
        return self.check_ids(prompt)

    def check_ids(self, ids: Sequence[Any]) -> list[int]:
        size = self._metadata.vocab_size
        if len(ids) == 0:
            raise InputError("the prompt is empty: it has 0 tokens and needs at least 1")
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < size:
                raise InputError(f"token id {token!r} is outside the vocabulary of {size} (0 to {size - 1})")
        return [int(token) for token in ids]

    def special_ids(self, texts: Sequence[str]) -> list[int]:
        added = self.tokenizer.get_added_tokens_decoder() if self.tokenizer and texts else {}
        return [number for number, token in added.items() if token.special and token.content in texts]

    def ends_inside_think(self, ids: list[int]) -> bool:
        """Some templates open the think block themselves."""
        return self.tokenizer is not None and self.tokenizer.decode(ids[-8:]).rstrip().endswith(THINK_START)

    def _encode_raw(self, text: str) -> list[int]:
        ids, bos = self._tokenize(text), self._metadata.bos_ids
        return ids if ids[: len(bos)] == bos else bos + ids

    def _encode_chat(self, messages: Sequence[Any], options: Options) -> list[int]:
        if options.raw or not self._metadata.chat_template:
            cause = "raw turns off" if options.raw else "this model lacks"
            raise InputError(f"messages need the chat template, which {cause}; give a string")
        messages = [_check_message(message, index) for index, message in enumerate(messages)]
        if options.system is not None:
            if messages[0]["role"] == "system":
                raise InputError("the system message is given twice: as an option and in the messages")
            messages = [{"role": "system", "content": options.system}, *messages]
        _check_size(sum(len(message["content"]) for message in messages))
        # A constrained answer starts at once, unless thinking is asked for.
        think = False if options.constrained and options.think is None else options.think
        return self._tokenize(
            chat.render(self._metadata, messages, options.tools if options.offers_tools else None, think)
        )

    def _tokenize(self, text: str) -> list[int]:
        if self.tokenizer is None:
            raise InputError("this export has no tokenizer; give token ids (--prompt-ids)")
        _check_size(len(text))
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode at character {error.start}") from error
        # The batch call alone lets go of the GIL, so a long prompt does not stall other requests.
        return self.check_ids(self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _check_message(message: Any, index: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"message {index} needs a role and a content")
    # Templates skip a role that they do not know, without a word.
    if message["role"] not in ("system", "user", "assistant", "tool"):
        raise InputError(f"message {index} has role {message['role']!r}; use system, user, assistant or tool")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"the content of message {index} must be text, or a list of text parts")
    return {**message, "content": content}


def _check_size(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise InputError(f"the prompt has {characters} characters, and the limit is {MAX_PROMPT_CHARACTERS}")


def _refuse_chat_options(options: Options, case: str) -> None:
    for name in ("system", "tools", "think"):
        # Not thinking is what a prompt without a template does already.
        if getattr(options, name):
            raise InputError(f"{name} works through the chat template, so it cannot apply to {case}")
