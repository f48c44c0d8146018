"""A step happens wholly or not at all, wherever Ctrl-C lands."""

import functools
import itertools
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest

import qwen_runtime
from checkpoints import some_ids
from qwen_runtime import Model
from qwen_runtime.cache.cache import Cache
from qwen_runtime.cache.snapshots import Snapshots
from qwen_runtime.engine.lookup import PromptLookup
from qwen_runtime.engine.readings import Embedding, Scoring
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.native import runner as native
from qwen_runtime.runners.native.store import page_bytes, state_bytes
from scripted import assert_nothing_is_held, engine_of, finish, spy_on_steps, start

OURS = str(Path(qwen_runtime.__file__).parent)
SAMPLED = {"temperature": 0.9, "top_k": 9, "repetition_penalty": 1.2, "seed": 1, "ignore_eos": True, "logprobs": 1}
HISTORY = some_ids(61)
ASKED = [
    (HISTORY, SAMPLED | {"max_new_tokens": 7, "stop": "never"}),
    (HISTORY[:40] + some_ids(22, 1), {"max_new_tokens": 6, "regex": "[a-z]+", "temperature": 1, "seed": 2}),
    (some_ids(30, 2), {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True}),
]


@contextmanager
def watching(watched, on_place):
    """Each entry to any function, or each line of ours."""

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if event == watched and file != __file__:
            on_place((file, frame.f_lineno))
        # Python takes no signal between a `with` block's end and the release of its lock, though it traces a line.
        return trace if watched == "line" and file.startswith(OURS) and not file.endswith("turns.py") else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def submit_all(model):
    readings = [Scoring(HISTORY + some_ids(4, 3), len(HISTORY), 256), Embedding(some_ids(5, 4), "mean", 8)]
    requests = [start(model, prompt, **options) for prompt, options in ASKED]
    for reading in readings:
        engine_of(model).submit(reading)
    return [*requests, *readings]


def results(works):
    *requests, scoring, embedding = works
    assert [work.error for work in works] == [None] * len(works)
    said = [[(piece.token, piece.text) for piece in request.transcript.pieces] for request in requests]
    figures = [piece.logprob for piece in requests[0].transcript.pieces] + scoring.logprobs + embedding.vector.tolist()
    return said, figures


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one may land in a finalizer
@pytest.mark.parametrize(
    ("family", "precision", "watched", "stride"),
    [
        ("qwen3", "int8", "call", 1),
        ("qwen3_5", "int8", "call", 1),
        ("qwen3", "fp32", "call", 1),
        ("qwen3_5", "fp32", "call", 3),
        ("qwen3_5", "int8", "line", 15),
    ],
)
def test_an_interrupt_anywhere_loses_no_token_and_no_page(export_of, monkeypatch, family, precision, watched, stride):
    path = export_of(family, "--precision", precision) if precision == "int8" else export_of(family)
    metadata = read_metadata(path)
    # So few pages that requests are put back.
    budget = (
        {"cache_bytes": 6 * page_bytes(metadata, "fp16") + 8 * state_bytes(metadata)} if precision == "int8" else {}
    )
    monkeypatch.setattr(PromptLookup, "propose", lambda _, works, cost: [work.tokens[-2:] for work in works])
    kernels = "native" if precision == "int8" else "stock"
    model = Model(path, kernels=kernels, threads=1, slots=3, **budget)
    engine = engine_of(model)

    def run(on_place):
        # As after a load, so that each run takes the same steps.
        engine.runner.cache, engine.runner._pacer = Cache(engine.runner.store), native.Pacer()
        engine.__init__(engine.runner, engine.watch)
        works = submit_all(model)
        done = functools.partial(all_done, works)
        try:
            with watching(watched, on_place):
                engine.run_until(done)
        except KeyboardInterrupt:
            engine.run_until(done)
        return results(works)

    run(lambda place: None)  # what happens only once is not of a step
    places = []
    said, figures = run(places.append)
    later = [*HISTORY, *(token for token, _ in said[0]), 1, 2]
    cold = Model(path, kernels=kernels, threads=1).generate(later, max_new_tokens=3, **SAMPLED).token_ids
    first, last = ({place: moment for moment, place in order(list(enumerate(places)))} for order in (reversed, iter))
    assert len(first) > 100
    for moment in sorted({*first.values(), *last.values()})[::stride]:
        clock = itertools.count()

        def interrupt(place, moment=moment, clock=clock):
            if next(clock) == moment:
                raise KeyboardInterrupt

        said_now, figures_now = run(interrupt)
        assert said_now == said, places[moment]
        assert figures_now == pytest.approx(figures, abs=0 if model.info.kernels == "native" else 1e-4), places[moment]
        assert finish(model, start(model, later, max_new_tokens=3, **SAMPLED)) == [cold], places[moment]
        assert_nothing_is_held(model)


def all_done(works):
    for work in works:  # noqa: SIM110  (a generator would be a place to interrupt)
        if not work.finish_reason:
            return False
    return True


def test_an_ordinary_exception_in_the_caches_commit_poisons_nothing(export_of, monkeypatch, kernels):
    path = export_of("qwen3_5")
    model = Model(path, kernels=kernels)
    request = start(model, HISTORY, max_new_tokens=3, ignore_eos=True)
    engine_of(model).run_until(lambda: len(request.generated) == 2)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(Snapshots, "commit", Mock(side_effect=TimeoutError))  # as from a handler of SIGALRM
        finish(model, request)
    later = [*request.tokens, 1, 2]
    assert model.score(later, [[3]]) == pytest.approx(Model(path).score(later, [[3]]), abs=1e-4)


def test_an_interrupted_forward_pass_costs_another_stream_nothing(export_of, monkeypatch):
    model = Model(export_of("qwen3_5", "--precision", "int8"))
    request = start(model, HISTORY, max_new_tokens=30, ignore_eos=True, speculate=False)
    engine_of(model).run_until(lambda: len(request.generated) == 20)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine_of(model).runner, "forward", Mock(side_effect=KeyboardInterrupt))
        model.generate("hi")
    steps = spy_on_steps(model)
    finish(model, request)
    assert [step.new for step in steps] == [1] * 10
