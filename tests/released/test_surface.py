"""Every name that a release offered. These lists only grow."""

import dataclasses
import inspect
import json
import re
import subprocess

import onnxruntime
import pytest

import qwen_runtime
from qwen_runtime import Delta, InputError, Model, QwenOnnxError, Result, ToolCall
from qwen_runtime.server.ray_serve import build
from servers import serve

LOADING = "--help --device --threads --cuda-graph --no-cuda-graph"
FLAGS = {
    "export-onnx": "--help --precision --device --activations --graph --single-file --layout --calibration "
    "--no-calibration --no-verify --verbose -v -h",
    "ort-generate": f"{LOADING} --context --slots --json --prompt --prompt-file --prompt-ids --batch --raw --system "
    "--think --no-think --temperature --top-k --top-p --min-p --repetition-penalty --presence-penalty "
    "--frequency-penalty --seed --max-new-tokens --stop --ignore-eos --json-schema --regex --speculate --no-speculate",
    "ort-serve": f"{LOADING} --host --port --api-key --model-name --context --slots --max-queue --max-body-bytes "
    "--drain-seconds",
    "ort-bench": f"{LOADING} --depths --new-tokens --runs --context --json",
    "ort-eval": f"{LOADING} --text --reference --windows --window-size --json",
}
OPTIONS = {"max_new_tokens": 3, "temperature": 0.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "seed": 1, "stop": ["ab"]}
OPTIONS |= {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "ignore_eos": True}
OPTIONS |= {"speculate": False, "raw": False, "system": "Be brief.", "think": False, "regex": "x+"}
OPTIONS |= {"tools": [{"name": "f"}], "tool_choice": "none", "parallel_tool_calls": False, "json_schema": None}
FIELDS = {
    Result: "text token_ids prompt_tokens finish_reason prefill_seconds decode_seconds cached_tokens reasoning content "
    "tool_calls",
    Delta: "reasoning content tool_call",
    ToolCall: "name arguments",
}
METRICS = "errors_total requests_total tokens_total first_token_seconds_count running waiting"


@pytest.mark.parametrize("command", FLAGS)
def test_flags(commands, command):
    text = subprocess.run([commands / command, "-h"], capture_output=True, text=True, check=True).stdout
    assert set(FLAGS[command].split()) <= set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


def test_the_package_and_its_records():
    assert {"Delta", "InputError", "Model", "QwenOnnxError", "Result", "ToolCall"} <= set(qwen_runtime.__all__)
    assert {QwenOnnxError, RuntimeError, ValueError} <= set(InputError.__mro__)
    for record, names in FIELDS.items():
        assert [item.name for item in dataclasses.fields(record)][: len(names.split())] == names.split()


def test_model_arguments_methods_and_options(tiny):
    defaults = {"threads": None, "device": None, "context": None, "slots": 8, "cuda_graph": True}
    assert defaults.items() <= {name: p.default for name, p in inspect.signature(Model).parameters.items()}.items()
    model = Model(path=str(tiny), threads=1, device="cpu", context=64, slots=2, cuda_graph=False)
    assert model.generate(prompt="hi", **OPTIONS).text == "".join(model.stream(prompt="hi", **OPTIONS)) == "xxx"
    assert "".join(delta.content for delta in model.stream_fields(prompt="hi", **OPTIONS)) == "xxx"
    assert model.logits(token_ids=[1, 2]).shape == (2, 320)


def test_graph_inputs_and_outputs(tiny):
    session = onnxruntime.InferenceSession(tiny)
    cache = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    inputs = ["input_ids", "attention_mask", "num_logits_to_keep", *(f"past_key_values.{name}" for name in cache)]
    assert [value.name for value in session.get_inputs()] == inputs
    assert [value.name for value in session.get_outputs()] == ["logits", *(f"present.{name}" for name in cache)]


def test_bench_figures(commands, tiny):
    command = [commands / "ort-bench", tiny, "--json", "--runs", "1", "--new-tokens", "2", "--depths", "4"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report.keys() >= {"load_seconds", "threads", "first_token_seconds", "peak_memory_bytes", "operators"}
    rates = {"prefill_tokens_per_second", "decode_tokens_per_second"}
    assert report["depths"][0].keys() >= {"depth", "first_token_seconds", "share_in_onnxruntime", *rates}


def test_routes_and_metrics(tiny):
    with serve(tiny) as server:
        chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
        assert server.http.post("/v1/chat/completions", json=chat).status_code == 200
        assert server.http.post("/v1/completions", json={"prompt": "hi"}).status_code == 200
        assert server.http.post("/v1/completions", json={}).status_code == 400
        for route in ("/v1/models", "/v1/models/out", "/health"):
            assert server.http.get(route).status_code == 200
        names = set(re.findall(r"^qwen_onnx_(\w+)", server.http.get("/metrics").text, re.MULTILINE))
        assert set(METRICS.split()) <= names


def test_the_builder_that_ray_configs_name(tiny):
    arguments = {"model": str(tiny), "model_name": "m", "device": "cpu", "threads": 1, "cuda_graph": False}
    arguments |= {"context": 64, "slots": 1, "max_queue": 1, "max_body_bytes": 999, "api_key": "k"}
    assert build(arguments)._bound_deployment.name == "qwen-onnx"
