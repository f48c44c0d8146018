"""The ids that an embedder or a reranker is fed."""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from qwen_runtime.errors import ContextFullError, InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.text.chat import render_input
from qwen_runtime.text.cutting import first_ids, last_ids
from qwen_runtime.text.prompts import PromptEncoder, check_text

_INSTRUCTED = "Instruct: {}\nQuery:"  # as Qwen3-Embedding was trained
_UNLIKE_TEXTS = ("0", "1 2 3 4")  # sentence-transformers finds a template's ending with these

_Encode = Callable[[str, str], list[int]]  # takes an escaped text, and its label for errors


class RetrievalEncoder:
    """A text that passes `limit` tokens is refused, or cut if `truncate`. What follows it is always kept.

    Callers' strings are escaped as they come in, so a control token is real only in the model's own prompts.
    """

    def __init__(self, metadata: Metadata, encoder: PromptEncoder, limit: int, truncate: bool) -> None:
        if encoder.escaper is None:
            raise InputError(f"this export has no tokenizer, so it cannot {metadata.task}; export it again")
        self._metadata, self._limit, self._truncate = metadata, limit, truncate
        self._encoder, self._escaper = encoder.with_context(None), encoder.escaper
        self._tokenize = self._encoder.tokenize_escaped
        self._cuts_left = metadata.truncation_side == "left"

    def texts(self, texts: Any, instruction: str | None, prompt_name: str | None) -> list[list[int]]:
        """Each is a string or token ids."""
        if instruction is not None and prompt_name is not None:
            raise InputError("give instruction or prompt_name, not both")
        metadata, prompt = self._metadata, self._prompt(prompt_name)
        if instruction is not None:
            prompt = _INSTRUCTED.format(self._escaped(instruction, "the instruction"))
        bos, end = metadata.bos_ids, metadata.end_ids
        if metadata.input_template:
            end = self._template_ending(prompt, ["user"], instructed=instruction is not None)
        encoded = []
        for index, text in enumerate(_listed(texts, "texts")):
            label = f"text {index}"
            if not isinstance(text, str):
                if instruction is not None or prompt_name:
                    raise InputError("token ids are fed as they are, so they take no instruction or prompt_name")
                encoded.append(self._given_ids(text, end, label))
            elif metadata.input_template:
                rendered = render_input(metadata, prompt, {"user": self._escaped(text, label)})
                encoded.append(self._with_ending(self._ids(rendered, 0, label), end, label))
            else:
                encoded.append(self._between(bos, prompt + self._escaped(text, label), end, label))
        return encoded

    def pairs(self, query: str, documents: Any, instruction: str | None) -> list[list[int]]:
        query = self._escaped(query, "the query")
        instruction = None if instruction is None else self._escaped(instruction, "the instruction")
        form = {"": self._in_parts, "pair": self._side_by_side}.get(self._metadata.input_format, self._in_template)
        encode = form(query, instruction)
        return [
            encode(self._escaped(document, f"document {index}"), f"document {index}")
            for index, document in enumerate(_listed(documents, "documents"))
        ]

    def _in_parts(self, query: str, instruction: str | None) -> _Encode:
        before, after = (self._encoder.tokenize(self._metadata.prompts[part]) for part in ("before", "after"))
        prompts = self._escaper.escape(self._metadata.prompts)
        given = {"query": query, "instruction": prompts["instruction"] if instruction is None else instruction}

        def pair(document: str) -> str:
            values = given | {"document": document}
            return re.sub(r"\{(query|instruction|document)\}", lambda match: values[match[1]], prompts["pair"])

        self._query_ids(pair(""), len(before) + len(after))
        return lambda document, label: self._between(before, pair(document), after, label)

    def _in_template(self, query: str, instruction: str | None) -> _Encode:
        prompt = self._prompt(None) if instruction is None else instruction
        end = self._template_ending(prompt, ["query", "document"], instructed=bool(instruction))

        def pair(document: str) -> str:
            return render_input(self._metadata, prompt, {"query": query, "document": document})

        self._query_ids(pair(""), 0)
        return lambda document, label: self._with_ending(self._ids(pair(document), 0, label), end, label)

    def _side_by_side(self, query: str, instruction: str | None) -> _Encode:
        """As a tokenizer joins two texts. The longer is cut first, and each may keep half of the room."""
        bos, separator, end = self._metadata.bos_ids, self._metadata.separator_ids, self._metadata.end_ids
        fixed = len(bos) + len(separator) + len(end)
        first = self._query_ids((self._prompt(None) if instruction is None else instruction) + query, fixed)
        room = self._limit - fixed

        def encode(document: str, label: str) -> list[int]:
            second = self._ids(document, fixed + len(first), label)
            share = (room + 1) // 2 if len(first) > len(second) else room // 2
            kept = self._cut(first, max(share, room - len(second)))
            return self._fit(bos + kept + separator, second, end, label)

        return encode

    def _prompt(self, name: Any) -> str:
        prompts, name = self._metadata.prompts, name or self._metadata.default_prompt
        if name and (not isinstance(name, str) or name not in prompts):
            raise InputError(f"this model has no prompt {name!r}; it has: {', '.join(prompts) or 'none'}")
        return prompts.get(name, "")

    def _template_ending(self, prompt: str, roles: list[str], instructed: bool) -> list[int]:
        """The ids that end the template's text, whatever is put in it."""
        metadata, contents = self._metadata, [dict.fromkeys(roles, text) for text in _UNLIKE_TEXTS]
        if instructed and len({render_input(metadata, text, contents[0]) for text in _UNLIKE_TEXTS}) == 1:
            raise InputError("this model's template has no place for an instruction; leave it out")
        one, other = (
            last_ids(self._tokenize, render_input(metadata, prompt, each), self._limit)[0] for each in contents
        )
        shared = list(takewhile(lambda ids: ids[0] == ids[1], zip(one[::-1], other[::-1], strict=False)))
        return one[len(one) - len(shared) :] if len(shared) < min(len(one), len(other)) else []

    def _query_ids(self, text: str, fixed: int) -> list[int]:
        ids, whole = first_ids(self._tokenize, text, self._limit)
        if (taken := fixed + len(ids)) >= self._limit:
            count = f"{taken} of" if whole else "over"
            raise ContextFullError(f"the query and its prompt take {count} {self._limit} tokens; shorten the query")
        return ids

    def _given_ids(self, given: Any, end: list[int], label: str) -> list[int]:
        ids, bos = self._encoder.check_ids(_listed(given, label)), self._metadata.bos_ids
        if self._metadata.input_template:
            return self._with_ending(ids, end, label)
        ids = ids[len(bos) :] if ids[: len(bos)] == bos else ids
        ids = ids[: -len(end)] if end and ids[-len(end) :] == end else ids
        return self._fit(bos, ids, end, label)

    def _between(self, before: list[int], text: str, after: list[int], label: str) -> list[int]:
        return self._fit(before, self._ids(text, len(before) + len(after), label), after, label)

    def _with_ending(self, ids: list[int], end: list[int], label: str) -> list[int]:
        """A template's ids have their ending already, and it is put back if they are cut."""
        kept = self._fit([], ids, [], label)
        if len(kept) == len(ids):
            return kept
        if len(end) >= len(kept):
            raise ContextFullError(f"the template's ending alone takes {len(end)} of {self._limit} tokens")
        return kept[: len(kept) - len(end)] + end

    def _ids(self, text: str, others: int, label: str) -> list[int]:
        """All of them, or else more than the limit, from the side that is kept. They must fit beside `others`."""
        ids, whole = (last_ids if self._cuts_left else first_ids)(self._tokenize, text, self._limit)
        if others + len(ids) > self._limit and not self._truncate:
            raise self._too_long(label, str(others + len(ids)) if whole else f"over {self._limit}")
        return ids

    def _escaped(self, text: Any, label: str) -> str:
        if not isinstance(text, str):
            raise InputError(f"{label} must be a string, not {type(text).__name__}")
        check_text(text, label)
        return str(self._escaper.escape(text))

    def _fit(self, before: list[int], ids: list[int], after: list[int], label: str) -> list[int]:
        room, total = self._limit - len(before) - len(after), len(before) + len(ids) + len(after)
        if total == 0:
            raise InputError(f"{label} is empty")
        if len(ids) > room and not (self._truncate and room > 0):
            raise self._too_long(label, str(total))
        return self._encoder.check_ids(before + self._cut(ids, room) + after)

    def _cut(self, ids: list[int], room: int) -> list[int]:
        return ids[max(0, len(ids) - room) :] if self._cuts_left else ids[:room]

    def _too_long(self, label: str, count: str) -> ContextFullError:
        return ContextFullError(
            f"{label} makes {count} tokens, and the context is {self._limit}; split it, or set truncate"
        )


def _listed(values: Any, label: str) -> Sequence[Any]:
    """One string stands for a list of one."""
    if isinstance(values, str):
        return [values]
    if isinstance(values, bytes | dict | set) or not hasattr(values, "__iter__"):
        raise InputError(f"{label} must be a string or a list, not {type(values).__name__}")
    return list(values)
