"""ort-serve's flags, its log, and several models behind one port."""

import numpy as np
import openai
import pytest

from checkpoints import export
from qwen_runtime import InputError, Model
from qwen_runtime.server.service import Service
from qwen_runtime.server.settings import Settings
from servers import in_process, serve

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
    with serve(tiny, embedder, reranker, *names) as server:
        client, texts = server.client, ["one", "two words", "three"]
        assert [card.id for card in client.models.list()] == ["chat", "embed", "rank"]
        assert client.chat.completions.create(model="chat", messages=HI, max_tokens=1).model == "chat"

        expected = Model(embedder).embed(texts, dimensions=8)
        for given in (texts, [Model(embedder).tokenize(text) for text in texts]):
            for form in ({}, {"encoding_format": "float"}):  # the client's default is base64
                answer = client.embeddings.create(model="embed", input=given, dimensions=8, **form)
                np.testing.assert_allclose([item.embedding for item in answer.data], expected, atol=1e-6)

        scores = Model(reranker).rerank("which?", texts)
        body = {"query": "which?", "documents": [*texts[:2], {"text": texts[2]}], "top_n": 2}
        results = server.http.post("/v1/rerank", json=body).json()["results"]
        assert [item["index"] for item in results] == np.argsort(scores)[:0:-1].tolist()
        assert results[0]["relevance_score"] == pytest.approx(max(scores), abs=1e-5)
        assert results[0]["document"] == {"text": texts[np.argmax(scores)]}

        with pytest.raises(openai.NotFoundError, match="'chat', 'embed', 'rank'"):
            client.embeddings.create(model="other", input="a")
        with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
            client.chat.completions.create(model="embed", messages=HI)
        with pytest.raises(openai.BadRequestError, match="3000 tokens, and the context is 2048"):
            client.embeddings.create(model="embed", input="a" * 3000)
        cut = client.embeddings.create(model="embed", input="a" * 3000, extra_body={"truncate_prompt_tokens": 9})
        assert cut.usage.prompt_tokens == 9


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_several_models_share_one_budget_of_memory(export_of, monkeypatch, kernels):
    memory, paths = 24 << 20, [export_of(family, "--precision", "int8") for family in ("qwen3", "qwen2", "qwen3_5")]
    monkeypatch.setattr("qwen_runtime.backend.choose.usable_memory", lambda: memory)
    service = Service(Settings(paths, model_name=["a", "b", "c"], kernels=kernels, slots=32))
    assert memory / 4 < sum(model.engine.runner.session.cache_bytes for model in service.models.values()) <= memory / 2
