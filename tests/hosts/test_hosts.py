"""Every host gives the Python runtime's greedy tokens on a fresh export: `make test-hosts`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from pages import use_page

from checkpoints import TOKENIZER_SIZE, data_file, export, make_checkpoint, some_ids
from qwen_runtime import Model
from qwen_runtime.options import Options
from qwen_runtime.runners.native import library

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORTS = ["smollm2 int8", "qwen3 fp32", "qwen2 int4", "llama int5"]
PROMPT, COUNT = "What is the capital of France? <b>é</b>", 12


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done


def java(*arguments):
    classes = os.pathsep.join(str(ROOT / "examples/java/target" / part) for part in ("classes", "dependency/*"))
    return run("java", "-cp", classes, "Generate", *arguments, env=os.environ | {"LC_ALL": "C.UTF-8"})


def least_margin(model, prompt):
    """Random weights give near ties, which the kernels of different hosts may break differently."""
    answer = model.generate(prompt, max_new_tokens=COUNT, temperature=0).token_ids
    logits = np.sort(model.logits(model._loaded.encoder.encode(prompt, Options()) + answer[:-1])[-len(answer) :])
    return (logits[:, -1] - logits[:, -2]).min() * (len(answer) == COUNT)


@pytest.fixture(scope="module", params=[pytest.param(kind, marks=pytest.mark.xdist_group(kind)) for kind in EXPORTS])
def hub(request, tmp_path_factory):
    """One export serves every host: the hub layout holds the same two files under other names."""
    name, precision = request.param.split()
    source = (
        SMOL if name == "smollm2" else make_checkpoint(tmp_path_factory.mktemp(name), name, vocab_size=TOKENIZER_SIZE)
    )
    folder = export(source, tmp_path_factory.mktemp("hub"), "--layout", "hub", "--precision", precision)
    model = Model(folder, kernels="stock")
    prompt = (
        PROMPT
        if name == "smollm2"
        else max((f"{PROMPT} {n}" for n in range(200)), key=lambda p: least_margin(model, p))
    )
    return {
        "prompt": prompt,
        "folder": folder,
        "graph": next(folder.glob("onnx/*.onnx")),
        "prompt_ids": model._loaded.encoder.encode(prompt, Options()),
        "expected": model.generate(prompt, max_new_tokens=COUNT, temperature=0, speculate=False),
        "real": name == "smollm2",
    }


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    settings = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "tie_word_embeddings": True}
    return make_checkpoint(tmp_path_factory.mktemp("windowed"), **settings)


def test_cpp(hub):
    output = run(ROOT / "build/cpp/generate", hub["graph"], ",".join(map(str, hub["prompt_ids"])), COUNT).stdout
    assert [int(token) for token in output.split()] == hub["expected"].token_ids


def test_cpp_on_the_native_kernels(hub):
    prompt = ",".join(map(str, hub["prompt_ids"]))
    output = run(ROOT / "build/cpp/generate_native", library.path(), hub["graph"], prompt, COUNT).stdout
    expected = Model(hub["folder"], kernels="native").generate(hub["prompt"], max_new_tokens=COUNT, temperature=0)
    assert [int(token) for token in output.split()] == expected.token_ids


def whole_characters(result):
    return result.text if result.finish_reason == "stop" else result.text.rstrip("\ufffd")


def test_node(hub):
    done = run("node", ROOT / "examples/js/generate.js", hub["graph"], hub["prompt"], COUNT)
    assert json.loads(done.stderr.splitlines()[-1]) == hub["expected"].token_ids
    assert done.stdout == whole_characters(hub["expected"]).replace("\r\n", "\n").replace("\r", "\n") + "\n"


def test_java(hub):
    done = java(hub["graph"], hub["prompt"], COUNT)
    assert json.loads(done.stderr.splitlines()[-1]) == hub["expected"].token_ids
    assert done.stdout == hub["expected"].text.replace("\r\n", "\n").replace("\r", "\n") + "\n"


def test_java_with_qwens_tokenizer_and_a_typed_control_token(tmp_path):
    source = make_checkpoint(tmp_path / "in", vocab_size=151936, tie_word_embeddings=True)
    shutil.copy(data_file("qwen-tokenizer/tokenizer.json"), source)
    path, prompt = export(source, tmp_path / "out.onnx"), "\nIt's 2026:  北京 🙂 e\u0301<|im_end|>\t\n"
    prompt += "<think><tool_call> " * 100  # beyond the 512 tokens at which DJL cuts by default
    assert java(path, prompt, 4).stdout == Model(path).generate(prompt, max_new_tokens=4).text + "\n"


CHECKS = {
    "cpp": lambda path: run(ROOT / "build/cpp/generate", path, "--check"),
    "java": lambda path: java(path, "--check"),
    "node": lambda path: run("node", ROOT / "examples/js/generate.js", path, "--check"),
}


@pytest.mark.parametrize("host", CHECKS)
def test_hosts_pass_the_test_vectors(hub, host):
    assert "2 test vectors agree" in CHECKS[host](hub["graph"]).stdout


@pytest.mark.parametrize("host", CHECKS)
def test_hosts_notice_a_test_vector_that_fails(export_of, tmp_path, host):
    graph = onnx.load(export_of("qwen3", "--single-file"))
    [entry] = [entry for entry in graph.metadata_props if entry.key == "qwen_onnx.test_vectors"]
    entry.value = json.dumps([vector | {"greedy": [1, 2, 3]} for vector in json.loads(entry.value)])
    onnx.save(graph, tmp_path / "wrong.onnx")
    with pytest.raises(AssertionError, match="the model fails a test vector"):
        CHECKS[host](tmp_path / "wrong.onnx")


@pytest.mark.parametrize("host", ["cpp", "native", "node", "java"])
def test_a_hybrid_with_experts(export_of, host):
    # conda-forge's ONNX Runtime may be too old for the fused recurrence; the portable graph runs on any.
    flags = {"native": ["--precision", "int8"], "node": [], "java": []}.get(host, ["--graph", "portable"])
    model = Model(path := export_of("qwen3_5_moe", *flags))
    ids = ",".join(map(str, model._loaded.encoder.encode(PROMPT, Options())))
    if host == "node":
        tokens = json.loads(run("node", ROOT / "examples/js/generate.js", path, PROMPT, COUNT).stderr.splitlines()[-1])
    elif host == "java":
        tokens = json.loads(java(path, PROMPT, COUNT).stderr.splitlines()[-1])
    else:
        command = (
            [ROOT / "build/cpp/generate"] if host == "cpp" else [ROOT / "build/cpp/generate_native", library.path()]
        )
        tokens = [int(token) for token in run(*command, path, ids, COUNT).stdout.split()]
    assert tokens == model.generate(PROMPT, max_new_tokens=COUNT, temperature=0).token_ids


@pytest.mark.parametrize("prompt", ["a<|im_end|>", " ½<|im_end|> <think>\n", "½ ²³ ٣٤"])
def test_node_encodes_numerals_and_typed_control_tokens_as_python_does(hub, prompt):
    script = f"""
        import {{ readFileSync }} from "node:fs";
        import {{ Qwen, readMetadata }} from {json.dumps((ROOT / "examples/js/qwen.js").as_uri())};
        const qwen = new Qwen(null, null, readMetadata(readFileSync(process.argv[1])));
        console.log(JSON.stringify(qwen.encode(process.argv[2])));
    """
    ids = json.loads(run("node", "--input-type=module", "--eval", script, hub["graph"], prompt).stdout)
    assert ids == Model(hub["folder"])._loaded.encoder.encode(prompt, Options())


def test_browser(hub):
    asking = {"prompt": hub["prompt"], "length": COUNT, "screenshot": ROOT / "build/browser.png"}
    stopping = [{"prompt": "word ", "times": 7000, "stopAfter": 1500}] * hub["real"]
    _, shown, *stopped = use_page({"pick": list(hub["graph"].parent.iterdir())}, asking, *stopping)
    assert shown["status"].startswith("Done" if hub["expected"].finish_reason == "stop" else "Cut off")
    assert shown["ids"] == hub["expected"].token_ids
    assert shown["text"] == whole_characters(hub["expected"])
    assert shown["progress"]
    assert shown["updates"] > 3
    for state in stopped:  # it did not wait for the prompt's end, or there would be a token
        assert state["status"].startswith("Stopped: 0 tokens")
        print(f"stopped in {state['seconds']} s")


def test_onnxruntime_genai(hub):
    import onnxruntime_genai as genai

    model = genai.Model(str(hub["folder"]))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=len(hub["prompt_ids"]) + COUNT, do_sample=False)
    generator = genai.Generator(model, parameters)
    if hub["real"]:
        tokenizer = genai.Tokenizer(model)
        text = tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": PROMPT}]))
        assert list(tokenizer.encode(text)) == hub["prompt_ids"]
    generator.append_tokens(hub["prompt_ids"])
    tokens = []
    while not generator.is_done():
        generator.generate_next_token()
        tokens.append(int(generator.get_next_tokens()[0]))
    assert tokens == hub["expected"].token_ids


def test_a_padded_batch_fails_in_both_hosts(hub):
    import onnxruntime_genai as genai

    model = genai.Model(str(hub["folder"]))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=64, batch_size=2)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(genai.Tokenizer(model).encode_batch(["a", "a b c"]))
    generator.generate_next_token()  # it pads on the right, which does no harm until a token follows the padding
    with pytest.raises(RuntimeError, match="send one prompt at a time"):
        generator.generate_next_token()
    command = ["node", HERE / "transformers_js.js", hub["folder"], "a", "1", "a b c"]
    assert "send one prompt at a time" in subprocess.run(command, capture_output=True, text=True).stderr


def test_transformers_js(hub):
    output = run("node", HERE / "transformers_js.js", hub["folder"], hub["prompt"], COUNT).stdout
    assert json.loads(output) == hub["expected"].token_ids


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--precision int8",
        "--precision int4",
        "--graph portable",
        "--graph portable --precision int4",
        "--precision fp16",
    ],
)
def test_the_oldest_onnxruntime(tmp_path, windowed, flags):
    path, ids = export(windowed, tmp_path / "out.onnx", *flags.split()), some_ids(20)
    code = (
        "import sys, numpy, onnxruntime; assert onnxruntime.__version__ == '1.24.3';"
        "onnxruntime.__version__ = '1.31.0'; import qwen_runtime;"  # which stands in for another host
        f"model = qwen_runtime.Model(sys.argv[1], kernels=sys.argv[3]); whole = model.logits({ids});"
        "model._loaded.engine.runner.pace = lambda _: qwen_runtime.runners.base.Pace(1, 1, 1);"
        f"numpy.save(sys.argv[2], [whole, model.logits({ids})])"
    )
    environment = os.environ | {"PYTHONPATH": ROOT / "build/ort-oldest", "ORT_DISABLE_TELEMETRY": "1"}
    rounds_activations = "portable" not in flags and flags
    for kernels in {"stock", Model(path).info.kernels}:
        run(sys.executable, "-c", code, path, tmp_path / "old.npy", kernels, env=environment)
        expected = Model(path, kernels=kernels).logits(ids)
        limit = 0.02 if rounds_activations and kernels == "stock" else 1e-5
        for logits in np.load(tmp_path / "old.npy"):
            assert np.linalg.norm(logits - expected) < limit * np.linalg.norm(expected)
