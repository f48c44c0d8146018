"""Hold the output to a JSON schema, a regular expression or tool calls, as a mask on the logits."""

import json
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from qwen_runtime.backend.base import Floats
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.options import Options
from qwen_runtime.text.reply import CALL_END, CALL_START, THINK_END, THINK_START

MAX_GRAMMAR_CHARACTERS = 2**18
# One fixed layout: given free whitespace, a small model can write it for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self, logits: Floats) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        if self._matcher.is_error() or not allowed.any():
            raise InputError(f"the constraint cannot be met: {_first_line(self._matcher.get_error())}")
        np.putmask(logits, allowed == 0, -np.inf)

    def accept(self, token: int) -> bool:
        """Whether the output is now complete."""
        if not self._matcher.consume_token(token):
            raise InputError(f"the constraint cannot be met: {_first_line(self._matcher.get_error())}")
        return self._matcher.is_stopped()


class Grammars:
    """Compiles constraints for one model."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer | None) -> None:
        self._metadata, self._tokenizer = metadata, tokenizer
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    @property
    def vocabulary(self) -> LLTokenizer:
        """Built on first use: it takes about a second."""
        with self._lock:
            if self._vocabulary is None:
                stop_ids = [token for token in self._metadata.stop_ids if token < self._metadata.sampled_ids]
                try:
                    self._vocabulary = LLTokenizer(self._metadata.tokenizer, eos_token=stop_ids or None)
                except ValueError as error:
                    raise InputError(f"this export has no tokenizer that llguidance can read: {error}") from error
            return self._vocabulary

    def compile(self, options: Options, inside_think: bool) -> Constraint:
        try:
            grammar = self._grammar(options, inside_think)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the constraint cannot be used: {error}") from error
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"the constraint has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
        matcher = LLMatcher(self.vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise InputError(f"the constraint cannot be used: {' '.join(matcher.get_error().split())[:300]}")
        return Constraint(matcher)

    def _grammar(self, options: Options, inside_think: bool) -> str:
        """In llguidance's Lark dialect."""
        rules, answers = [r"TEXT: /(?s:.)+/"], []
        if options.tool_choice in (None, "auto", "none"):
            if options.json_schema is not None:
                rules.append(f"answer: {_json_rule(options.json_schema)}")
            elif options.regex is not None:
                rules.append("answer: @pattern")
            else:
                rules.append("answer: TEXT calls?")
            answers.append("answer")
        if options.offers_tools:
            rules += self._call_rules(options)
            answers.append("calls")
        thought = ""
        if inside_think or options.think:
            thought = rf'{"" if inside_think else self._marker(THINK_START)} TEXT? {self._marker(THINK_END)} "\n\n"'
        grammars = [{"lark_grammar": "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules])}]
        if options.regex is not None:  # llguidance does the quoting, so that a pattern cannot become grammar
            grammars.append(
                json.loads(LLMatcher.grammar_from_regex(options.regex))["grammars"][0] | {"name": "pattern"}
            )
        return json.dumps({"grammars": grammars})

    def _call_rules(self, options: Options) -> list[str]:
        free_choice = options.tool_choice in (None, "auto", "required")
        functions = [
            function for function in options.functions if free_choice or function["name"] == options.tool_choice
        ]
        rules = [
            "calls: call" + (r' ("\n" call)*' if free_choice and options.parallel_tool_calls else ""),
            rf'call: {self._marker(CALL_START)} "\n" function "\n" {self._marker(CALL_END)}',
            "function: " + " | ".join(f"function_{index}" for index in range(len(functions))),
        ]
        for index, function in enumerate(functions):
            opening = json.dumps('{"name": ' + json.dumps(function["name"], ensure_ascii=False) + ', "arguments": ')
            schema = {"type": "object", **(function.get("parameters") or {})}
            rules.append(f'function_{index}: {opening} arguments_{index} "}}"')
            # Only a strict tool is promised its whole schema; others may use keywords that cannot be enforced.
            rules.append(f"arguments_{index}: {_json_rule(schema, lenient=not function.get('strict'))}")
        return rules

    def _marker(self, text: str) -> str:
        token = self._tokenizer.token_to_id(text) if self._tokenizer else None
        if token is None or not self.vocabulary.is_special_token(token):
            raise ValueError(f"this model has no {text} token")
        return f"<[{token}]>"


def _json_rule(schema: Mapping[str, Any], lenient: bool = False) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_LAYOUT | {"lenient": lenient}})


def _first_line(text: str) -> str:
    return text.partition("\n")[0] or "no token is allowed"
