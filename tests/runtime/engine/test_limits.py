"""Preparing a request is bounded, and what people really send is within the bounds."""

import json
import subprocess
import sys

import pytest

from qwen_runtime import InputError, Model
from qwen_runtime.engine import trial
from qwen_runtime.prepare.generation import make_requests
from recommended import tiny as tiny
from schemas import RUINOUS_CONSTRAINTS, RUINOUS_TEMPLATES, SCHEMA
from scripted import script
from templates import model_with

# Each case must be refused before the process has had 5 more seconds or 300 more MB.
CAPPED = """
import dataclasses, json, math, resource, sys, time, psutil, qwen_runtime.loaded as loaded
from qwen_runtime import InputError, Model
read = loaded.read_metadata
for case in json.load(sys.stdin):
    loaded.read_metadata = lambda path: dataclasses.replace(read(path), **case.pop("metadata", {}))
    model = Model(sys.argv[1], threads=1)
    model.generate([1], max_new_tokens=1)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 300 * 2**20, -1))
    resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(time.process_time()) + 5, -1))
    try:
        print("served", model.generate(case.pop("prompt", "hi"), max_new_tokens=1, **case).token_ids, flush=True)
    except InputError as error:
        print(error, flush=True)
"""
RUINOUS = [
    *RUINOUS_CONSTRAINTS,
    ({"prompt": "word " * 400_000}, "no room to answer"),
    ({"prompt": [{"role": "user", "content": ""}] * 9000}, "limit is 8192"),
    *[({"metadata": {"chat_template": source}}, words) for source, words in RUINOUS_TEMPLATES],
]


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_ruinous_requests_are_refused_under_a_cap_on_time_and_memory(tiny):
    cases = json.dumps([case for case, _ in RUINOUS])
    done = subprocess.run([sys.executable, "-c", CAPPED, tiny], input=cases, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for (_, words), line in zip(RUINOUS, done.stdout.splitlines(), strict=True):
        assert words in line


def test_an_agent_with_100_tools_is_served(tiny, monkeypatch):
    fields = {f"field{n}": {"type": "string", "description": "What it is for. " * 20} for n in range(10)}
    schema = SCHEMA | {"properties": SCHEMA["properties"] | fields}
    tools = [{"name": f"tool{n}", "parameters": schema, "strict": True} for n in range(100)]
    model = model_with(monkeypatch, tiny, chat_template="{{ tools | tojson | length }}")
    script(model, ['<tool_call>\n{"name": "tool99", "arguments": {"city": "Paris", "days": 1}}\n</tool_call>'])
    assert model.generate("hi", tools=tools, tool_choice="required").tool_calls[0].name == "tool99"


def test_a_schema_is_compiled_once_for_all_choices_and_later_requests(tiny, monkeypatch):
    tried, faults_of = [], trial.faults_of
    monkeypatch.setattr(trial, "faults_of", lambda grammars: tried.append(grammars) or faults_of(grammars))
    loaded = Model(tiny)._loaded
    for _ in range(2):
        assert len(make_requests(loaded, "hi", {"json_schema": SCHEMA}, 8)) == 8
    assert len(tried) == loaded.grammars._compiled.cache_info().misses == 1


@pytest.mark.parametrize("mishap", ["time.sleep(60)", "os.kill(os.getpid(), 9)"], ids=["stalls", "is killed"])
def test_a_trial_that_does_not_finish_is_not_held_against_the_grammar(model, monkeypatch, tmp_path, mishap):
    (child := tmp_path / "child.py").write_text(f"import os, time; print('<ready>', flush=True); {mishap}")
    with monkeypatch.context() as patch:
        patch.setattr(trial, "__file__", str(child))
        patch.setattr(trial, "_WAIT", 0.5)
        with pytest.raises(InputError, match="try again"):
            model.generate("hi", regex="yes|no")
    assert model.generate("hi", regex="yes|no").text in ("yes", "no")


@pytest.mark.parametrize(
    ("limit", "value", "excess"), [("MAX_SECONDS", 0.2, "while True: pass"), ("MAX_BYTES", 2**26, "x = b'a' * 2**27")]
)
def test_where_the_system_holds_no_limits_the_parent_does(monkeypatch, tmp_path, limit, value, excess):
    (child := tmp_path / "child.py").write_text(f"import time\nprint('<ready>', flush=True)\n{excess}\ntime.sleep(60)")
    monkeypatch.setattr(trial, "_SYSTEM_HOLDS_LIMITS", False)
    assert trial.faults_of(['start: "yes"']) == [""]
    monkeypatch.setattr(trial, "__file__", str(child))
    monkeypatch.setattr(trial, limit, value)
    assert trial.faults_of(['start: "yes"']) == [trial.TOO_COSTLY]


def test_with_no_interpreter_to_start_constraints_still_work(model, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/opt/app/launcher")
    assert model.generate("hi", regex="yes").text == "yes"
