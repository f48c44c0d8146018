"""echo, and the routes that evaluation harnesses use."""

import json

import pytest

from checkpoints import TURN_END, some_ids
from servers import in_process


@pytest.fixture(scope="module")
def server(tiny):
    with in_process(tiny, context=600) as running:
        yield running


@pytest.mark.parametrize("length", [1, 5, 600])
def test_a_prompt_is_scored_with_nothing_generated(server, model, length):
    ids = some_ids(length)
    answer = server.client.completions.create(model="m", prompt=[ids, ids], echo=True, logprobs=2, max_tokens=0)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (2 * length, 0)
    for choice in answer.choices:
        first, *rest = choice.logprobs.token_logprobs
        assert (first, choice.logprobs.top_logprobs[0], len(rest)) == (None, None, length - 1)
        assert length == 1 or sum(rest) == pytest.approx(model.score(ids[:1], [ids[1:]])[0], rel=1e-5)


@pytest.mark.parametrize("stream", [False, True])
def test_echo_lists_every_token_even_the_one_that_stops(server, stream):
    body = {"prompt": "a<|im_end|>b", "echo": True, "logprobs": 0, "logit_bias": {TURN_END: 100}, "stream": stream}
    text = server.http.post("/v1/completions", json=body).text
    [choice] = json.loads(text.splitlines()[0].removeprefix("data: "))["choices"]
    assert (choice["text"], choice["finish_reason"]) == (body["prompt"], "stop")
    assert choice["logprobs"]["tokens"] == ["a", "<|im_end|>", "b", "<|im_end|>"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 11, 12]


def test_echo_without_logprobs(server, model):
    answer = server.client.completions.create(model="m", prompt="Once", echo=True, max_tokens=4)
    assert answer.choices[0].text == "Once" + model.generate("Once", raw=True, max_new_tokens=4).text


def test_tokenize_and_detokenize(server, model):
    text = "é<|im_end|>" * 400
    tokenized = server.http.post("/tokenize", json={"prompt": text}).json()
    assert tokenized == {"tokens": model.tokenize(text, raw=True), "count": 1200, "max_model_len": 600}
    assert server.http.post("/detokenize", json={"tokens": tokenized["tokens"]}).json() == {"prompt": text}
    chat = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": "hi"}]})
    assert chat.json()["tokens"] == model.tokenize("hi")
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    for route, body in [("/tokenize", {}), ("/detokenize", {"tokens": [-1]})]:
        assert server.http.post(route, json=body).status_code == 400
