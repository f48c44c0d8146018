"""What happens to one request, or to what guesses for it, is told truly and touches no other."""

import json

import pytest

from checkpoints import some_ids
from qwen_runtime import Model, QwenOnnxError
from qwen_runtime.backend.tower import Tower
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
