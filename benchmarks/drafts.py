"""Decoding with a drafter against decoding without, in turns.

    python benchmarks/drafts.py MODEL.onnx [--draft SMALL.onnx] [--acceptance 0.7]

Random weights agree on nothing, so --acceptance imposes a rate: the drafter runs as ever, and each of its guesses is
then swapped for the true token with that chance. Without it, the model answers some questions and the rate is measured.
"""

import argparse
import random
from statistics import median
from unittest.mock import patch

from qwen_runtime import Model
from qwen_runtime.engine.draft_plan import Odds, Planner
from qwen_runtime.engine.request import Request

QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "Give me three tips for sleeping better.",
]
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1}


def imposed(answer, rate, dice):
    def guesser(request, own=Request.guesser):
        guess, places = own(request), iter(range(len(request.generated), 2 * len(answer)))

        def swapped(shortlist):
            guess(shortlist)
            return answer[min(next(places), len(answer) - 1)] ^ (dice.random() >= rate)

        return swapped

    return patch.object(Request, "guesser", guesser)


def speedups(model, prompts, options, rate):
    dice, ratios, rates = random.Random(0), [], []
    for seed, prompt in enumerate(prompts):
        plain = model.generate(prompt, seed=seed, speculate=False, **options)
        with (
            patch.object(Request, "guesser", Request.guesser) if rate is None else imposed(plain.token_ids, rate, dice)
        ):
            drafted = model.generate(prompt, seed=seed, **options)
        assert drafted.token_ids == plain.token_ids
        ratios.append(plain.decode_seconds / drafted.decode_seconds)
        rates.append((len(plain.token_ids) - 1) / plain.decode_seconds)
    return f"{median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f}) over {median(rates):.1f} tokens a second"


def acceptance(model, options):
    """With drafts of one token at every step, so that no policy picks which are counted."""
    outcomes = []
    with (
        patch.object(Planner, "length", lambda *_: 1),
        patch.object(Odds, "observe", lambda _, is_right: outcomes.append(is_right)),
    ):
        for seed, question in enumerate(QUESTIONS * 2):
            model.generate(question, seed=seed, **options)
    return sum(outcomes) / len(outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--acceptance", type=float, nargs="*", default=[])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=128)
    asked = parser.parse_args()
    length = {"max_new_tokens": asked.tokens}
    for rate in asked.acceptance:
        with Model(asked.model, draft=asked.draft) as model:
            prompts = [random.Random(seed).choices(range(1000, 9000), k=16) for seed in range(asked.rounds)]
            options = SAMPLING | length | {"ignore_eos": True, "top_k": 50, "top_p": 1, "temperature": 5}  # no loops
            print(f"imposed {rate:.0%}: {speedups(model, prompts, options, rate)}", flush=True)
    for name, sampling in [] if asked.acceptance else [("greedy", {"temperature": 0}), ("sampled", SAMPLING)]:
        with Model(asked.model, draft=asked.draft) as model:
            speed = speedups(model, QUESTIONS * 2, sampling | length, None)
            print(f"{name}: {acceptance(model, sampling | length):.0%} accepted; {speed}", flush=True)


if __name__ == "__main__":
    main()
