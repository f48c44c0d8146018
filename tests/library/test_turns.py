"""The cache, and replies that share a model."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from c_library import Library, RefusalError
from checkpoints import some_ids

SAMPLED = {"max_new_tokens": 20, "temperature": 1, "seed": 2**63 + 1, "ignore_eos": True}


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_each_conversation_goes_on_from_its_cache(export_of, family, kernels):
    path = export_of(family, "--precision", "int8")
    library, chats, lengths = Library(path, kernels=kernels), [[], []], [0, 0]
    for turn in range(3):
        for number, chat in enumerate(chats):
            chat.append({"role": "user", "content": f"{number} asks {turn}. " * 9})
            answer = library.generate(chat, **SAMPLED)
            assert answer["cached_tokens"] >= lengths[number] - 6
            if kernels == "native":
                assert answer["token_ids"] == Library(path).generate(chat, **SAMPLED)["token_ids"]
            chat.append({"role": "assistant", "content": "Rewritten."})
            lengths[number] = answer["prompt_tokens"]


def test_a_hybrid_keeps_the_question_through_a_loop_of_calls(export_of):
    library, chat = Library(export_of("qwen3_5", "--precision", "int8")), [{"role": "user", "content": "Do it. " * 30}]
    chat.append({"role": "assistant", "content": "<think>Hm.</think>"})
    question = library.generate(chat[:1], **SAMPLED)["prompt_tokens"]
    for count in (1, 2):
        library.generate(chat + [{"role": "tool", "content": "done"}] * count, **SAMPLED)
    rewritten = [chat[0], {"role": "assistant", "content": "So."}]
    assert library.generate(rewritten, **SAMPLED)["cached_tokens"] == question - 6


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_chats_share_their_system_prompt_even_while_they_are_open(export_of, family):
    path, options = export_of(family, "--precision", "int8"), SAMPLED | {"system": "Be brief. " * 30}
    library, questions = Library(path), ["Why?", "How?", "Who?"]
    replies = [library.start(question, **options) for question in questions]
    assert all(next(reply) for reply in replies)
    for question, (*_, last) in zip(questions, replies, strict=True):
        assert last["cached_tokens"] > 300 or question == questions[0]
        assert last["token_ids"] == Library(path).generate(question, **options)["token_ids"]


def test_guesses_change_no_token(tiny):
    options = {"logit_bias": {"64": 100, "65": 100}, "temperature": 5, "seed": 0, "max_new_tokens": 300, "logprobs": 1}
    guessed, plain = (Library(tiny).generate("abab" * 9, speculate=on, **options) for on in (True, False))
    assert guessed == plain and len(set(plain["token_ids"])) == 2


def test_progress_is_told_if_it_is_asked_for(tiny):
    library, prompt = Library(tiny), some_ids(600)
    told = [
        event["progress"] for event in library.start(prompt, max_new_tokens=1, progress=True) if "progress" in event
    ]
    assert told == [{"read": read, "total": 600} for read in (256, 512, 600)]
    assert not any("progress" in event for event in library.start(some_ids(600, seed=1), max_new_tokens=1))


def test_the_last_event_says_how_many_messages_were_dropped(tiny):
    library = Library(tiny, context=200)
    chat = [{"role": role, "content": f"{turn}"} for turn in range(9) for role in ("user", "assistant")][:-1]
    answer = library.generate(chat, drop_turns=True, **SAMPLED)
    rest = library.generate(chat[answer["dropped_messages"] :], drop_turns=True, **SAMPLED)
    assert "dropped_messages" not in rest and rest["token_ids"] == answer["token_ids"]


def test_a_cancelled_reply_has_only_the_tokens_that_were_read(tiny):
    library, options = Library(tiny), {"logit_bias": {"64": 100}, "max_new_tokens": 9}
    reply = library.start("hi", **options)
    assert next(reply) == {"content": "a"}
    library.generate("The other", **SAMPLED)  # whose steps take the first to its end
    reply.cancel()
    assert [(last["finish_reason"], last["token_ids"]) for last in reply] == [("cancelled", [64])]


def test_a_seed_repeats_and_others_differ(tiny):
    library = Library(tiny)
    first, again, *others = (
        library.generate("hi", **SAMPLED | {"seed": n})["token_ids"] for n in (5, 5, 6, None, None)
    )
    assert first == again
    assert len({tuple(each) for each in [first, *others]}) == 4


@pytest.mark.parametrize("room", [{"slots": 1}, {"slots": 2}, {"cache_bytes": 110_000}])
def test_more_replies_than_there_is_room_for(tiny, room):
    library, prompts = Library(tiny, **room), [some_ids(300, seed) for seed in range(4)]
    expected = [library.generate(prompt, **SAMPLED)["token_ids"] for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: library.generate(prompt, **SAMPLED)["token_ids"], prompts)) == expected
    replies, ends = [library.start(prompt, **SAMPLED) for prompt in prompts], {}
    while len(ends) < len(replies):
        ends |= {n: event["token_ids"] for n, each in enumerate(replies) if "token_ids" in (event := next(each, {}))}
    assert [ends[number] for number in range(4)] == expected


def test_cancelling_stops_inside_a_long_prompt(tiny, changed):
    library, prompt = Library(changed(tiny, max_positions=2**20), threads=1), some_ids(500_000)
    reply = library.start(prompt)
    threading.Timer(0.5, reply.cancel).start()
    assert list(reply) == [
        {"finish_reason": "cancelled", "token_ids": [], "prompt_tokens": 500_000, "cached_tokens": 0}
    ]


def test_a_thousand_replies_leave_memory_flat(tiny):
    library, sizes = Library(tiny), []
    for number in range(1200):
        library.generate(f"Question {number}", max_new_tokens=4, regex=f"a{number % 40}" if number % 3 == 0 else None)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[200] < 2**21


def test_weights_that_are_overwritten_are_noticed_and_touched_ones_are_not(tiny, changed):
    library, data = Library(path := changed(tiny)), path.with_suffix(".onnx.data")
    os.utime(data, (1, 1))
    assert library.generate("hi", max_new_tokens=1)["token_ids"]
    data.write_bytes(bytes(data.stat().st_size))
    with pytest.raises(RefusalError, match="overwritten while the model was loaded"):
        library.generate("hi")
