"""Each packed binding against the Python runtime, on SmolLM2: `make test-bindings`."""

import itertools
import json
import re
import zipfile

import projects
import pytest
from projects import PACKED, ROOT, run_as_shipped

from adapters import make_adapter
from checkpoints import export
from qwen_runtime import Model
from seeing import data_url, picture, saved

SOURCES = {
    "csharp": ("Chat.cs", "Drive.cs"),
    "go": ("chat.go", "drive.go"),
    "java": ("Chat.java", "Drive.java"),
    "node": ("chat.js", "drive.js"),
}
QUESTION = [{"role": "user", "content": 'Is "café" French? Say yes or no. 北京 🙂'}]
CITY = {"type": "object", "properties": {"cityName": {"const": "北京"}, "days": {"const": 3}}}
TOOL = {"name": "weather", "parameters": CITY | {"required": ["cityName", "days"], "additionalProperties": False}}
REASONED = {"type": "object", "properties": {"reasons": {"const": 1}, "answer": {"const": 2}}}
REASONED |= {"required": ["answer", "reasons"], "additionalProperties": False}
ENDLESS = {"prompt": "Count.", "ignore_eos": True, "max_new_tokens": 8000}
LONG_CHAT = [{"role": "user", "content": "word " * 9000}, {"role": "assistant", "content": "Yes."}, *QUESTION]
PICTURED = [{"role": "user", "content": [{"image": data_url(saved(picture(70, 130)))}, "What is this?"]}]
REQUESTS = {
    "chat": {"messages": QUESTION, "max_new_tokens": 8, "temperature": 0, "logprobs": 2},
    "unicode": {"prompt": "é 北京 🙂 \0 <|im_end|>", "regex": "<think>ü</think>é北京🙂", "temperature": 0},
    "tool": {"prompt": "Weather?", "tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
    "ordered": {"prompt": "Hi", "json_schema": REASONED},
    "unknown": {"prompt": "Hi", "größe": 1},
    "overlong": {"messages": LONG_CHAT},
    "shortened": {"messages": LONG_CHAT, "drop_turns": True, "progress": True, "max_new_tokens": 1},
    "pictured": {"messages": PICTURED, "adapter": "mine", "max_new_tokens": 12, "ignore_eos": True},
    "endless": ENDLESS,
    "silent": ENDLESS | {"logit_bias": {"0": 100}},  # a token without text: one wait for an event takes minutes
}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SOURCES])
def language(request):
    return request.param


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    link = tmp_path_factory.mktemp("model") / "modèle 北京"
    link.symlink_to(ROOT / "build/bindings")
    return link / "smollm2.onnx"


@pytest.fixture(scope="session")
def python(path):
    return Model(path, threads=1)


@pytest.fixture(scope="session")
def adapted(seeing_source, seeing_export, tmp_path_factory):
    """A tiny model that sees, and the options that load an adapter on it."""
    base, folder = seeing_export("qwen3_5", "--precision", "int8", "--no-verify"), tmp_path_factory.mktemp("adapter")
    source = make_adapter(folder / "source", seeing_source("qwen3_5"), only="mlp.down_proj")
    adapter = export(source, folder / "mine.adapter", "--for", str(base), "--no-verify")
    return {"seeing": str(base), "adapted": {"adapters": {"mine": str(adapter)}}}


@pytest.fixture(scope="module")
def seen(language, path, adapted, tmp_path_factory):
    folder = tmp_path_factory.mktemp(language)
    command = getattr(projects, language)(ROOT / "tests/bindings" / SOURCES[language][1], folder)
    (folder / "requests.json").write_text(json.dumps(REQUESTS | adapted))
    # Languages differ in how they say that an event lacks a field.
    return json.loads(
        run_as_shipped(*command, path, folder / "requests.json"),
        object_hook=lambda fields: {name: value for name, value in fields.items() if value},
    )


def joined(events, kind):
    return "".join(event.get(kind, "") for event in events)


def test_the_example_chats(language, path, python, tmp_path):
    source = ROOT / "examples/bindings" / SOURCES[language][0]
    said = run_as_shipped(*getattr(projects, language)(source, tmp_path), path, QUESTION[0]["content"])
    assert said == python.generate(QUESTION, max_new_tokens=64).text != ""


def test_the_manual_shows_the_example(language):
    text = (ROOT / "examples/bindings" / SOURCES[language][0]).read_text()
    chat = re.sub(r"(?s)^package main.*?\n\)\n\n", "", text)  # Go's imports
    assert len(chat.splitlines()) <= 15
    assert chat in (ROOT / "docs/guides/bindings.md").read_text()


def test_it_runs_on_the_native_kernels_with_its_options(seen):
    assert (seen["info"]["kernels"], seen["info"]["threads"]) == ("native", 1)


def test_replies_alone_and_together_are_pythons(seen, python):
    expected = python.generate(QUESTION, max_new_tokens=8, temperature=0, logprobs=2)
    assert len(seen["together"]) == 6
    for *pieces, last in [seen["chat"], *seen["together"]]:
        assert len(pieces) > 1 and joined(pieces, "content") == expected.text
        assert (last["token_ids"], last["finish_reason"]) == (expected.token_ids, expected.finish_reason)
        assert last["prompt_tokens"] == expected.prompt_tokens
        for token, logprob, best in zip(last["token_ids"], last["logprobs"], last["top_logprobs"], strict=True):
            assert len(best) == 2 and best[str(token)] == pytest.approx(logprob)
    assert any(events[-1].get("cached_tokens") for events in seen["together"])


def test_text_of_any_script_goes_in_and_comes_out(seen, python):
    assert seen["tokenize"]["token_ids"] == python.tokenize(REQUESTS["unicode"]["prompt"])
    assert (joined(seen["unicode"], "reasoning"), joined(seen["unicode"], "content")) == ("ü", "é北京🙂")


def test_a_tool_call(seen):
    assert seen["tool"][0] == {"tool_call": {"name": "weather", "arguments": {"cityName": "北京", "days": 3}}}


def test_a_schema_keeps_its_order_or_is_refused(language, seen):
    if language not in ("go", "java"):
        pytest.skip("its objects keep their order")
    assert "in their order" in seen["unordered"]
    assert joined(seen["ordered"], "content") == '{"reasons": 1, "answer": 2}'


def test_an_adapter_answers_about_an_image(seen, adapted):
    model = Model(adapted["seeing"], **adapted["adapted"])
    own, base = (model.generate(PICTURED, adapter=name, max_new_tokens=12, ignore_eos=True) for name in ("mine", None))
    assert seen["pictured"][-1]["token_ids"] == own.token_ids != base.token_ids


def test_progress_and_dropped_turns(seen):
    first, *_, last = seen["shortened"]
    assert first["progress"]["total"] == last["prompt_tokens"] and last["dropped_messages"] == 2


def test_errors_keep_their_words_and_kinds(seen):
    kinds = [seen[name][-1]["kind"].replace("_", "").lower() for name in ("unknown", "overlong", "closed")]
    assert kinds == ["badrequest", "contextfull", "cancelled"]
    assert [event["error"] for event in seen["unknown"]] == ["unknown option größe"]
    assert "modèle 北京/smollm2.onnxé" in seen["missing"]


def test_cancelling(seen):
    assert [event.get("finish_reason") for event in seen["cancelled"]] == [None, "cancelled"]
    assert [event["finish_reason"] for event in seen["cancelled_waiting"]] == ["cancelled"]


def test_closing_with_replies_open(seen):
    assert "content" in seen["closed"][0]
    for name in ("closed", "closed_waiting", "after_close"):
        assert "closed" in seen[name][-1]["error"] and seen[name][-1]["kind"].lower() == "cancelled"


@pytest.mark.xdist_group("csharp")
def test_it_lives_beside_microsofts_package(path, tmp_path):
    """NuGet may be out of reach, so this one is made here: Microsoft's own library, in its package's place."""
    (feed := tmp_path / "Microsoft.ML.OnnxRuntime").mkdir()
    about = f"<id>{feed.name}</id><version>1.24.3</version><authors>a</authors><description>a</description>"
    with zipfile.ZipFile(feed / f"{feed.name}.1.24.3.nupkg", "w") as package:
        package.writestr(f"{feed.name}.nuspec", f"<package><metadata>{about}</metadata></package>")
        [library] = ROOT.glob("build/ort-oldest/onnxruntime/capi/libonnxruntime.so.*")
        package.write(library, "runtimes/linux-x64/native/libonnxruntime.so")
    (folder := tmp_path / "app").mkdir()
    command = projects.csharp(ROOT / "tests/bindings/Beside.cs", folder, feed)
    assert re.fullmatch(r"1\.24\.3 .*Paris.* 1\.24\.3", run_as_shipped(*command, path))


def test_a_package_holds_the_notices_of_all_that_is_in_it(language):
    listing = {
        "csharp": ["jar", "-tf", PACKED / "QwenOnnx.0.1.0.nupkg"],
        "go": ["git", "-C", PACKED / "qwenonnx.git", "ls-tree", "-r", "--name-only", "v0.1.0"],
        "java": ["jar", "-tf", *PACKED.glob("**/qwen-onnx-*.jar")],
        "node": ["tar", "-tf", max(PACKED.glob("qwen-onnx-*.tgz"))],
    }
    names = projects.run(*listing[language]).splitlines()
    folders = [name.rpartition("/")[0] for name in names if "qwen_kernels" in name]
    for folder, part in itertools.product(folders, ["", ".crates", ".onnxruntime", ".rust.html", ".webgpu"]):
        assert any(name.startswith(folder) and name.endswith(f"LICENSE{part}") for name in names)
    assert folders
