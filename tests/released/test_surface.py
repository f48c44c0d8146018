"""Every name that a release offered. These lists only grow."""

import base64
import dataclasses
import inspect
import json
import re
import subprocess

import onnx
import onnxruntime
import pytest

import qwen_runtime
from qwen_runtime import Delta, GenerateOptions, Info, InputError, Model, QwenOnnxError, Result, ToolCall
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.server.ray_serve import build
from servers import serve

LOADING = "--help --device --threads --cuda-graph --no-cuda-graph --kernels --cache-type --cache-bytes --version"
FLAGS = {
    "export-onnx": "--help --precision --device --activations --graph --single-file --layout --calibration "
    "--no-calibration --no-verify --verbose -v -h --revision --adapter --task --chat-template --max-kl --version",
    "ort-generate": f"{LOADING} --context --slots --json --prompt --prompt-file --prompt-ids --batch --raw --system "
    "--think --no-think --temperature --top-k --top-p --min-p --repetition-penalty --presence-penalty "
    "--frequency-penalty --seed --max-new-tokens --stop --ignore-eos --json-schema --regex --speculate --no-speculate "
    "--thinking-budget --chat-template --chat-template-kwargs --allow-control-tokens --logit-bias --min-tokens "
    "--stop-token-ids --logprobs",
    "ort-serve": f"{LOADING} --host --port --api-key --model-name --context --slots --max-queue --max-body-bytes "
    "--drain-seconds --chat-template --cors-origin --stall-seconds",
    "ort-bench": f"{LOADING} --depths --new-tokens --runs --context --json",
    "ort-eval": f"{LOADING} --text --reference --windows --window-size --json",
    "ort-info": "--help --json --version",
}
LOADING_CHOICES = {"--device": "cpu cuda", "--kernels": "auto native stock", "--cache-type": "fp32 fp16 int8"}
CHOICES = dict.fromkeys(["ort-generate", "ort-serve", "ort-bench", "ort-eval"], LOADING_CHOICES)
CHOICES["export-onnx"] = {
    "--precision": "fp32 int8 int6 int5 int4 auto fp16 bf16",
    "--task": "generate embed rerank",
    "--activations": "bf16 fp16",
    "--device": "cpu cuda",
    "--graph": "fused portable",
    "--layout": "file hub",
}
EXPORTED = "AsyncStream Delta GenerateOptions Info InputError Model QwenOnnxError Result Stream ToolCall"
# The arguments in their order, with a star before those that are by keyword only.
METHODS = dict.fromkeys(
    ["generate", "stream", "stream_fields", "agenerate", "astream", "astream_fields", "tokenize"], "prompt"
)
METHODS |= {"score": "prompt continuations", "logits": "token_ids", "close": ""}
METHODS |= {"embed": "texts instruction dimensions * prompt_name truncate"}
METHODS |= {"rerank": "query documents instruction * truncate"}
OPTIONS = {"max_new_tokens": 3, "temperature": 0.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "seed": 1, "stop": ["ab"]}
OPTIONS |= {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "ignore_eos": True}
OPTIONS |= {"speculate": False, "raw": False, "system": "Be brief.", "think": False, "regex": "x+"}
OPTIONS |= {"tools": [{"name": "f"}], "tool_choice": "none", "parallel_tool_calls": False, "json_schema": None}
OPTIONS |= {"min_tokens": 1, "logit_bias": {1: -1.0}, "stop_token_ids": [2], "logprobs": 1, "thinking_budget": None}
OPTIONS |= {"continue_final_message": False, "chat_template_kwargs": {}, "allow_control_tokens": False}
FIELDS = {
    Result: "text token_ids prompt_tokens finish_reason prefill_seconds decode_seconds cached_tokens reasoning content "
    "tool_calls logprobs top_logprobs",
    Info: "kernels precision device context cache_type task vocab_size hidden_size threads",
    Delta: "reasoning content tool_call",
    ToolCall: "name arguments",
}
METRICS = "errors_total requests_total tokens_total first_token_seconds_count running waiting put_back cache_bytes"
QUESTION = {"model": "out", "messages": [{"role": "user", "content": "hi"}]}
RESPONSE = {"input": "hi", "max_output_tokens": 16}
BODIES = {"/v1/messages": QUESTION | {"max_tokens": 1}, "/v1/messages/count_tokens": QUESTION}
BODIES |= {"/tokenize": {"prompt": "hi"}, "/detokenize": {"tokens": [1]}}
FACTS = (
    "task precision device graph format_version native_kernels bytes data_file layers hidden_size kv_heads head_dim "
    "vocab_size max_positions recurrent_layers tokenizer chat_template stop_ids sampling origin verification"
)


@pytest.mark.parametrize("command", FLAGS)
def test_flags(commands, command):
    text = subprocess.run([commands / command, "-h"], capture_output=True, text=True, check=True).stdout
    assert set(FLAGS[command].split()) <= set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))
    for flag, choices in CHOICES.get(command, {}).items():
        assert set(choices.split()) <= set(re.search(rf"{flag} \[(.*?)\]", text)[1].split("|"))


def test_the_package_and_its_records():
    assert set(EXPORTED.split()) <= set(qwen_runtime.__all__) & vars(qwen_runtime).keys()
    assert OPTIONS.keys() <= GenerateOptions.__optional_keys__
    assert {"result", "close"} <= set(dir(qwen_runtime.Stream))
    assert {"result", "aclose"} <= set(dir(qwen_runtime.AsyncStream))
    assert {QwenOnnxError, RuntimeError, ValueError} <= set(InputError.__mro__)
    for record, names in FIELDS.items():
        assert [item.name for item in dataclasses.fields(record)][: len(names.split())] == names.split()


@pytest.mark.parametrize("method", METHODS)
def test_a_methods_arguments(method):
    in_order, _, by_keyword = (part.split() for part in METHODS[method].partition("*"))
    signature = inspect.signature(getattr(Model, method))
    signature.bind("self", *in_order, **dict.fromkeys(by_keyword))
    assert list(signature.parameters)[1 : 1 + len(in_order)] == in_order
    assert set(by_keyword) <= signature.parameters.keys()


def test_model_arguments_methods_and_options(tiny):
    defaults = {"threads": None, "device": None, "context": None, "slots": 8, "cuda_graph": True}
    defaults |= {"kernels": "auto", "cache_type": None, "cache_bytes": None}
    assert defaults.items() <= {name: p.default for name, p in inspect.signature(Model).parameters.items()}.items()
    model = Model(path=str(tiny), threads=1, device="cpu", context=64, slots=2, cuda_graph=False)
    assert model.generate(prompt="hi", **OPTIONS).text == "".join(model.stream(prompt="hi", **OPTIONS)) == "xxx"
    assert "".join(delta.content for delta in model.stream_fields(prompt="hi", **OPTIONS)) == "xxx"
    assert model.logits(token_ids=[1, 2]).shape == (2, 320)
    with model as entered:
        assert isinstance(entered.info, Info)


def test_graph_inputs_and_outputs(tiny):
    session = onnxruntime.InferenceSession(tiny)
    cache = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    inputs = ["input_ids", "attention_mask", "num_logits_to_keep", *(f"past_key_values.{name}" for name in cache)]
    assert [value.name for value in session.get_inputs()] == inputs
    assert [value.name for value in session.get_outputs()] == ["logits", *(f"present.{name}" for name in cache)]


@pytest.mark.parametrize(("family", "more"), [("qwen3", {}), ("qwen3_5", {"states": "FLOAT", "state_table": "INT32"})])
def test_native_graph_inputs_and_outputs(export_of, family, more):
    def types(values):
        return {value.name: onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type) for value in values}

    encoded = read_metadata(export_of(family, "--precision", "int8")).native_graph
    graph = onnx.load_from_string(base64.b64decode(encoded)).graph
    inputs = {"weights": "UINT8", "input_ids": "INT64", "spans": "INT32", "page_table": "INT32", "cache": "UINT8"}
    outputs = {"logits": "FLOAT", "shortlist_ids": "INT32", "shortlist_logits": "FLOAT", "shortlist_bound": "FLOAT"}
    assert types(graph.input) == inputs | more
    assert list(types(graph.output).items())[: len(outputs)] == list(outputs.items())


def test_info_facts(commands, tiny):
    facts = json.loads(subprocess.run([commands / "ort-info", tiny, "--json"], capture_output=True, check=True).stdout)
    assert set(FACTS.split()) <= facts.keys()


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
        stored = "/v1/responses/" + server.http.post("/v1/responses", json=RESPONSE).json()["id"]
        assert server.http.get(stored).status_code == server.http.delete(stored).status_code == 200
        for route, body in BODIES.items():
            assert server.http.post(route, json=body).status_code == 200, route
        for route in ("/v1/models", "/v1/models/out", "/health", "/tokenizer_info"):
            assert server.http.get(route).status_code == 200
        names = set(re.findall(r"^qwen_onnx_(\w+)", server.http.get("/metrics").text, re.MULTILINE))
        assert set(METRICS.split()) <= names


def test_retrieval_routes(format2):
    with serve(format2 / "embedder.onnx", format2 / "reranker.onnx") as server:
        assert server.http.post("/v1/embeddings", json={"model": "embedder", "input": "hi"}).status_code == 200
        for route in ("/v1/rerank", "/v2/rerank", "/rerank"):
            body = {"model": "reranker", "query": "hi", "documents": ["a"]}
            assert server.http.post(route, json=body).status_code == 200, route


def test_the_builder_that_ray_configs_name(tiny):
    arguments = {"model": str(tiny), "model_name": "m", "device": "cpu", "threads": 1, "cuda_graph": False}
    arguments |= {"context": 64, "slots": 1, "max_queue": 1, "max_body_bytes": 999, "api_key": "k"}
    arguments |= {"kernels": "auto", "cache_type": None, "cache_bytes": None, "stall_seconds": 9}
    arguments |= {"cors_origin": "*", "chat_template": None}
    assert build(arguments)._bound_deployment.name == "qwen-onnx"
