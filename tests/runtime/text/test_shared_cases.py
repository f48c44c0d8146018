import json

import pytest

from qwen_runtime import InputError
from qwen_runtime.for_export import style_entry
from qwen_runtime.format.modelfile import read_metadata
from shared_cases import kind_of, metadata_of, outcome, read


@pytest.mark.parametrize("name", ["prompts", "images", "replies", "arguments"])
def test_cases_give_their_results(name):
    for case in read(name):
        assert json.dumps(outcome(case)) == json.dumps(case["gives"]), case


def test_refusals_name_their_cause():
    for case in read("refusals"):
        with pytest.raises(InputError) as refusal:
            outcome(case)
        assert case["error"] in str(refusal.value)
        assert kind_of(refusal.value) == case.get("kind", "bad_request")


def test_the_styles_are_those_that_an_export_would_store(tiny):
    assert all(style_entry(metadata_of(name)) == entries["style"] for name, entries in read("templates").items())
    assert read_metadata(tiny).style == {"takes_tools": True, "calls": "json", "call_forms": [None, None]}
