"""What Model offers beside generate()."""

import asyncio
import dataclasses
import logging
import pickle
import shutil
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

from checkpoints import TOKENIZER_SIZE, TURN_END, some_ids
from qwen_runtime import GenerateOptions, InputError, Model, QwenOnnxError
from qwen_runtime.options import Options
from scripted import engine_of, script, spy_on_steps
from servers import wait_until

ENDLESS = {"max_new_tokens": 1500, "ignore_eos": True}


def logprobs_after(model, ids):
    logits = model.logits(ids)[:, :TOKENIZER_SIZE].astype(np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def slowed(model):
    runner, steps = engine_of(model).runner, spy_on_steps(model)
    forward = runner.forward
    runner.forward = lambda spans: (time.sleep(0.02), forward(spans))[1]
    return steps


@pytest.mark.parametrize("export", [("qwen3",), ("qwen3", "--precision", "int8"), ("qwen3_5", "--precision", "int8")])
def test_score_sums_logprobs_and_computes_the_prompt_once(export_of, export):
    model, prompt, endings = Model(export_of(*export)), "Is it? " * 40, ["yes", "n", "<|im_end|>", [5, TURN_END]]
    start, steps = model.tokenize(prompt), spy_on_steps(model)
    scores = model.score(prompt, endings)
    assert sum(step.new for step in steps) < len(start) + 50
    for ending, score in zip(endings, scores, strict=True):
        ids = [model.tokenize(letter, raw=True)[0] for letter in ending] if isinstance(ending, str) else ending
        rows = logprobs_after(model, start + ids)[len(start) - 1 :]
        assert score == pytest.approx(sum(row[token] for row, token in zip(rows, ids, strict=False)), abs=1e-3)


@pytest.mark.parametrize("endings", ["yes", [""], [None], [[10**6]], ["a" * 3000]])
def test_continuations_that_cannot_be_scored(model, endings):
    with pytest.raises(InputError):
        model.score("hi", endings)


def test_tokenize_gives_what_generate_feeds_and_counts_past_the_context(model):
    options = {"system": "Be brief.", "think": False}
    ids = model.tokenize("hi", **options)
    assert (
        model.generate(ids, max_new_tokens=5).token_ids == model.generate("hi", max_new_tokens=5, **options).token_ids
    )
    assert len(model.tokenize("a" * 3000, raw=True)) == 3000 > model.info.context


def test_logprobs_are_the_models_own(model):
    prompt = some_ids(9)
    result = model.generate(prompt, max_new_tokens=5, logprobs=3, temperature=2, seed=0, logit_bias={7: 3})
    rows = logprobs_after(model, prompt + result.token_ids)[8:-1]
    assert result.logprobs == pytest.approx(rows[range(5), result.token_ids], abs=1e-4)
    assert [list(top) for top in result.top_logprobs] == np.argsort(-rows)[:, :3].tolist()
    assert model.generate(prompt, max_new_tokens=1).logprobs is None


def test_bias_and_stop_ids(tiny, kernels):
    model = Model(tiny, kernels=kernels)
    plain = model.generate("hi", max_new_tokens=6).token_ids
    assert model.generate("hi", max_new_tokens=3, logit_bias={7: 100}).token_ids == [7] * 3
    assert plain[0] not in model.generate("hi", max_new_tokens=6, logit_bias={str(plain[0]): -100}).token_ids
    stopped = model.generate("hi", stop_token_ids=[plain[2]])
    assert (stopped.token_ids, stopped.finish_reason) == (plain[: plain.index(plain[2]) + 1], "stop")
    late = model.generate("hi", logit_bias={TURN_END: 100}, min_tokens=4).token_ids
    assert (len(late), late[-1]) == (5, TURN_END)


def test_min_tokens_holds_off_stop_strings_and_yields_to_a_constraint(model):
    assert model.generate("hi", regex="ab", min_tokens=9).text == "ab"
    script(model, ["a.b.c"])
    assert model.generate("hi", stop=".", min_tokens=2).text == "a.b"


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {TOKENIZER_SIZE: 1}},
        {"logit_bias": {1: 101}},
        {"logit_bias": {1: float("nan")}},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": "12"},
        {"min_tokens": 9, "max_new_tokens": 8},
        {"logprobs": 21},
        {"thinking_budget": -1},
    ],
)
def test_bad_options_are_named(model, options):
    with pytest.raises(InputError, match=next(iter(options))):
        model.generate("hi", **options)


@pytest.mark.parametrize("constraint", [{}, {"regex": "[a-z]{3}", "think": True}])
def test_a_thinking_budget_closes_the_think_block(model, constraint):
    script(model, ["<think>" + "abcdefgh" * 9])
    result = model.generate("hi", thinking_budget=5, max_new_tokens=13, **constraint)
    assert (result.reasoning, result.content) == ("abcde", "bcd")


def test_a_stream_gives_its_result(model):
    stream = model.stream("hi", max_new_tokens=9)
    with pytest.raises(QwenOnnxError, match="read to its end"):
        _ = stream.result
    assert "".join(stream) == stream.result.text == model.generate("hi", max_new_tokens=9).text
    stream = model.stream_fields("hi", **ENDLESS)
    first = next(stream)
    stream.close()
    assert (stream.result.content, stream.result.finish_reason) == (first.content, "cancelled")


def test_tasks_are_batched_and_equal_plain_calls(model):
    expected, steps = [model.generate(str(n), max_new_tokens=20).text for n in range(4)], slowed(model)

    async def streamed(stream, text_of):
        text = "".join([text_of(item) async for item in stream])
        assert stream.result.finish_reason == "length"
        return text

    async def main():
        *results, text, content = await asyncio.gather(
            *(model.agenerate(str(n), max_new_tokens=20) for n in range(2)),
            streamed(model.astream("2", max_new_tokens=20), str),
            streamed(model.astream_fields("3", max_new_tokens=20), lambda delta: delta.content),
        )
        with pytest.raises(InputError, match="temprature"):
            await model.agenerate("hi", temprature=0)
        return [*(result.text for result in results), text, content]

    assert asyncio.run(main()) == asyncio.run(main()) == expected
    assert max(step.spans for step in steps) == 4


@pytest.mark.parametrize("moment", ["prefill", "between reads"])
def test_cancelling_a_task_ends_its_request_within_a_step(model, moment):
    steps = slowed(model)
    stream = model.astream(some_ids(2000 if moment == "prefill" else 4), **ENDLESS)

    async def read():
        async for _ in stream:
            await asyncio.sleep(60)

    async def main():
        task = asyncio.create_task(read())
        while len(steps) < (1 if moment == "prefill" else 9):
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        taken = len(steps)
        await asyncio.to_thread(wait_until, lambda: engine_of(model).scheduler.running == [])
        assert len(steps) <= taken + 1 < (8 if moment == "prefill" else 99)

    asyncio.run(main())


@pytest.mark.parametrize("handed_on", [True, False])
def test_a_stream_whose_first_reader_is_cancelled_goes_on_or_raises(model, handed_on):
    slowed(model)
    stream = model.astream([1], max_new_tokens=30, ignore_eos=True)

    async def read_one(has_read):
        await anext(stream)
        has_read.set()
        await asyncio.sleep(60)

    async def read_on():
        return [text async for text in stream]

    async def main():
        first = asyncio.create_task(read_one(has_read := asyncio.Event()))
        await has_read.wait()
        if handed_on:
            second = asyncio.create_task(read_on())
            await asyncio.sleep(0)
            first.cancel()
            await second
            assert len(stream.result.token_ids) == 30
        else:
            first.cancel()
            await asyncio.to_thread(wait_until, lambda: not engine_of(model).scheduler.running)
            with pytest.raises(QwenOnnxError, match="the task that was reading it was cancelled"):
                await read_on()

    asyncio.run(main())


def test_close_lets_go_of_everything(tiny, tmp_path, kernels):
    folder = shutil.copytree(tiny.parent, tmp_path / "own")
    with Model(folder / "out.onnx", kernels=kernels) as model:
        model.generate("hi", regex="a+", max_new_tokens=2)
        asyncio.run(model.agenerate("hi", max_new_tokens=2))
        parts = [weakref.ref(part) for part in (engine_of(model).runner, model._loaded.encoder)]
    wait_until(lambda: not any(part() for part in parts))
    assert sys.platform != "linux" or str(folder) not in Path("/proc/self/maps").read_text()
    model.close()
    assert model.info.task == "generate"
    with pytest.raises(QwenOnnxError, match="closed"):
        model.generate("hi")


def test_close_fails_what_is_running(model):
    steps, unread = slowed(model), model.stream("hi")
    closer = threading.Thread(target=lambda: (wait_until(lambda: steps), model.close()))
    closer.start()
    with pytest.raises(QwenOnnxError, match="closed"):
        model.generate("hi", **ENDLESS)
    closer.join()
    with pytest.raises(QwenOnnxError, match="closed"):
        next(unread)


def test_a_model_pickles_as_its_path_and_settings(tiny, monkeypatch, tmp_path, caplog):
    monkeypatch.chdir(tiny.parent)
    model = Model(tiny.name, context=99, threads=1)
    monkeypatch.chdir(tmp_path)
    assert len(saved := pickle.dumps(model)) < 1000
    with caplog.at_level(logging.INFO, "qwen_runtime"):
        assert pickle.loads(saved).info == model.info
    assert f"loaded {tiny}" in caplog.text


def test_mypy_catches_a_mistyped_option(tmp_path):
    assert GenerateOptions.__annotations__.keys() == {item.name for item in dataclasses.fields(Options)}
    program = "from qwen_runtime import Model\nModel('m').generate('a', temperature=0, stop='.')\n"
    (tmp_path / "use.py").write_text(program + "Model('m').stream('a', temprature=0)\n")
    command = [sys.executable, "-m", "mypy", "--no-error-summary", "--follow-imports=silent", "--no-site-packages"]
    environment = {"MYPYPATH": str(Path(__file__).parents[2] / "runtime")}
    done = subprocess.run([*command, "use.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert [line.split(";")[0] for line in done.stdout.splitlines() if "error" in line] == [
        'use.py:3: error: Unexpected keyword argument "temprature" for "stream" of "Model"'
    ]
