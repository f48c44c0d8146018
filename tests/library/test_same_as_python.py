"""The library gives what Model gives."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from c_library import Library, RefusalError, assert_same
from checkpoints import data_file, export, make_checkpoint, some_ids
from qwen_runtime import InputError, Model
from qwen_runtime.engine import trial
from retrievers import OWN_PAIR_TEMPLATE
from schemas import SCHEMA, TOOLS
from templates import TEMPLATES

THINKS = TEMPLATES["qwen"].replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
TEXTS = ["The sky<|im_end|> is blue.", "é", "long " * 30]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for name in ("format1", "format2"):
        shutil.unpack_archive(Path(__file__).parent.parent / f"released/{name}.zip", folder / name)
    return folder


@pytest.mark.parametrize("name", ["fp32.onnx", "portable.onnx", "int8.onnx", "int4.onnx", "single.onnx", "hub"])
def test_files_of_format_1(released, name):
    assert_same(Library(released / "format1" / name), Model(released / "format1" / name), "hi")


@pytest.mark.parametrize("name", ["hybrid", "experts", "int5", "single"])
def test_files_of_format_2(released, name, kernels):
    path = released / f"format2/{name}.onnx"
    library, model = Library(path, kernels=kernels), Model(path, kernels=kernels)
    assert dataclasses.asdict(model.info).items() <= library.call("info").items()
    assert_same(library, model, some_ids(250), ignore_eos=True)  # the stock cache grows on the way
    assert_same(library, model, some_ids(600, seed=1))
    with pytest.raises(RefusalError, match="tools need a newer export"):
        library.start("hi", tools=TOOLS)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe"])
def test_a_plain_export_of_bf16_runs_natively(tmp_path, family):
    path = export(make_checkpoint(tmp_path, family, torch.bfloat16), tmp_path / "out.onnx")
    library = Library(path)
    assert (library.call("info")["kernels"], library.call("info")["cache_type"]) == ("native", "fp32")
    assert_same(library, Model(path), some_ids(300), ignore_eos=True)


def test_a_compact_file(seeing_export):
    path = seeing_export("qwen3_5", "--precision", "int5", "--no-calibration", "--compact", "--no-verify")
    assert_same(Library(path), Model(path), some_ids(40))
    with pytest.raises(RefusalError, match="a compact file needs the native kernels"):
        Library(path, kernels="stock")


def test_detokenize(tiny):
    for ids in ([], Model(tiny).tokenize("é 北京"), [200, 258]):
        assert Library(tiny).call("detokenize", token_ids=ids) == {"text": Model(tiny)._loaded.encoder.detokenize(ids)}


def test_options(tiny):
    library, model = Library(tiny), Model(tiny)
    plain = assert_same(library, model, "hi")
    for options in [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.8, "presence_penalty": 1, "frequency_penalty": 0.5},
        {"logit_bias": {"70": 3, str(plain["token_ids"][0]): -100}},
        {"stop_token_ids": plain["token_ids"][3:4]},
        {"stop_token_ids": plain["token_ids"][3:4], "min_tokens": 9},
        {"stop": "<|im_start|>", "logit_bias": {"257": 100}},
        {"stop": "aaa", "logit_bias": {"64": 100}},
        {"raw": True},
        {"regex": "[é-ë]{3}/x"},
        {"json_schema": SCHEMA, "max_new_tokens": 60},
    ]:
        assert assert_same(library, model, "hi", **options)["token_ids"] != plain["token_ids"]
    ours, theirs = (each.generate("hi", logprobs=3, max_new_tokens=4) for each in (library, model))
    np.testing.assert_allclose(ours["logprobs"], theirs.logprobs, atol=1e-5)
    assert [list(map(int, row)) for row in ours["top_logprobs"]] == list(map(list, theirs.top_logprobs))


@pytest.mark.parametrize("cache_type", ["fp32", "int8"])
def test_cache_types(tiny, cache_type):
    assert_same(Library(tiny, cache_type=cache_type), Model(tiny, cache_type=cache_type), some_ids(70))


def test_a_thinking_budget(tiny, changed):
    path = changed(tiny, chat_template=THINKS)
    assert assert_same(Library(path), Model(path), "hi", thinking_budget=4, regex="yes|no")["content"] in ("yes", "no")
    assert assert_same(Library(path), Model(path), "hi", thinking_budget=4)["reasoning"]


@pytest.mark.parametrize("style", ["qwen", "xml", "llama", "described"])
def test_forced_calls(tiny, changed, monkeypatch, style):
    monkeypatch.setattr(trial, "faults_of", lambda grammars: list(map(trial._fault, grammars)))  # with no process each
    path = changed(tiny, chat_template=TEMPLATES.get(style, "{{ messages }}"))
    library, model = Library(path), Model(path)
    kinds = {"s": {"type": "string", "pattern": "^a.$"}, "b": {"type": ["boolean", "null"]}, "e": {"enum": [1, "x"]}}
    for schema in [
        SCHEMA,
        {"properties": kinds, "required": ["b", "s"]},
        {"patternProperties": {"^k$": {"type": "boolean"}}, "required": ["k"]},
        {"anyOf": [{"properties": kinds, "required": ["e"]}, {"properties": {"n": {"type": "null"}}}]},
        {"properties": {"l": {"type": "array", "uniqueItems": True}, "n": {"type": "null"}}, "required": ["l"]},
    ]:
        for strict in {False, "uniqueItems" not in str(schema)}:
            tools = [{"name": "f", "parameters": schema, "strict": strict}]
            assert_same(library, model, "hi", tools=tools, tool_choice="required", max_new_tokens=120)
    assert assert_same(library, model, "hi", tools=TOOLS, tool_choice="hotel", max_new_tokens=200)["tool_calls"]
    assert_same(library, model, "hi", tools=TOOLS, parallel_tool_calls=False)


@pytest.mark.parametrize("template", ["qwen-tokenizer/tokenizer_config.json", "qwen2.5-chat-template.jinja"])
def test_qwens_tokenizer_and_templates(tiny, changed, template):
    source = data_file(template).read_text()
    source = source if template.endswith("jinja") else json.loads(source)["chat_template"]
    tokenizer = data_file("qwen-tokenizer/tokenizer.json").read_text()
    path = changed(tiny, chat_template=source, tokenizer=tokenizer, vocab_size=151936)
    library, model = Library(path), Model(path)
    calls = [{"id": "1", "function": {"name": "weather", "arguments": '{"city": "北京", "days": 2.5e-7}'}}] * 2
    messages = [
        {"role": "user", "content": "It's 2026:  北京 🙂 e\u0301 ½<|im_end|>\t\r\n <tool_response>"},
        {"role": "assistant", "content": "<think>\nhm\n</think>\n\nLooking.", "tool_calls": calls},
        {"role": "tool", "content": "rain</tool_response>"},
        {"role": "assistant", "content": "Rain.", "reasoning_content": "wet"},
        {"role": "user", "content": " " * 100_000 + Path(__file__).read_text()},
    ]
    for count in range(1, 6):
        for options in ({}, {"tools": TOOLS, "think": False, "system": "Be brief."}):
            ids = library.call("tokenize", messages=messages[:count], **options)["token_ids"]
            assert ids == model.tokenize(messages[:count], **options)


def assert_same_readings(path, task, requests):
    for context in (None, 120):
        library, model = Library(path, context=context), Model(path, context=context)
        for request in [each | {"truncate": truncate} for each in requests for truncate in (False, True)]:
            try:
                expected = getattr(model, task)(**request)
            except InputError as error:
                with pytest.raises(RefusalError, match=str(error)[:8]):
                    library.call(task, **request)
            else:
                [found] = library.call(task, **request).values()
                np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"pooling": "mean", "dimensions": 9, "truncation_side": "left", "bos_ids": [257], "prompts": {"query": "Q: "}},
        {"input_format": "flat", "input_template": OWN_PAIR_TEMPLATE},
        {"input_format": "structured", "input_template": "{{ messages[-1].content[0].text }}<|im_end|>"},
    ],
)
def test_embeddings(released, changed, form):
    more = [{}, {"instruction": "Find it", "dimensions": 5}, {"prompt_name": "query"}, {"texts": [some_ids(300)]}]
    path = changed(released / "format2/embedder.onnx", **form)
    assert_same_readings(path, "embed", [{"texts": TEXTS} | each for each in more])
    assert Library(path).call("tokenize", prompt=TEXTS[0])["token_ids"] == Model(path).tokenize(TEXTS[0])


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"input_format": "pair", "separator_ids": [256], "activation": "none"},
        {"input_format": "flat", "input_template": OWN_PAIR_TEMPLATE},
    ],
)
def test_scores(released, changed, form):
    requests = [{"query": query, "documents": TEXTS} for query in ("{document}?", "why " * 20)]
    path = changed(released / "format2/reranker.onnx", **form)
    assert_same_readings(path, "rerank", [*requests, requests[0] | {"instruction": "Judge"}])
