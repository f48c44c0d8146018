"""Keep control tokens that users type from becoming real ones."""

import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from qwen_runtime.text.style import Style


class Escaper:
    """A typed control token passes through the template as a number that nobody can guess.

    The template's own then take other names, which are all that a second tokenizer knows them by.
    """

    def __init__(self, tokenizer: Tokenizer, style: Style) -> None:
        self._tokenizer, self._style = tokenizer, style
        names = sorted(style.control, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._typed, self._real = (str(10**30 + secrets.randbits(96)) for _ in range(2))
        self._escaped = re.compile(rf"{self._typed}(\d{{8}})")

    def escape(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """A copy of a string, or of lists and objects of them."""
        if isinstance(value, str):
            return self._control.sub(lambda m: m[0] if m[0] in allowed else self._alias(self._typed, m[0]), value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def unescape(self, text: str) -> str:
        return self._escaped.sub(lambda match: self._style.added[int(match[1])].content, text)

    def is_faithful(self, text: str, ids: list[int]) -> bool:
        """Whether ordinary tokenizing was right: nothing was escaped, and no lookalike was normalized to a token."""
        control = set(self._style.control.values())
        return self._typed not in text and sum(token in control for token in ids) <= len(self._control.findall(text))

    def tokenize(self, text: str) -> list[int]:
        second, original_ids = self._second
        renamed = self.unescape(self._control.sub(lambda match: self._alias(self._real, match[0]), text))
        [encoding] = second.encode_batch_fast([renamed], add_special_tokens=False)
        return [original_ids.get(token, token) for token in encoding.ids]

    def _alias(self, prefix: str, name: str) -> str:
        return f"{prefix}{self._style.control[name]:08}"

    @cached_property
    def _second(self) -> tuple[Tokenizer, dict[int, int]]:
        second, tokens = Tokenizer(self._tokenizer.model), {}  # the vocabulary is shared, not copied
        second.normalizer, second.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        for number, token in self._style.added.items():
            is_control = token.content in self._style.control
            name = self._alias(self._real, token.content) if is_control else token.content
            flags = {"single_word": token.single_word, "normalized": token.normalized}
            flags = dict.fromkeys(flags, False) if is_control else flags
            tokens[number] = AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, **flags)
        second.add_tokens(list(tokens.values()))
        ids = {token.content: number for number, token in second.get_added_tokens_decoder().items()}
        return second, {ids[token.content]: number for number, token in tokens.items()}
