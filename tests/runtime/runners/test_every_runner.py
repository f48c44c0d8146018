"""What the engine relies on, of every runner and its store. A new one joins by its entry in RUNNERS."""

import numpy as np
import pytest

from adapters import make_adapter
from checkpoints import cut, export, some_ids, transformers_logits
from devices import DEVICE
from qwen_export.verify.probe import feed
from qwen_runtime import InputError, Model
from qwen_runtime.cache.store import SavingStore
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.base import Ability, Kind, Span, Want
from qwen_runtime.runners.choose import RUNNERS, open_runner
from qwen_runtime.runners.loading import Loading

IDS = some_ids(90)
GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 6}


ON_THE_CPU = [kind for kind in RUNNERS if "cpu" in kind.devices]
KINDS = (
    ON_THE_CPU if DEVICE == "cpu" else [kind for kind in RUNNERS if kind not in ON_THE_CPU and DEVICE in kind.devices]
)
LIMITS = {"fp32": 1e-5, "fp16": 5e-3}  # by the cache's type


@pytest.fixture(params=KINDS, ids=lambda kind: kind.kernels)
def kind(request):
    return request.param


@pytest.fixture(params=["qwen3", "qwen3_5"])
def family(request):
    return request.param


@pytest.fixture
def load(kind, family, export_of):
    path = export_of(family)
    return lambda **asked: open_runner(path, read_metadata(path), Loading(kernels=kind.kernels, device=DEVICE, **asked))


@pytest.fixture
def assert_right(family, checkpoint_of, kind, tiny):
    limit = LIMITS[kind.cache_types(read_metadata(tiny))[0]]

    def check(logits, ids):
        """They are those after the last of these ids."""
        expected = transformers_logits(checkpoint_of(family), ids)[-len(logits) :]
        assert np.linalg.norm(logits - expected) < limit * np.linalg.norm(expected)

    return check


def test_chunks_of_any_size(load, assert_right):
    runner = load()
    claim = runner.cache.open(IDS, len(IDS))
    chunks = [IDS[:1], IDS[1:41], *cut(IDS[41:44], 1), IDS[44:]]
    assert_right(np.concatenate([feed(runner, {claim: chunk})[0] for chunk in chunks]), IDS)


def test_one_step_takes_a_prompt_and_decodes(load, assert_right):
    runner, texts = load(), [some_ids(length, length) for length in (9, 40, 35)]
    claims = [runner.cache.open(ids, len(ids)) for ids in texts]
    for claim, ids in zip(claims[:2], texts, strict=False):
        feed(runner, {claim: ids[:-1]})
    chunks = {claim: ids[len(claim.tokens) :] for claim, ids in zip(claims, texts, strict=True)}
    for logits, ids in zip(feed(runner, chunks), texts, strict=True):
        assert_right(logits, ids)


def test_a_step_that_is_not_committed_changes_nothing(load, assert_right):
    runner = load()
    claim = runner.cache.open(IDS, len(IDS))
    feed(runner, {claim: IDS[:30]})
    runner.forward([Span(Kind.PROMPT, runner.cache.place(claim), some_ids(9, 1), 0)])
    assert_right(feed(runner, {claim: IDS[30:]})[0], IDS)


def test_wrong_guesses_are_undone(load, assert_right):
    runner = load()
    claim, guessed = runner.cache.open(IDS, len(IDS)), [*IDS[30:33], 1, 2]
    feed(runner, {claim: IDS[:30]})
    [output] = runner.forward([Span(Kind.GUESSES, runner.cache.place(claim), guessed, 5)])
    assert_right(np.array([row.logits() for row in output.rows[:3]]), IDS[:33])
    runner.cache.commit(claim, guessed, unwanted=2)
    assert claim.tokens in (IDS[:33], IDS[:30])  # a store that cannot undo them keeps none of the span
    assert_right(feed(runner, {claim: IDS[len(claim.tokens) :]})[0], IDS)


def test_a_prefix_is_copied_and_its_source_is_unharmed(load, assert_right):
    runner, other = load(), IDS[:44] + some_ids(9, 1)
    first = runner.cache.open(IDS, len(IDS), marks=[44])
    for chunk in (IDS[:44], IDS[44:50]):
        feed(runner, {first: chunk})
    second = runner.cache.open(other, len(other), reuse=len(other) - 1)
    assert second.tokens == IDS[:44]
    assert_right(feed(runner, {second: other[44:]})[0], other)
    assert_right(feed(runner, {first: IDS[50:]})[0], IDS)


def test_a_shortlist_is_the_best_of_the_logits(load):
    runner = load()
    place = runner.cache.place(runner.cache.open(IDS, len(IDS)))
    [row] = runner.forward([Span(Kind.PROMPT, place, IDS, 1, Want.SHORTLIST)])[0].rows
    if row.shortlist:
        ids, logits, bound = row.shortlist
        assert logits == row.logits()[ids].tolist() == sorted(logits, reverse=True)
        assert np.delete(row.logits(), ids).max() <= bound <= logits[-1]


def test_it_keeps_within_its_budget(load):
    runner, claims = load(cache_bytes=1_000_000, slots=64), []
    while claim := runner.cache.open(some_ids(200, len(claims)), 200):
        claims.append(claim)
    assert 0 < len(claims) < 64 and runner.store.size <= 1_000_000
    for claim in claims:
        runner.cache.close(claim)
    assert runner.cache.open(IDS, 200)


def test_what_a_store_reads_out_serves_another(load, kind, assert_right):
    source, target = load(), load()
    assert isinstance(source.store, SavingStore) == (Ability.CACHE_DIR in kind.abilities)
    if isinstance(source.store, SavingStore):
        assert source.store.identity() == target.store.identity() != load(cache_type="int8").store.identity()
        saved, loaded = (runner.cache.open(IDS, len(IDS)) for runner in (source, target))
        feed(source, {saved: IDS[:70]})
        old, new = source.cache.place(saved), target.cache.place(loaded)
        for own, other in zip(old.pages, new.pages, strict=True):
            target.store.write_page(other, source.store.read_page(own))
        if old.states:
            target.store.write_state(new.states[1], source.store.read_state(old.states[0]))
        target.cache.commit(loaded, IDS[:70])
        assert_right(feed(target, {loaded: IDS[70:]})[0], IDS)


@pytest.mark.parametrize("ability", [Ability.ADAPTERS, Ability.CACHE_DIR, Ability.DRAFT])
def test_it_does_what_it_declares_and_the_rest_is_refused_by_name(kind, tiny, checkpoint_of, tmp_path, ability):
    given = {Ability.CACHE_DIR: tmp_path / "cache", Ability.DRAFT: tiny}.get(ability)
    if given is None:
        source = make_adapter(tmp_path / "lora", checkpoint_of("qwen3"))
        given = {"it": export(source, tmp_path / "it.adapter", "--for", tiny, "--no-verify")}
    asked = {"kernels": kind.kernels, "device": DEVICE, ability.value: given}
    if ability in kind.abilities:
        assert Model(tiny, **asked).generate(IDS, **GREEDY).token_ids == Model(tiny).generate(IDS, **GREEDY).token_ids
    else:
        with pytest.raises(InputError, match=f"{ability} can run only on"):
            Model(tiny, **asked)
