"""ort-serve's flags, its log, and several models behind one port."""

from dataclasses import replace

import numpy as np
import openai
import pytest

from checkpoints import TOKENIZER_SIZE, byte_tokenizer, export
from qwen_runtime import InputError, Model
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.server.service import Service
from qwen_runtime.server.settings import Settings
from servers import in_process, serve, wait_until

HI = [{"role": "user", "content": "secret words"}]
PREFLIGHT = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST", "Authorization": ""}


def test_flags_and_the_log(tiny, tmp_path):
    (tmp_path / "own.jinja").write_text("Q: {{ messages[0].content }}", encoding="utf-8-sig")
    with serve(tiny, "--cors-origin", "http://app.test/", "--chat-template", tmp_path / "own.jinja") as server:
        answer = server.client.chat.completions.create(model="m", messages=HI, max_tokens=2, store=True)
        assert answer.usage.prompt_tokens == len("Q: secret words")
        line = server.process.stderr.readline()
        assert "POST /v1/chat/completions 200" in line
        assert line.endswith("model=out prompt=15 cached=0 generated=2 finish=length\n")

        missing = server.http.get("/chat%0A?key=secret")
        assert (missing.status_code, missing.json()["error"]["type"]) == (404, "invalid_request_error")
        assert " GET /chat%0A 404 " in server.process.stderr.readline()
        for origin, allowed in [("http://app.test", "http://app.test"), ("http://other.test", None)]:
            asked = server.http.options("/v1/responses", headers=PREFLIGHT | {"Origin": origin})
            assert asked.headers.get("access-control-allow-origin") == allowed


def test_no_origin_is_allowed_by_default(tiny):
    with in_process(tiny) as server:
        assert "access-control-allow-origin" not in server.http.options("/v1/responses", headers=PREFLIGHT).headers
    with pytest.raises(InputError, match="not an origin"):
        Settings(tiny, cors_origin="localhost:3000")


def test_a_generator_an_embedder_and_a_reranker_share_a_port(tiny, export_of, reranker_source, tmp_path):
    embedder, reranker = export_of("qwen3", "--task", "embed"), export(reranker_source, tmp_path / "r.onnx")
    with pytest.raises(InputError, match="a name of its own"):
        _ = Settings([tiny, embedder]).paths
    names = [word for name in ("chat", "embed", "rank") for word in ("--model-name", name)]
    with serve(tiny, embedder, reranker, *names, "--alias", "gpt-*=chat", "--alias", "ada[1]=embed") as server:
        client, texts = server.client, ["one", "two words", "three"]
        assert [card.id for card in client.models.list()] == ["chat", "embed", "rank"]
        assert client.chat.completions.create(model="chat", messages=HI, max_tokens=1).model == "chat"
        assert client.chat.completions.create(model="gpt-9", messages=HI, max_tokens=1).model == "chat"
        assert client.models.retrieve("ada[1]").id == "embed"

        expected = Model(embedder).embed(texts, dimensions=8)
        for given in (texts, [Model(embedder).tokenize(text) for text in texts]):
            for form in ({}, {"encoding_format": "float"}):  # the client's default is base64
                answer = client.embeddings.create(model="embed", input=given, dimensions=8, **form)
                np.testing.assert_allclose([item.embedding for item in answer.data], expected, atol=1e-6)

        scores = (ranker := Model(reranker)).rerank("which?", texts)
        body = {"query": "which?", "documents": [*texts[:2], {"text": texts[2]}], "top_n": 2}
        results = server.http.post("/v1/rerank", json=body).json()["results"]
        assert [item["index"] for item in results] == np.argsort(scores)[:0:-1].tolist()
        assert results[0]["relevance_score"] == pytest.approx(max(scores), abs=1e-5)
        assert results[0]["document"] == {"text": texts[np.argmax(scores)]}
        wait_until(lambda: server.metric("qwen_onnx_requests_total", model="embed", finish_reason="stop") == 4)

        titled = {"title": "one", "text": "two words", "year": 1}
        for more, text in [({}, "one\ntwo words"), ({"max_tokens_per_doc": 5}, "one\nt")]:
            body = {"query": "which?", "documents": [titled], "rank_fields": ["title", "text"], "priority": 1} | more
            [result] = server.http.post("/v2/rerank", json=body).json()["results"]
            assert result["relevance_score"] == pytest.approx(ranker.rerank("which?", [text])[0], abs=1e-5)
            assert result["document"] == titled
        assert server.http.post("/v2/rerank", json=body | {"rank_fields": ["year"]}).status_code == 400

        with pytest.raises(openai.NotFoundError, match="'chat', 'embed', 'rank'"):
            client.embeddings.create(model="other", input="a")
        with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
            client.chat.completions.create(model="embed", messages=HI)
        with pytest.raises(openai.BadRequestError, match="3000 tokens, and the context is 2048"):
            client.embeddings.create(model="embed", input="a" * 3000)
        cut = client.embeddings.create(model="embed", input="a" * 3000, extra_body={"truncate_prompt_tokens": 9})
        assert cut.usage.prompt_tokens == 9


@pytest.mark.parametrize("alias", ["gpt", "=out", "gpt=absent", "out=out"])
def test_a_bad_alias_is_refused(tiny, alias):
    with pytest.raises(InputError, match="the alias"):
        Service(Settings(tiny, alias=alias))


def test_the_context_is_the_models_own_as_far_as_the_budget_goes(tiny, monkeypatch):
    metadata = replace(read_metadata(tiny), max_positions=40960)
    monkeypatch.setattr("qwen_runtime.loaded.read_metadata", lambda _: metadata)
    assert Service(Settings(tiny, kernels="native")).describe().startswith("serving out: a context of 40960 tokens, ")
    assert Service(Settings(tiny, kernels="stock")).models["out"].context == 4096
    weights = (tiny.parent / metadata.data_file).stat().st_size
    monkeypatch.setattr("qwen_runtime.cache.store.usable_memory", lambda: weights + (4 << 20))
    assert Service(Settings(tiny, kernels="native", cache_type="fp32")).describe() == (
        "serving out: a context of 4096 tokens (the model allows 40960), 8 slots, up to 2 MiB of cache, "
        "native kernels; the budget for caches is 2 MiB"
    )


def test_metrics_of_the_cache_and_of_time(tiny, kernels):
    with in_process(tiny, kernels=kernels, slots=1) as server:
        ask = {"model": "m", "prompt": "a" * 1000, "max_tokens": 3, "extra_body": {"ignore_eos": True}}
        cached = sum(server.client.completions.create(**ask).usage.prompt_tokens_details.cached_tokens for _ in "ab")
        wait_until(lambda: server.metric("qwen_onnx_requests_total", model="out") == 2)
        assert server.metric("qwen_onnx_cache_hit_ratio", model="out") == cached / 2000 > 0.4
        assert server.metric("qwen_onnx_cache_held_ratio", model="out") == 0
        assert server.metric("qwen_onnx_cache_kept_ratio", model="out") == pytest.approx(0.5, abs=0.02)
        for name in ("queue", "first_token", "token"):
            assert server.metric(f"qwen_onnx_{name}_seconds_bucket", model="out", le="600.0") == 2
        assert server.http.post("/v1/completions", json={"prompt": "a" * 3000}).status_code == 400
        assert server.metric("qwen_onnx_errors_total", model="out", status="400") == 1


def test_a_suffix_fills_in_the_middle(tiny, monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<|fim_{name}|>" for name in ("prefix", "suffix", "middle", "pad")])
    prefix, suffix, middle, pad = range(TOKENIZER_SIZE, TOKENIZER_SIZE + 4)
    ask = {"model": "m", "prompt": "a<|fim_middle|>", "suffix": "b", "max_tokens": 5}
    with in_process(tiny) as server, pytest.raises(openai.BadRequestError, match="cannot fill in the middle"):
        server.client.completions.create(**ask)

    metadata = replace(read_metadata(tiny), tokenizer=tokenizer.to_str(), sampled_ids=pad + 1)
    monkeypatch.setattr("qwen_runtime.loaded.read_metadata", lambda _: metadata)
    before, after = (byte_tokenizer().encode(ask[key]).ids for key in ("prompt", "suffix"))
    ids = [prefix, *before, suffix, *after, middle]
    with in_process(tiny) as server:
        create = server.client.completions.create
        filled, plain = create(**ask), create(model="m", prompt=ids, max_tokens=5)
        assert (filled.choices[0].text, filled.usage.prompt_tokens) == (plain.choices[0].text, len(ids))
        assert plain.usage.prompt_tokens_details.cached_tokens == len(ids) - 1
        [ended] = create(**ask, logit_bias={pad: 100}).choices
        assert (ended.text, ended.finish_reason) == ("", "stop")


def test_several_models_share_one_budget_of_memory(export_of, monkeypatch, kernels):
    memory, paths = 24 << 20, [export_of(family, "--precision", "int8") for family in ("qwen3", "qwen2", "qwen3_5")]
    monkeypatch.setattr("qwen_runtime.cache.store.usable_memory", lambda: memory)
    service = Service(Settings(paths, model_name=["a", "b", "c"], kernels=kernels, slots=32))
    assert memory / 4 < sum(model.engine.runner.store.size for model in service.models.values()) <= memory / 2
