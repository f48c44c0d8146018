"""Adapters that load at run time, against transformers on weights merged by hand."""

import functools
import json
import shutil

import numpy as np
import openai
import pytest
import torch
from safetensors.torch import load_file

from adapters import ALPHA, RANK, make_adapter
from checkpoints import TOKENIZER_SIZE, assert_close, edit_tensors, export, some_ids, transformers_logits
from qwen_export import convert_adapter
from qwen_export.cli import main
from qwen_runtime import InputError, Model
from qwen_runtime.cli import generate
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.parts.adapters import load_adapters
from qwen_runtime.runners.base import Kind, Span
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native.runner import NativeRunner
from scripted import finish, spy_on_steps, start
from servers import in_process

INT8 = ("--precision", "int8")
GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 12}
IDS = some_ids(40)


def merged_logits(adapter, base, folder):
    def merge(tensors):
        factors = load_file(adapter / "adapter_model.safetensors")
        for name, up in factors.items():
            if "lora_B" in name:
                own = name.removeprefix("base_model.model.").replace("lora_B.", "")
                tensors[own] += ALPHA / RANK * up @ factors[name.replace("lora_B", "lora_A")]

    edit_tensors(shutil.copytree(base, folder), merge)
    return transformers_logits(folder, IDS)


@pytest.fixture(scope="module")
def path(export_of):
    return export_of("qwen3", *INT8)


@pytest.fixture(scope="module")
def files(path, checkpoint_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    sources = {
        name: make_adapter(folder / name, checkpoint_of("qwen3"), seed, only)
        for seed, (name, only) in enumerate([("a", "proj"), ("b", "v_proj")])
    }
    return {name: export(source, folder / f"{name}.adapter", "--for", path) for name, source in sources.items()}


@pytest.mark.parametrize(
    ("family", "only"), [("qwen3", "proj"), ("qwen2", "1.self_attn.v"), ("qwen3_5", "proj"), ("qwen3_next", "proj")]
)
def test_it_is_the_merged_model(export_of, checkpoint_of, tmp_path, family, only):
    path, base = export_of(family, *INT8), checkpoint_of(family)
    source = make_adapter(tmp_path / "source", base, only=only)
    file = export(source, tmp_path / "out.adapter", "--for", path)
    pool, adapters = load_adapters({"it": file}, path, read_metadata(path))
    runner = NativeRunner(path, read_metadata(path), Loading(cache_type="fp32", exact=True, adapter_pool=pool))
    place = runner.cache.place(runner.cache.open(IDS, len(IDS)))

    def error(adapter, expected):
        logits = runner.session.run([Span(Kind.PROMPT, place, IDS, len(IDS), adapter=adapter)])[0]
        return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))

    merged, rounding = merged_logits(source, base, tmp_path / "merged"), error(None, transformers_logits(base, IDS))
    assert error(adapters["it"], merged) < 1.5 * rounding < 0.25 * error(None, merged)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_next"])
def test_on_a_plain_export_it_loses_nothing(export_of, checkpoint_of, tmp_path, family):
    path, base = export_of(family), checkpoint_of(family)
    source = make_adapter(tmp_path / "source", base)
    model = Model(path, adapters={"it": export(source, tmp_path / "out.adapter", "--for", path)})
    merged = torch.from_numpy(merged_logits(source, base, tmp_path / "merged"))[:, :TOKENIZER_SIZE].log_softmax(-1)
    scores = model.score(IDS[:-1], [[token] for token in range(256)], adapter="it")
    assert_close(scores, merged[-2, :256])


def test_requests_share_a_step_and_never_a_cache(path, files, tmp_path):
    solo = functools.cache(lambda name: Model(path, adapters=files).generate(IDS, adapter=name, **GREEDY).token_ids)
    model, names = Model(path, adapters=files, cache_dir=tmp_path), ["a", None, "b", "a"]
    steps, requests = spy_on_steps(model), [start(model, IDS, adapter=name, **GREEDY) for name in names]
    assert finish(model, *requests) == [solo(name) for name in names]
    assert len({tuple(solo(name)) for name in names}) == 3
    assert max(step.spans for step in steps) == 4
    assert [request.cached_tokens for request in requests] == [0, 0, 0, 39]
    assert solo(None) == Model(path).generate(IDS, **GREEDY).token_ids
    swapped = Model(path, adapters={"a": files["b"]}, cache_dir=tmp_path)  # the disk knows them by their weights
    result = swapped.generate(IDS, adapter="a", **GREEDY)
    assert (result.token_ids, result.cached_tokens) == (solo("b"), 32)
    assert model.score(IDS, [solo("a")], adapter="a")[0] > model.score(IDS, [solo("a")])[0]


def test_the_server_picks_one_by_the_model_field(path, files, tiny):
    model, asked = Model(path, adapters=files), {"prompt": IDS, "max_tokens": 12, "temperature": 0, "logprobs": 0}
    with in_process([tiny, path], model_name=["other", "base"], adapters=files, alias="gpt-*=b") as server:
        assert [card.id for card in server.client.models.list()] == ["other", "base", "a", "b"]
        for name, adapter in [("base", None), ("a", "a"), ("gpt-9", "b")]:
            [choice] = server.client.completions.create(model=name, **asked, extra_body={"ignore_eos": True}).choices
            assert choice.logprobs.token_logprobs == model.generate(IDS, adapter=adapter, logprobs=0, **GREEDY).logprobs
        [choice] = server.client.completions.create(model="a", **asked | {"max_tokens": 0}, echo=True).choices
        assert sum(choice.logprobs.token_logprobs[1:]) == pytest.approx(model.score(IDS[:1], [IDS[1:]], adapter="a")[0])
    with in_process(path, adapters=files) as server, pytest.raises(openai.NotFoundError, match="'a', 'b'"):
        server.client.completions.create(model="A", **asked)


def test_the_command_takes_its_only_adapter_and_a_batch_names_them(path, files, tmp_path, capsys):
    model, flags = (
        Model(path, adapters=files),
        [str(path), "--temperature", "0", "--max-new-tokens", "12", "--ignore-eos"],
    )
    expected = {name: model.generate("Hi", adapter=name, **GREEDY).token_ids for name in (None, "a", "b")}
    assert generate.main([*flags, "--adapter", f"x={files['a']}", "--prompt", "Hi", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected["a"]
    (tmp_path / "in").write_text("".join(json.dumps({"prompt": "Hi", "adapter": name}) + "\n" for name in expected))
    flags += ["--adapter", str(files["a"]), "--adapter", str(files["b"])]
    assert generate.main([*flags, "--batch", str(tmp_path / "in")]) == 0
    assert [json.loads(line)["token_ids"] for line in capsys.readouterr().out.splitlines()] == list(expected.values())
    assert generate.main([*flags, "--prompt", "Hi"]) == 2


def test_the_runtime_refuses_by_name(path, files, export_of, tmp_path):
    with pytest.raises(InputError, match="there is no adapter 'c'; this model has 'a', 'b'"):
        Model(path, adapters=files).generate("Hi", adapter="c")
    with pytest.raises(InputError, match=r"a\.adapter: was made for another export"):
        Model(export_of("llama", *INT8), adapters=files)
    with pytest.raises(InputError, match="adapters can run only on the native kernels"):
        Model(path, adapters=files, kernels="stock")
    with pytest.raises(InputError, match="not a converted adapter"):
        Model(path, adapters={"a": files["a"].with_suffix("")})
    whole = files["a"].read_bytes()
    for damaged in (whole[:-1], whole[:40], whole[:-1] + bytes([whole[-1] ^ 1])):
        (tmp_path / "bad.adapter").write_bytes(damaged)
        with pytest.raises(InputError, match="damaged or cut short"):
            Model(path, adapters={"a": tmp_path / "bad.adapter"})


def test_the_converter_refuses_by_name(path, export_of, checkpoint, checkpoint_of, tmp_path, capsys, monkeypatch):
    def refusal(source, base, *flags):
        assert main([str(source), str(tmp_path / "out.adapter"), "--for", str(base), *flags])
        assert not (tmp_path / "out.adapter").exists()
        return capsys.readouterr().err

    good = make_adapter(tmp_path / "good", checkpoint_of("qwen3"))
    assert "can only be merged" in refusal(make_adapter(tmp_path / "head", checkpoint, only="lm_head"), path)
    assert "only on the native kernels" in refusal(good, export_of("qwen3", "--graph", "portable"))
    assert "is no adapter" in refusal(checkpoint, path)
    assert "--precision cannot go with --for" in refusal(good, path, *INT8)
    assert "their shapes differ" in refusal(good, export_of("qwen3_5", *INT8))
    edit_tensors(checkpoint, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].neg_() is None)
    assert "was not exported from the adapter's base" in refusal(make_adapter(tmp_path / "other", checkpoint), path)
    rotate = convert_adapter.rotate_factors
    monkeypatch.setattr(
        convert_adapter, "rotate_factors", lambda name, *rest: rest[:2] if name == "down" else rotate(name, *rest)
    )
    assert "the change to down of layer 0 is off" in refusal(good, path)
