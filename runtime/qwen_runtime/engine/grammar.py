"""The grammar of a constrained reply, in llguidance's Lark. Markers are plain text in it, as they are to the parser."""

import json
from collections.abc import Collection

from llguidance import LLMatcher

from qwen_runtime.errors import InputError
from qwen_runtime.options import Options
from qwen_runtime.text import schema as schemas
from qwen_runtime.text.call_grammar import quoted
from qwen_runtime.text.calls import CALL_END, CALL_START, CallStyle, functions_of
from qwen_runtime.text.parser import THINK_END, THINK_START

MAX_REGEX_CHARACTERS = 2**18
MAX_GRAMMAR_CHARACTERS = 2**22


def reply_grammar(options: Options, style: CallStyle, thinking: bool, loose: Collection[str] = ()) -> str:
    """`thinking` is whether the prompt has opened a think block. The `loose` tools keep only their types."""
    rules, answers = ["TEXT: /(?s:.)*/"], []
    if not options.must_call:
        answers.append("answer")
        if options.json_schema is not None:
            rules.append(f"answer: {schemas.json_rule(options.json_schema)}")
        elif options.regex is not None:
            rules.append("answer: @pattern")
        elif style.tagged:
            rules += ["answer: TEXT | preamble rest_of_calls", f"preamble[lazy]: TEXT {quoted(CALL_START)}"]
            return _assemble(options, thinking, answers, rules + _call_rules(options, style, loose))
        else:
            rules.append(r"answer: /\s*[^{\s](?s:.)*/")
    if options.offers_tools:
        rules += _call_rules(options, style, loose)
        answers.append(f"{quoted(CALL_START)} rest_of_calls" if style.tagged else "rest_of_calls")
    return _assemble(options, thinking, answers, rules)


def _call_rules(options: Options, style: CallStyle, loose: Collection[str]) -> list[str]:
    """rest_of_calls is what follows the first call's marker."""
    functions = options.callable_functions
    several = style.tagged and options.parallel_tool_calls and not options.names_tool
    rules = [
        "rest_of_calls: call" + (f" ({quoted(chr(10) + CALL_START)} call)*" if several else ""),
        rf'call: "\n" body {quoted(chr(10) + CALL_END)}' if style.tagged else "call: body",
        "body: " + " | ".join(f"f{index}" for index in range(len(functions))),
    ]
    for index, function in enumerate(functions):
        [(name, parameters)] = functions_of([function]).items()
        if name in loose:
            parameters = schemas.loosened(schemas.as_one_object(parameters), parameters) | {"type": "object"}
        rules += style.rules(f"f{index}", name, parameters, bool(function.get("strict")))
    return rules


def _assemble(options: Options, thinking: bool, answers: list[str], rules: list[str]) -> str:
    thought = ""
    if thinking or options.think:
        thought = rf'{"" if thinking else quoted(THINK_START)} thought "\n\n"'
        rules = [*rules, f"thought[lazy]: TEXT {quoted(THINK_END)}"]
    grammars = [{"lark_grammar": "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules])}]
    if options.regex is not None:  # llguidance does the quoting, so that a pattern cannot become grammar
        if len(options.regex) > MAX_REGEX_CHARACTERS:
            raise InputError(f"the regex has {len(options.regex)} characters, and the limit is {MAX_REGEX_CHARACTERS}")
        schemas.check_pattern(options.regex)
        grammars.append(json.loads(LLMatcher.grammar_from_regex(options.regex))["grammars"][0] | {"name": "pattern"})
    if len(grammar := json.dumps({"grammars": grammars})) > MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"the schemas have {len(grammar)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
    return grammar
