"""What the exporter asks of text handling and the engine, so that it can know nothing else of them. Not public."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from qwen_runtime.engine.readings import AllLogits
from qwen_runtime.engine.work import first_error
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.options import Options
from qwen_runtime.prepare.generation import make_request
from qwen_runtime.prepare.passages import Passage as Passage
from qwen_runtime.prepare.passages import answers, read_corpus
from qwen_runtime.runners.base import Floats
from qwen_runtime.runners.loading import Loading
from qwen_runtime.system.memory import return_freed_memory as return_freed_memory
from qwen_runtime.text import chat
from qwen_runtime.text.prompts import PromptEncoder
from qwen_runtime.text.sandbox import compile_template
from qwen_runtime.text.style import Style

_ANY_FIXED_DAY = datetime(2025, 1, 1)  # some templates print the date, which must not change the weights
_PLACEHOLDER = "\ue000"
_UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}
_UNFILTERED |= {"speculate": False}

check_template = compile_template
read_template = chat.read_template
render_input = chat.render_input


def chat_prompt(metadata: Metadata, messages: chat.Messages) -> tuple[str, list[int]] | None:
    """Its text and ids, if every host would get the same on any day."""
    if metadata.tokenizer and metadata.chat_template and "strftime_now" not in metadata.chat_template:
        with suppress(InputError):
            ids = PromptEncoder(metadata, metadata.max_positions // 2).encode(messages, Options())
            return chat.render(metadata, messages), ids
    return None


def around_a_question(metadata: Metadata) -> list[str]:
    """The template's text before and after a lone user's message. Empty if it has no such form."""
    with suppress(InputError):
        text = chat.render(metadata, [{"role": "user", "content": _PLACEHOLDER}], now=_ANY_FIXED_DAY)
        if len(parts := text.split(_PLACEHOLDER)) == 2:
            return parts
    return []


def style_entry(metadata: Metadata) -> dict[str, Any]:
    return Style(metadata, None).to_entry() if metadata.chat_template else {}


def turn_end_ids(metadata: Metadata, tokenizer: Tokenizer) -> list[int]:
    return Style(metadata, tokenizer).turn_end_ids


def check_sampling(defaults: Mapping[str, Any]) -> None:
    Options(**defaults)


def tokenize_file(path: Path, metadata: Metadata) -> list[int]:
    """The ids of a file of text, or of its chats in their template, end to end."""
    encoder = PromptEncoder(metadata)
    if isinstance(corpus := read_corpus(path), list):
        return [token for each in corpus for last in [*answers(each, encoder)][-1:] for token in last.ids]
    try:
        return encoder.encode(corpus, Options(raw=True)) if corpus else []
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def answers_in(path: Path, metadata: Metadata) -> Iterator[Passage] | None:
    """None unless it is a file of chats."""
    encoder, corpus = PromptEncoder(metadata), read_corpus(path)
    return None if isinstance(corpus, str) else (turn for each in corpus for turn in answers(each, encoder))


class Predictor:
    """An export's logits for the scored tokens of a passage, under any one adapter that it is given."""

    def __init__(self, path: Path, **loading: Any) -> None:
        self._model = LoadedModel(path, Loading(**loading))
        self._adapter = self._model.adapter(next(iter(loading.get("adapters") or ()), None))
        self.metadata, self.info = self._model.metadata, self._model.info

    def __call__(self, passage: Passage) -> Floats:
        reading = AllLogits(passage.ids[:-1], self.metadata.vocab_size, first=passage.start - 1)
        reading.adapter = self._adapter
        self._model.engine.finish([reading])
        return reading.logits


def start_of_user_turn(metadata: Metadata) -> list[int]:
    """After these ids, a chat model writes a user's question, and then its own answer."""
    tokenizer = PromptEncoder(metadata).tokenizer
    if tokenizer is None or not metadata.user_turn:
        return []
    ids: list[int] = tokenizer.encode(metadata.user_turn[0]).ids
    return ids


class Continuations:
    """Prompts continued to one length at temperature 1. One thread steps them, so the result repeats exactly."""

    def __init__(self, path: Path, prompts: Sequence[list[int]], length: int, first_seed: int) -> None:
        model = LoadedModel(path, Loading(device="cpu", slots=len(prompts)))
        self._engine, self._length = model.engine, length
        self._requests = [
            make_request(model, prompt, _UNFILTERED | {"seed": seed, "max_new_tokens": length - len(prompt)})
            for seed, prompt in enumerate(prompts, first_seed)
        ]
        for request in self._requests:
            self._engine.submit(request)

    def run_to(self, tokens: int) -> None:
        """Go on until about this many tokens exist in all."""
        requests = self._requests
        self._engine.run_until(
            lambda: sum(self._length if r.finish_reason else len(r.generated) for r in requests) >= tokens
        )

    def sequences(self) -> list[list[int]]:
        self.run_to(len(self._requests) * self._length)
        if error := first_error(self._requests):
            raise error
        return [request.tokens for request in self._requests]
