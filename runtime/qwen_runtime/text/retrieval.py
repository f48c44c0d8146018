"""The ids that an embedder or a reranker is fed."""

import re
from collections.abc import Sequence
from typing import Any

from qwen_runtime.errors import ContextFullError, InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.text.prompts import PromptEncoder

_INSTRUCTED = "Instruct: {}\nQuery:"  # as Qwen3-Embedding was trained


class RetrievalEncoder:
    """A text that passes `limit` tokens is refused, or cut if `truncate`. What follows it is always kept."""

    def __init__(self, metadata: Metadata, encoder: PromptEncoder, limit: int, truncate: bool) -> None:
        self._metadata, self._limit, self._truncate = metadata, limit, truncate
        self._encoder = encoder.with_context(None if truncate else limit + 1)

    def texts(self, texts: Any, instruction: str | None, prompt_name: str | None) -> list[list[int]]:
        """Each is a string or token ids."""
        metadata, name = self._metadata, prompt_name or self._metadata.default_prompt
        if instruction is not None and prompt_name is not None:
            raise InputError("give instruction or prompt_name, not both")
        if name and (not isinstance(name, str) or name not in metadata.prompts):
            raise InputError(f"this model has no prompt {name!r}; it has: {', '.join(metadata.prompts) or 'none'}")
        own = "" if instruction is None else _INSTRUCTED.format(_string(instruction, "the instruction"))
        before, bos, end = "" if own else metadata.prompts.get(name, ""), metadata.bos_ids, metadata.end_ids
        encoded = []
        for index, text in enumerate(_listed(texts, "texts")):
            label = f"text {index}"
            if isinstance(text, str):
                ids = self._tokenize(own + text, label, before)
            elif own or prompt_name:
                raise InputError("token ids are fed as they are, so they take no instruction or prompt_name")
            else:
                ids = self._encoder.check_ids(_listed(text, label))
                ids = ids[len(bos) :] if ids[: len(bos)] == bos else ids
                ids = ids[: -len(end)] if end and ids[-len(end) :] == end else ids
            encoded.append(self._fit(bos, ids, end, label))
        return encoded

    def pairs(self, query: str, documents: Any, instruction: str | None) -> list[list[int]]:
        prompts = self._metadata.prompts
        before, after = (self._encoder.tokenize(prompts[part]) for part in ("before", "after"))
        instruction = prompts["instruction"] if instruction is None else instruction
        given = {"query": _string(query, "the query"), "instruction": _string(instruction, "the instruction")}

        def pair(document: Any, label: str) -> list[int]:
            values = given | {"document": _string(document, label)}
            text = re.sub(r"\{(query|instruction|document)\}", lambda match: values[match[1]], prompts["pair"])
            return self._tokenize(text, label)

        if (taken := len(before) + len(pair("", "the query")) + len(after)) >= self._limit:
            raise ContextFullError(f"the query and its prompt take {taken} of {self._limit} tokens; shorten the query")
        return [
            self._fit(before, pair(document, f"document {index}"), after, f"document {index}")
            for index, document in enumerate(_listed(documents, "documents"))
        ]

    def _tokenize(self, text: str, label: str, before: str = "") -> list[int]:
        try:
            return self._encoder.tokenize_as_text(text, before)
        except ContextFullError as error:
            raise self._too_long(label, f"over {self._limit}") from error

    def _fit(self, before: list[int], ids: list[int], after: list[int], label: str) -> list[int]:
        room, total = self._limit - len(before) - len(after), len(before) + len(ids) + len(after)
        if total == 0:
            raise InputError(f"{label} is empty")
        if len(ids) > room and not (self._truncate and room > 0):
            raise self._too_long(label, str(total))
        return self._encoder.check_ids(before + ids[:room] + after)

    def _too_long(self, label: str, count: str) -> ContextFullError:
        return ContextFullError(
            f"{label} makes {count} tokens, and the context is {self._limit}; split it, or set truncate"
        )


def _string(value: Any, label: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{label} must be a string, not {type(value).__name__}")
    return value


def _listed(values: Any, label: str) -> Sequence[Any]:
    """One string stands for a list of one."""
    if isinstance(values, str):
        return [values]
    if isinstance(values, bytes | dict | set) or not hasattr(values, "__iter__"):
        raise InputError(f"{label} must be a string or a list, not {type(values).__name__}")
    return list(values)
