"""A second model drafts. It can save steps, and cannot change an answer."""

import random
import shutil

import pytest

from checkpoints import byte_tokenizer, export, some_ids
from qwen_runtime import InputError, Model
from qwen_runtime.cli import generate
from qwen_runtime.engine.draft_plan import Odds, Planner
from scripted import engine_of, finish, spy_on_steps, start

INT8 = ("--precision", "int8")
SAMPLINGS = [
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 3},
    {"temperature": 1, "seed": 4, "logit_bias": {5: 2}},
]


@pytest.fixture(autouse=True)
def free_drafter(monkeypatch):
    monkeypatch.setattr(Planner, "_step_cost", 0.01)


@pytest.fixture(params=["qwen3", "qwen3_5"])
def path(request, export_of):
    return export_of(request.param, *INT8)


def undrafted(path, prompt, count, **options):
    return Model(path).generate(prompt, max_new_tokens=count, speculate=False, ignore_eos=True, **options).token_ids


@pytest.mark.parametrize("sampling", SAMPLINGS[:2])
def test_a_model_that_drafts_for_itself_is_always_right(path, sampling):
    model, prompt = Model(path, draft=path), some_ids(300)
    steps = spy_on_steps(model)
    assert model.generate(prompt, max_new_tokens=80, ignore_eos=True, **sampling).token_ids == undrafted(
        path, prompt, 80, **sampling
    )
    assert len(steps) < 22
    assert engine_of(model)._loop._proposer.odds.chance > 0.95


def test_results_and_the_statistics_line_count_the_guesses(export_of, capsys):
    path, options = export_of("qwen3", *INT8), {"max_new_tokens": 40, "ignore_eos": True, "temperature": 0}
    model = Model(path, draft=path)
    steps, result = spy_on_steps(model), model.generate([1, 2], **options)
    assert result.drafted_tokens == sum(step.rows - 1 for step in steps) >= result.accepted_tokens
    assert result.accepted_tokens == 40 - len(steps) > 20
    plain = model.generate([1, 2], speculate=False, **options)
    assert (plain.drafted_tokens, plain.accepted_tokens) == (0, 0)
    generate.main([str(path), "--draft", str(path), "--prompt-ids", "1,2", "--max-new-tokens", "40", "--ignore-eos"])
    assert f"{result.accepted_tokens} of {result.drafted_tokens} guesses accepted" in capsys.readouterr().err


def test_a_batch_with_a_useless_drafter(path, export_of):
    model = Model(path, draft=export_of("llama", *INT8), slots=2)
    prompts = [some_ids(length, length) for length in (1, 40, 300)]
    requests = [
        start(model, prompt, max_new_tokens=40, ignore_eos=True, **each)
        for prompt, each in zip(prompts, SAMPLINGS, strict=True)
    ]
    assert finish(model, *requests) == [
        undrafted(path, prompt, 40, **each) for prompt, each in zip(prompts, SAMPLINGS, strict=True)
    ]
    proposer = engine_of(model)._loop._proposer
    assert proposer.odds.chance < 0.2
    assert not proposer._followers and proposer.runner.cache.pool.occupancy()[0] == 0


def test_both_caches_keep_within_the_budget_and_the_answer_may_fill_the_context(export_of):
    path = export_of("qwen3", *INT8)
    model = Model(path, draft=path, cache_bytes=50_000)
    engine = engine_of(model)
    assert engine.runner.store.size + engine._loop._proposer.runner.store.size <= 50_000
    answer = model.generate([1, 2], max_new_tokens=500, ignore_eos=True, temperature=0).token_ids
    assert answer == undrafted(path, [1, 2], model.info.context - 2, temperature=0)


def test_an_interrupt_inside_the_drafter(path, monkeypatch):
    model = Model(path, draft=path)
    cache = engine_of(model)._loop._proposer.runner.cache
    request = start(model, some_ids(50), max_new_tokens=30, ignore_eos=True, temperature=0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache.pool, "_offer", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        finish(model, request)
    assert finish(model, request) == [undrafted(path, some_ids(50), 30, temperature=0)]
    assert cache.pool.occupancy()[0] == 0


def test_a_drafter_whose_file_is_overwritten_is_dropped(export_of, tmp_path, caplog):
    path = export_of("qwen3", *INT8)
    draft = shutil.copytree(path.parent, tmp_path / "draft") / "out.onnx"
    model = Model(path, draft=draft)
    draft.with_suffix(".onnx.data").write_bytes(b"")
    assert model.generate([1, 2], max_new_tokens=9, ignore_eos=True, temperature=0).token_ids == undrafted(
        path, [1, 2], 9, temperature=0
    )
    assert caplog.text.count("the drafter failed") == 1


def test_refusals(export_of, checkpoint, tiny, tmp_path, capsys):
    path, tokenizer = export_of("qwen3", *INT8), byte_tokenizer()
    tokenizer.add_tokens(["<more>"])
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    other = export(checkpoint, tmp_path / "other.onnx", *INT8, "--no-verify")
    assert generate.main([str(path), "--draft", str(other), "--prompt", "Hi"]) == 1
    assert "other.onnx: cannot draft for out.onnx, since it has another tokenizer" in capsys.readouterr().err
    with pytest.raises(InputError, match="draft can run only on the native kernels"):
        Model(tiny, draft=path, kernels="stock")
    with pytest.raises(InputError, match="cannot run on the native kernels"):
        Model(path, draft=export_of("qwen3", "--graph", "portable"))
    with pytest.raises(InputError, match="draft must be a path"):
        Model(path, draft=3)


@pytest.mark.parametrize(("before", "after", "least"), [(0, 0, 0.97), (0.7, 0.7, 1.6), (0, 0.9, 1.8)])
def test_the_length_follows_acceptance_and_cost(monkeypatch, before, after, least):
    """A drafter's step costs 0.1, reading a token 0.01, and checking a guess 0.05. The rate changes early on."""
    monkeypatch.undo()
    planner, odds, dice = Planner(), Odds(), random.Random(0)
    planner.steps.add(0.1, 1)
    planner.tokens_read.add(0.01, 1)
    tokens = time = unread = 0
    while tokens < 2000:
        planner.begin_round(1)
        length = planner.length(odds.chance, 0.05, unread, 256)
        guessed = length or planner.affords_trial(unread)
        time += 1 + 0.1 * guessed + 0.05 * length + 0.01 * unread * bool(guessed)
        tokens, unread = tokens + 1, 0 if guessed else unread + 1
        for _ in range(guessed):
            odds.observe(is_right := dice.random() < (before if tokens < 100 else after))
            if not is_right:
                break
            tokens += bool(length)
    assert tokens / time > least
