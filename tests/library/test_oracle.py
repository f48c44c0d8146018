"""Python is the oracle: seeded messages, options, replies and schemas go to both hosts, which must agree on each."""

import dataclasses
import json
import math
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shared_cases
from c_library import Library, RefusalError
from qwen_runtime import InputError, Model
from qwen_runtime.engine import trial
from qwen_runtime.options import Options, kinds_of

MANIFEST = Path(__file__).parents[2] / "runtime/embed/Cargo.toml"
PYTHON_ONLY = {"cache_salt", "user"}
SHARED = [option for option in dataclasses.fields(Options) if option.name not in PYTHON_ONLY]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "<|im_end|>", "<|im_start|>"]
PIECES = [*MARKERS, "\n", "\n\n", " ", "a", "é", "北", "🙂", "{", "}", '"', "<", "\\", "stop"]


def joined(pieces, most):
    return st.lists(pieces, max_size=most).map("".join)


texts, names = joined(st.sampled_from(PIECES), 4), st.sampled_from(["a", "b", "c"])
numbers = st.integers(-(2**100), 2**100) | st.floats(allow_nan=False, allow_infinity=False) | st.integers(-2, 9)
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)
schemas = st.recursive(
    st.sampled_from(["string", "integer", "number", "boolean", "null", ["integer", "string"]]).map(
        lambda it: {"type": it}
    )
    | st.builds(lambda low: {"type": "integer", "minimum": low, "maximum": low + 9}, st.integers(-20, 20))
    | st.builds(lambda most: {"type": "string", "maxLength": most}, st.sampled_from([0, 2, 3.0]))
    | st.builds(lambda options: {"enum": options}, st.lists(st.sampled_from([1, 2.5, "é", None, [1]]), max_size=3)),
    lambda inner: (
        st.fixed_dictionaries({"type": st.just("array"), "items": inner}, optional={"minItems": st.just(1)})
        | st.fixed_dictionaries(
            {"anyOf": st.lists(inner, min_size=1, max_size=2)}, optional={"nullable": st.booleans()}
        )
        | st.fixed_dictionaries(
            {"type": st.just("object"), "properties": st.dictionaries(names, inner, max_size=3)},
            optional={"required": st.lists(names, unique=True), "additionalProperties": st.booleans()},
        )
    ),
    max_leaves=4,
)
functions = st.fixed_dictionaries(
    {"name": st.just("f"), "parameters": st.fixed_dictionaries({"properties": st.dictionaries(names, schemas)})},
    optional={"description": texts, "strict": st.sampled_from([False, None]), "defer_loading": st.booleans()},
)
tools = st.lists(functions | functions.map(lambda it: {"type": "function", "function": it}), min_size=1, max_size=1)
arguments = st.dictionaries(names, values, max_size=2)
calls = st.fixed_dictionaries({"name": st.just("f"), "arguments": arguments | arguments.map(json.dumps) | texts})
contents = texts | st.none() | st.lists(texts.map(lambda text: {"type": "text", "text": text}), max_size=2)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "user", "system", "developer", "tool"]), "content": contents}
) | st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": contents},
    optional={
        "reasoning_content": texts,
        "tool_calls": st.lists(calls | calls.map(lambda it: {"function": it}), max_size=2),
    },
)
templates = st.sampled_from(sorted(shared_cases.read("templates")))


def values_of(option):
    """Of any type, and at and around the ends of its range."""
    ends = [end for end in option.metadata["range"] or () if math.isfinite(end)]
    near = [end + step for end in ends for step in (-1, -0.5, 0, 0.5, 1)]
    return st.sampled_from([*near, *near, None, True, False, 3, 3.0, "auto", [], ["a"], {}])


@st.composite
def replies(draw):
    body, numeric = draw(arguments), st.sampled_from(["7", "7.0", "-0", "1e3", "007", "True", "['a']", "1_0", " 5 "])
    written = {name: draw(numeric | texts | st.just(json.dumps(value))) for name, value in body.items()}
    xml = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in written.items())
    whole = [json.dumps({"name": "f", key: body}) for key in ("arguments", "parameters")] + [
        f"<function=f>\n{xml}</function>"
    ]
    whole += [f"<tool_call>\n{call}\n</tool_call>" for call in whole]
    return draw(joined(st.sampled_from(PIECES) | st.sampled_from(whole), 6))


chat_options = {"tools": tools, "think": st.booleans(), "system": texts, "continue_final_message": st.booleans()}
reply_options = {"stop": st.lists(texts.filter(len), max_size=2), "skip_special_tokens": st.booleans()}
CASES = {
    "messages": st.fixed_dictionaries(
        {
            "template": templates,
            "request": st.fixed_dictionaries(
                {"messages": st.lists(messages, min_size=1, max_size=4)},
                optional=chat_options | {"allow_control_tokens": st.booleans()},
            ),
        }
    ),
    "options": st.sampled_from(SHARED).flatmap(
        lambda option: values_of(option).map(lambda value: {"request": {"prompt": "hi", option.name: value}})
    ),
    "replies": st.fixed_dictionaries(
        {
            "template": templates,
            "request": st.fixed_dictionaries({"prompt": st.just("hi"), "tools": tools}, optional=reply_options),
            "writes": replies(),
        }
    ),
}


@pytest.mark.parametrize("kind", CASES)
def test_both_give_the_same_or_refuse(tmp_path, kind):
    """The library's own test of tests/cases runs them, since it can put words in a model's mouth."""
    cases = []

    @settings(max_examples=1000, suppress_health_check=list(HealthCheck))
    @given(CASES[kind])
    def ask_python(case):
        try:
            cases.append(case | {"gives": shared_cases.outcome(case)})
        except InputError as error:
            cases.append(case | {"error": "", "kind": shared_cases.kind_of(error)})

    ask_python()
    assert sum("gives" in case for case in cases) > 100
    shutil.copytree(shared_cases.FOLDER, tmp_path, dirs_exist_ok=True)
    (tmp_path / "prompts.json").write_text(json.dumps(cases))
    command = ["cargo", "test", "--quiet", "--locked", "--release", "--features", "big-integers", "--lib"]
    command += ["--manifest-path", MANIFEST, "shared_cases"]
    done = subprocess.run(command, env=os.environ | {"QWEN_ONNX_CASES": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr


def test_a_schema_allows_the_same_tokens(tiny, monkeypatch):
    monkeypatch.setattr(trial, "faults_of", lambda grammars: list(map(trial._fault, grammars)))  # with no process each
    library, model = Library(tiny), Model(tiny)

    @settings(max_examples=150)
    @given(schemas, texts)
    def check(schema, prompt):
        options = {"json_schema": schema, "temperature": 0, "max_new_tokens": 24}
        try:
            expected = model.generate(prompt + "?", **options).token_ids
        except InputError:
            with pytest.raises(RefusalError):
                library.generate(prompt + "?", **options)
        else:
            assert library.generate(prompt + "?", **options)["token_ids"] == expected

    check()


@pytest.mark.parametrize(
    "option", [each for each in dataclasses.fields(Options) if each not in SHARED], ids=lambda it: it.name
)
def test_the_other_options_are_refused_by_name(tiny, option):
    with pytest.raises(RefusalError, match=f"{option.name} is not supported"):
        Library(tiny).start("hi", **{option.name: kinds_of(option)[0](1)})
