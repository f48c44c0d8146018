"""What happens to one request, or to what guesses for it, is told truly and touches no other."""

import json
import threading

import pytest

from checkpoints import some_ids
from qwen_runtime import Model, QwenOnnxError
from qwen_runtime.parts.tower import Tower
from qwen_runtime.runners.base import Adapter
from recommended import tiny as tiny
from scripted import engine_of, finish, script, start
from seeing import picture, user

GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 8}


def test_a_stream_that_is_closed_early_is_cancelled_though_another_request_finished_it(model):
    script(model, ["The end."])
    stream = model.stream("hi")
    assert next(stream) == "T"
    model.generate("another")
    stream.close()
    assert (stream.result.text, stream.result.finish_reason) == ("T", "cancelled")


def test_a_stop_string_may_hold_a_special_token(model):
    script(model, ["Yes.\n<|im_start|>user\nMore?"])
    result = model.generate("hi", stop=["<|im_start|>user"])
    assert (result.text, result.finish_reason, len(result.token_ids)) == ("Yes.\n", "stop", 10)


@pytest.mark.parametrize("name", ["Items", "Length"])
def test_a_count_in_a_schema_may_be_written_as_a_float(model, name):
    kind = {"type": "array", "items": {"const": 1}} if name == "Items" else {"type": "string", "pattern": "^a*$"}
    schema = {"anyOf": [kind | {f"min{name}": 12.0, f"max{name}": 12.0}]}
    assert len(json.loads(model.generate("hi", json_schema=schema).text)) == 12


def test_a_guess_outside_the_vocabulary_changes_nothing(model):
    expected = model.generate(some_ids(9), **GREEDY).token_ids
    engine_of(model)._loop._proposer.propose = lambda works, _: [[expected[1], 5000] for _ in works]
    assert model.generate(some_ids(9), **GREEDY).token_ids == expected


def test_a_tower_that_fails_on_one_image_ends_only_that_request(seeing_export, monkeypatch):
    def fail(*_):
        raise QwenOnnxError("the tower failed")

    model = Model(seeing_export("qwen3_5", "--precision", "int8"))
    expected = model.generate("hi", **GREEDY).token_ids
    monkeypatch.setattr(Tower, "run", fail)
    text, seeing = start(model, "hi", **GREEDY), start(model, [user(picture(64, 64))], **GREEDY)
    assert finish(model, text, seeing) == [expected, []]
    assert str(seeing.error) == "the tower failed"


def test_other_streams_go_on_while_the_tower_runs(seeing_export, monkeypatch):
    """Even one that shares its system prompt."""
    path, may_end, run = seeing_export("qwen3_5", "--precision", "int8"), threading.Event(), Tower.run
    question, options = [user(picture(64, 64))], GREEDY | {"system": "Answer briefly and kindly. " * 3}
    model, expected = Model(path), Model(path).generate(question, **options).token_ids
    monkeypatch.setattr(Tower, "run", lambda *given: may_end.wait(60) and run(*given))
    seeing = start(model, question, **options)
    assert len(model.generate("hi", **options).token_ids) == 8 and seeing.finish_reason is None
    may_end.set()
    assert finish(model, seeing) == [expected]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_other_streams_go_on_while_the_disk_is_read(export_of, tmp_path, monkeypatch, family):
    path, prompt = export_of(family, "--precision", "int8"), some_ids(400)
    expected = Model(path, cache_dir=tmp_path).generate(prompt, **GREEDY).token_ids
    monkeypatch.setattr("qwen_runtime.cache.disk._LOADING_SECONDS", 0)  # as if each file took that long
    model = Model(path, cache_dir=tmp_path)
    restored = start(model, prompt, **GREEDY)
    assert len(model.generate([1, 2], **GREEDY).token_ids) == 8 and not restored.generated
    assert finish(model, restored) == [expected] and restored.cached_tokens >= 384


def test_a_span_that_makes_a_step_fail_ends_only_its_request(model):
    expected, runner = model.generate([1, 2], **GREEDY).token_ids, engine_of(model).runner
    forward = runner.forward

    def fail_on_an_adapter(spans):
        if any(span.adapter for span in spans):
            raise QwenOnnxError("the adapter failed")
        return forward(spans)

    runner.forward, good, bad = fail_on_an_adapter, start(model, [1, 2], **GREEDY), start(model, [3, 4], **GREEDY)
    bad.adapter = Adapter(0, b"it")
    assert finish(model, good, bad) == [expected, []]
    assert str(bad.error) == "the adapter failed"
