"""Prompt lookup saves steps, and in fp32 leaves the output as it was."""

import pytest

from checkpoints import some_ids
from qwen_runtime import Model
from qwen_runtime.engine.lookup import Drafter
from scripted import script, spy_on_steps

PASSAGE = "The quick brown fox jumps over the lazy dog, while five boxing wizards watch from a hill."


@pytest.fixture
def model(tiny, kernels):
    return Model(tiny, kernels=kernels)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.05, "seed": 1, "repetition_penalty": 1.02}])
def test_the_output_is_the_same_with_and_without(model, sampling):
    options = {"max_new_tokens": 300, "ignore_eos": True, **sampling}
    steps = spy_on_steps(model)
    for seed in range(3):
        prompt = some_ids(12, seed) * 3
        plain = model.generate(prompt, speculate=False, **options)
        assert model.generate(prompt, **options).token_ids == plain.token_ids
    assert any(step.rows > 1 for step in steps)


def test_copying_takes_few_steps(model):
    script(model, [PASSAGE.replace("lazy", "sleepy")])
    steps = spy_on_steps(model)
    assert model.generate(f"Edit: {PASSAGE}").text == PASSAGE.replace("lazy", "sleepy")
    assert len(steps) < len(PASSAGE) / 2


@pytest.mark.parametrize(
    ("options", "text"), [({"stop": "over"}, PASSAGE[:26]), ({"max_new_tokens": 23}, PASSAGE[:23])]
)
def test_an_end_inside_an_accepted_draft(model, options, text):
    script(model, [PASSAGE])
    steps = spy_on_steps(model)
    assert model.generate(PASSAGE, **options).text == text
    assert steps[-1].rows > 1


def test_drafts_back_off_when_they_miss_and_come_back_when_they_would_hit():
    drafter = Drafter([])

    def drafted_during(more):
        total = 0
        for token in more:
            drafter.observe(token)
            total += len(drafter.propose(0.45))
        return total

    def misled_by(ends):
        for end in ends:
            drafted_during([end, 1, 2, 3, 4])
        return bool(drafter.propose(0.45))

    assert misled_by([100, 101])
    assert not misled_by([102, 103])
    assert drafted_during(list(range(500, 540)) * 2) > 100
