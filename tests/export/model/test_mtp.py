"""A wrong MTP head still gives right text, so its own logits are held to transformers'."""

import functools

import numpy as np
import pytest
import torch

from checkpoints import assert_close, export, some_ids
from mtp_heads import make_mtp_checkpoint, transformers_drafts
from qwen_export import staging
from qwen_export.cli import main
from qwen_export.model import mtp
from qwen_export.model.ops.base import Ops, blank_past
from qwen_export.model.qwen import Qwen
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.mtp import mtp_head, mtp_stages
from qwen_runtime import Model
from qwen_runtime.engine.draft_plan import Planner
from qwen_runtime.format.modelfile import read_metadata
from scripted import engine_of, spy_on_steps

GREEDY = {"temperature": 0, "ignore_eos": True}
INT8 = ("--precision", "int8", "--mtp")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_mtp_checkpoint(tmp_path_factory.mktemp("mtp"), "qwen3_5")


@pytest.fixture(scope="module")
def path_with(source, tmp_path_factory):
    return functools.cache(lambda *flags: export(source, tmp_path_factory.mktemp("export") / "out.onnx", *flags))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_the_definition_is_transformers(family, tmp_path):
    checkpoint, ids, guesses = Checkpoint(str(make_mtp_checkpoint(tmp_path, family))), some_ids(12), [7, 9]
    config, tensors = checkpoint.config, mtp_head(checkpoint)
    weights = {stage.name: stage.weights for stage in [*checkpoint.stages(), *mtp_stages(tensors)]}
    model, head, given = Qwen(config, Ops(config)), Qwen(tensors.config, Ops(tensors.config)), torch.tensor([ids[:-1]])
    pasts = [blank_past(config, layer, 1) for layer in range(config.layers)]
    stream, _ = model.layers(weights, given, model.ops.place(given, torch.ones_like(given)), pasts, trim=False)
    hidden, past, rows = model.head_input(weights["head"], stream), blank_past(tensors.config, 0, 1), []
    for step, tokens in enumerate([ids[1:], guesses[:1], guesses[1:]]):
        tokens = torch.tensor([tokens])
        place = head.ops.place(tokens, torch.ones(1, len(ids) - 1 + step, dtype=torch.int64))
        hidden, past = mtp.next_hidden(head, weights, tokens, hidden[:, -tokens.shape[1] :], place, past)
        rows.append(head.ops.logits(hidden, weights["head"]["table"], None)[0])
    assert_close(torch.cat(rows).numpy(), transformers_drafts(tmp_path, ids, guesses))


@pytest.mark.parametrize(("flags", "length", "limit"), [(INT8, 20, 0.1), (INT8, 600, 0.1), (["--mtp"], 20, 1e-5)])
def test_the_runtime_drafts_as_transformers_does_and_changes_no_answer(
    path_with, source, monkeypatch, flags, length, limit
):
    path = path_with(*flags)
    monkeypatch.setattr(Planner, "length", lambda *_: 3)
    model, prompt, rounds = Model(path), some_ids(length), []
    proposer = engine_of(model)._loop._proposer
    forward = proposer.runner.forward

    def spy(spans):
        outputs = forward(spans)
        if spans[0].rows:
            [follower] = proposer._followers.values()
            rounds.append((follower.work.tokens[:], follower.guesses[:], outputs[0].rows[0].logits().copy()))
        return outputs

    proposer.runner.forward, steps = spy, spy_on_steps(model)
    answer = model.generate(prompt, max_new_tokens=12, **GREEDY).token_ids
    assert answer == Model(path).generate(prompt, max_new_tokens=12, speculate=False, **GREEDY).token_ids
    assert any(step.rows == 4 for step in steps)
    model.generate(prompt + answer + [5, 6], max_new_tokens=4, **GREEDY)  # a second turn, over both caches
    # The head missed the end of the first answer, whose hidden states the second turn does not compute again.
    for (tokens, guesses, logits), most in zip(rounds[:3] + rounds[-3:], [limit] * 3 + [0.1] * 3, strict=True):
        expected = transformers_drafts(source, tokens, guesses)[-1]
        assert np.linalg.norm(logits - expected) < most * np.linalg.norm(expected)  # unrelated ones are off by 1.4


def test_the_file_is_as_before_to_all_else(source, path_with, tmp_path, caplog):
    path = path_with(*INT8)
    plain, ids = export(source, tmp_path / "plain.onnx", "--precision", "int8", "--no-verify"), some_ids(9)
    assert "--mtp keeps them" in caplog.text
    assert read_metadata(path).native_graph == read_metadata(plain).native_graph
    assert read_metadata(path).verification["mtp"]["logits_error"] < 0.05
    for kernels in ("native", "stock"):
        np.testing.assert_array_equal(*(Model(each, kernels=kernels).logits(ids) for each in (path, plain)))


@pytest.mark.parametrize("precision", ["int6", "fp32"])
def test_a_compact_mixture_drafts_from_a_cut_vocabulary(tmp_path, monkeypatch, precision):
    monkeypatch.setattr(mtp, "DRAFTED_IDS", 96)
    monkeypatch.setattr(Planner, "length", lambda *_: 2)
    flags = ("--precision", precision, "--no-calibration", "--mtp", "--compact")
    model = Model(export(make_mtp_checkpoint(tmp_path / "source", "qwen3_next"), tmp_path / "out.onnx", *flags))
    runner, drafts = engine_of(model).runner, []
    forward = runner.forward
    runner.forward = lambda spans: drafts.extend(spans[0].tokens[1:] * (spans[0].rows > 1)) or forward(spans)
    model.generate(some_ids(9), max_new_tokens=8, seed=0, temperature=9, ignore_eos=True)
    assert drafts and max(drafts) < 96


@pytest.mark.parametrize("swapped", [("embedding", "hidden"), ("embedding_norm", "hidden_norm")])
def test_the_gate_refuses_a_wrong_head(source, tmp_path, monkeypatch, capsys, swapped):
    def misread(head):
        stages = mtp_stages(head)
        (first, second), weights = swapped, stages[0].weights
        weights[first], weights[second] = weights[second], weights[first]
        return stages

    monkeypatch.setattr(staging, "mtp_stages", misread)
    assert main([str(source), str(tmp_path / "out.onnx"), *INT8]) == 1
    assert "the MTP head's states are off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "flags", "words"),
    [
        ("qwen3", INT8, "Qwen3.5 and Qwen3-Next"),
        ("qwen3_5", INT8, "no MTP tensors"),
        ("qwen3_5", ["--mtp", "--graph", "portable"], "native"),
    ],
)
def test_refusals(checkpoint_of, tmp_path, capsys, family, flags, words):
    assert main([str(checkpoint_of(family)), str(tmp_path / "out.onnx"), *flags]) == 1
    assert words in capsys.readouterr().err
