"""The Python API, from prompt to result."""

import subprocess
import sys

import numpy as np
import pytest

from checkpoints import (
    TOKENIZER_SIZE,
    TURN_END,
    assert_close,
    edit_tensors,
    export,
    make_checkpoint,
    some_ids,
    stock_runner,
)
from qwen_runtime import InputError, Model
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.stock.runner import PREFILL_CHUNK
from qwen_runtime.system.machine import usable_cores, usable_memory
from scripted import script, spy_on_steps


def test_a_stream_is_the_result_in_pieces(model):
    options = {"max_new_tokens": 30, "temperature": 1, "seed": 3, "ignore_eos": True}
    pieces = list(model.stream("hi", **options))
    assert len(pieces) > 5
    assert "".join(pieces) == model.generate("hi", **options).text


def test_seeds(model):
    first, again, other = (model.generate("hi", max_new_tokens=20, temperature=1, seed=s).token_ids for s in (1, 1, 2))
    assert first == again != other


def test_stop_ids_and_stop_strings(model):
    script(model, ["one two", TURN_END, "three"])
    result = model.generate("hi")
    assert (result.text, result.finish_reason, result.token_ids[-1]) == ("one two", "stop", TURN_END)
    result = model.generate("hi", stop="e t")
    assert (result.text, result.finish_reason) == ("on", "stop")
    result = model.generate("hi", ignore_eos=True, max_new_tokens=13)
    assert (result.text, result.finish_reason) == ("one twothree", "length")


def test_a_stop_string_that_is_a_special_token(model):
    script(model, ["one<|im_start|>two"])
    assert model.generate("hi", stop="<|im_start|>").text == "one"


def test_ids_past_the_tokenizer_are_never_sampled(checkpoint, tmp_path):
    edit_tensors(checkpoint, lambda t: t["lm_head.weight"][TOKENIZER_SIZE:].mul_(50) is None)
    model = Model(export(checkpoint, tmp_path / "out.onnx"))
    assert model.logits([1, 2]).argmax(-1).min() >= TOKENIZER_SIZE
    for temperature in (0, 1):
        assert (
            max(model.generate([1, 2], max_new_tokens=40, temperature=temperature, seed=0).token_ids) < TOKENIZER_SIZE
        )


def test_the_edges_of_a_context(tiny):
    model = Model(tiny, context=16)
    result = model.generate(some_ids(15))
    assert (len(result.token_ids), result.finish_reason) == (1, "length")
    for count, message in ((0, "0 tokens"), (16, "16 tokens.* 16"), (17, "17 tokens.* 16")):
        with pytest.raises(InputError, match=message):
            model.generate(some_ids(count))
    with pytest.raises(InputError, match=r"2048 tokens, not 4096"):
        Model(tiny, context=4096)


def test_cache_and_rope_follow_the_need_not_the_maximum(tmp_path, tiny):
    folder = make_checkpoint(tmp_path / "in", max_position_embeddings=262144)
    out = export(folder, tmp_path / "out.onnx")
    model = Model(out, kernels="stock")
    model.generate("hi", max_new_tokens=8)
    assert model._loaded.engine.runner.store.shape == (1, 256)
    assert read_metadata(out).data_bytes == read_metadata(tiny).data_bytes
    assert out.stat().st_size < tiny.stat().st_size + 100


def test_a_long_prompt_is_chunked_with_logits_for_one_position(model):
    ids = some_ids(1500)
    expected = model.logits(ids)[-1, :TOKENIZER_SIZE].argmax()
    steps = spy_on_steps(model)
    assert model.generate(ids, max_new_tokens=1).token_ids == [expected]
    assert [(step.new, step.rows) for step in steps] == [(PREFILL_CHUNK, 0)] * 5 + [(220, 1)]


def test_the_cache_is_written_in_place_and_survives_growth(tiny, model):
    ids, session = some_ids(12), stock_runner(tiny, 8).session
    buffer = session._store._buffers[0].numpy()
    session.forward(0, [ids[:7]], [0])
    assert buffer.any(axis=(0, 1, 3)).tolist() == [True] * 7 + [False]
    session._store.reserve(2, 32)
    assert_close(session.forward(0, [ids[7:]], [7], 5)[0], model.logits(ids)[7:])


def test_a_checkpoint_with_no_tokenizer_takes_ids(checkpoint, tmp_path, model):
    (checkpoint / "tokenizer.json").unlink()
    bare = Model(export(checkpoint, tmp_path / "out.onnx"))
    assert bare.generate(np.array([1, 2]), max_new_tokens=1).token_ids == [model.logits([1, 2])[-1].argmax()]
    with pytest.raises(InputError, match="no tokenizer"):
        bare.generate("hi")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"cpu.max": "150000 100000"}),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"}),
        (
            "2:cpu,cpuacct:/hidden",
            {"cpu,cpuacct/cpu.cfs_quota_us": "100000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_threads_follow_a_cpu_quota(tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    use_cgroups(monkeypatch, tmp_path, membership)
    assert usable_cores() == 8
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores() == 1


def test_a_cache_past_a_containers_memory_is_refused(tiny, tmp_path, monkeypatch):
    use_cgroups(monkeypatch, tmp_path, "0::/")
    (tmp_path / "memory.max").write_text("500000\n")
    assert usable_memory() == 500000
    with pytest.raises(InputError, match="a cache of 1 x 2048 tokens"):
        Model(tiny, context=2048, kernels="stock").generate("hi")
    with pytest.raises(InputError, match="a cache for 2048 tokens"):
        Model(tiny, context=2048, kernels="native")


def use_cgroups(monkeypatch, root, membership):
    (root / "membership").write_text(membership + "\n")
    monkeypatch.setattr("qwen_runtime.system.machine._CGROUP_ROOT", root)
    monkeypatch.setattr("qwen_runtime.system.machine._MEMBERSHIP", root / "membership")


@pytest.mark.parametrize(("chosen", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "true"}, "true")])
def test_no_torch_and_no_telemetry(chosen, expected):
    code = "import os, sys, qwen_runtime; print(os.environ['ORT_DISABLE_TELEMETRY'], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=chosen, text=True).split() == [expected, "False"]
