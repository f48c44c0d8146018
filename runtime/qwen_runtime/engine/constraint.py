"""Hold the output to a JSON schema, a regular expression or tool calls, as a mask on the logits."""

import functools
import re
import threading
from collections.abc import Collection
from contextlib import suppress

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from qwen_runtime.engine import trial
from qwen_runtime.engine.grammar import reply_grammar
from qwen_runtime.errors import InputError
from qwen_runtime.format.contract import Metadata
from qwen_runtime.options import Options
from qwen_runtime.runners.base import Floats
from qwen_runtime.text.parser import MARKERS
from qwen_runtime.text.prompts import PromptEncoder
from qwen_runtime.text.style import Style

_REMEMBERED_GRAMMARS = 16
_SPECIAL = b"\xff"  # llguidance's prefix for a token that no text can match
_TOO_COMPLEX = "it is too complex to enforce; use fewer or smaller counted repeats, lengths and alternatives"
_STALLED = "its check did not finish; try again, and if this recurs it is too complex to enforce"
# llguidance's words, and ours.
_CAUSES = {
    _STALLED: _STALLED,
    r"Unimplemented keys: \[(.*)\]": r"\1 cannot be enforced; remove it from the schema",
    "Unknown format: (.*)": r"the format \1 cannot be enforced; give a pattern instead",
    "Resource '(?:json-schema:///)?(.*?)'|Pointer '(.*?)'": r"the $ref to \1\2 names nothing in this schema",
    "oneOf": "the alternatives of a oneOf may overlap, which cannot be enforced; use anyOf",
    "look-?around": r"a pattern has a look-ahead, look-behind, \\b, or inner ^ or $; write it without",
    "backreferences": "a pattern has a back-reference, which cannot be enforced; write it without",
    "[Uu]nsatisfiable(?: schema)?(.*)": r"no answer can fit it\1",
    "NoExtension": "no answer can fit it",
    f"(?i){trial.TOO_COSTLY}|too (many|large|big|complex)|fuel|exceed|limit|current row|lexer error": _TOO_COMPLEX,
}


class Constraint:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def mask(self, logits: Floats) -> None:
        """llguidance.numpy has the same, but it is ten times slower on a vocabulary of Qwen's size."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        if self._matcher.is_error() or not allowed.any():
            raise _refusal(self._matcher.get_error() or "unsatisfiable")
        np.putmask(logits, allowed == 0, -np.inf)

    def accept(self, token: int) -> bool:
        """Whether the output is now complete."""
        if not self._matcher.consume_token(token):
            raise _refusal(self._matcher.get_error())
        return self._matcher.is_stopped()


class Grammars:
    """Compiles constraints for one model, and remembers the latest."""

    def __init__(self, metadata: Metadata, encoder: PromptEncoder) -> None:
        self._metadata, self._encoder = metadata, encoder
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._tried = functools.lru_cache(_REMEMBERED_GRAMMARS)(lambda *grammars: trial.faults_of([*grammars]))
        self._compiled = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._compile)

    @property
    def vocabulary(self) -> LLTokenizer:
        """Built on first use: it takes about a second."""
        with self._lock:
            if self._vocabulary is None:
                try:
                    self._vocabulary = self._build_vocabulary()
                except ValueError as error:
                    raise InputError("constraints and logprobs need a byte-level or SentencePiece tokenizer") from error
            return self._vocabulary

    def compile(self, options: Options, thinking: bool) -> Constraint:
        """Only a strict tool is promised its whole schema. Another that cannot be enforced is held to its types.

        The result is shared: use a copy.
        """
        try:
            return self._try(self._write(options, thinking))
        except InputError:
            if not options.offers_tools or not (loose := self._unenforceable(options)):
                raise
        return self._try(self._write(options, thinking, loose))

    def _faults(self, *grammars: str) -> list[str]:
        try:
            return self._tried(*grammars)
        except TimeoutError:  # which is not remembered
            return [_STALLED] * len(grammars)

    def _try(self, grammar: str) -> Constraint:
        if fault := self._faults(grammar)[0]:
            raise _refusal(fault)
        return self._compiled(grammar)

    def _write(self, options: Options, thinking: bool, loose: Collection[str] = ()) -> str:
        try:
            return reply_grammar(options, self._encoder.style.calls, thinking, loose)
        except InputError:
            raise
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"the constraint cannot be used: it is not a JSON schema ({error})") from error

    def _unenforceable(self, options: Options) -> set[str]:
        """Of the tools that are not strict, those that fail alone, or else all."""
        functions = {item["name"]: item for item in options.callable_functions if not item.get("strict")}
        alone = {}
        for name, function in functions.items():
            with suppress(InputError):
                alone[name] = self._write(Options(tools=[function], tool_choice="required"), thinking=False)
        sound = {name for name, fault in zip(alone, self._faults(*alone.values()), strict=True) if not fault}
        return functions.keys() - sound or set(functions)

    def _compile(self, grammar: str) -> Constraint:
        matcher = LLMatcher(self.vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        return Constraint(matcher)

    def _build_vocabulary(self) -> LLTokenizer:
        """Left to itself, llguidance would take every added token that looks like a tag for one with no text."""
        metadata, style = self._metadata, self._encoder.style
        read = LLTokenizer(metadata.tokenizer, slices=[])
        ends = [token for token in {*metadata.stop_ids, *style.turn_end_ids} if token < read.vocab_size]
        tokens = [read.decode_bytes([token]) for token in range(read.vocab_size)]
        for number, token in style.added.items():
            prefix = _SPECIAL if number in style.special or number in ends else b""
            tokens[number] = prefix + token.content.encode()
        source = _Vocabulary(tokens, read, style)
        return LLTokenizer(TokenizerWrapper(source), eos_token=ends or None)


class _Vocabulary:
    """What llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], read: LLTokenizer, style: Style) -> None:
        self.tokens, self.eos_token_id, self._read = tokens, read.eos_token, read
        self._markers = {name.encode(): number for name, number in style.control.items() if name in MARKERS}

    def __call__(self, text: bytes) -> list[int]:
        """The usual spelling of text that the grammar forces."""
        ids = []
        for part in re.split(b"(%b)" % "|".join(MARKERS).encode(), text):
            usual = [self._markers[part]] if part in self._markers else self._read.tokenize_bytes(part)
            exact = b"".join(self.tokens[token] for token in usual) == part
            ids += usual if exact else self._read.greedy_tokenize(part.decode())
        return ids


def _refusal(complaint: str) -> InputError:
    """The cause alone: the rest of a complaint is our grammar."""
    found = re.search(r"^error: (.*)", complaint, re.MULTILINE)
    reason = f"a pattern is not valid: {found[1]}" if found else complaint.partition("\n")[0]
    reason = re.sub(r"^.*?at \d+\(\d+\): (failed to compile JSON schema: )?", "", reason)
    for theirs, ours in _CAUSES.items():
        if match := re.search(theirs, reason):
            reason = match.expand(ours)
            break
    return InputError(f"the constraint cannot be used: {reason[:300]}")
