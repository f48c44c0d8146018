"""Embedding and reranking in the one loop. tests/interop compares them with their references."""

import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import processors

from checkpoints import (
    END_OF_TEXT,
    assert_close,
    byte_tokenizer,
    chunked_logits,
    export,
    load_transformers,
    make_checkpoint,
    some_ids,
)
from qwen_runtime import InputError, Model
from qwen_runtime.cli.generate import main
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.prepare.reading import make_relevances
from scripted import spy_on_steps

TEXTS = ["a", "", "some more words " * 30, "北京 <|im_end|>", "some more words"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, tokenizer = make_checkpoint(tmp_path_factory.mktemp("embedder")), byte_tokenizer()
    ending = [("<|endoftext|>", END_OF_TEXT)]
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=ending)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def embedder(source, tmp_path_factory):
    return export(source, tmp_path_factory.mktemp("out") / "e.onnx", "--task", "embed", "--precision", "int8")


@pytest.fixture(scope="module")
def reranker(reranker_source, tmp_path_factory):
    return export(reranker_source, tmp_path_factory.mktemp("out") / "r.onnx", "--precision", "int8")


def test_embeddings_are_the_last_hidden_state_and_need_no_padding(source, embedder, kernels):
    model = Model(embedder, kernels=kernels)
    steps, ids = spy_on_steps(model), [model.tokenize(text) for text in TEXTS]
    vectors = model.embed(TEXTS)
    assert (vectors.shape, vectors.dtype) == ((5, 64), np.float32)
    assert sum(step.new for step in steps) <= sum(map(len, ids))
    assert kernels == "stock" or max(step.spans for step in steps) > 2
    assert [sum(token >= END_OF_TEXT for token in each) for each in ids] == [1] * 5
    with torch.no_grad():
        body = load_transformers(source).model
        expected = torch.stack([body(torch.tensor([each])).last_hidden_state[0, -1] for each in ids])
    assert ((vectors * torch.nn.functional.normalize(expected).numpy()).sum(1) > 0.999).all()
    assert read_metadata(embedder).verification["cosine"] > 0.999


def test_a_plain_export_embeds_as_transformers_does(source, tmp_path):
    path = export(source, tmp_path / "out.onnx", "--task", "embed")
    ids, body = [Model(path).tokenize(text) for text in TEXTS], load_transformers(source).model
    with torch.no_grad():
        expected = torch.stack([body(torch.tensor([each])).last_hidden_state[0, -1] for each in ids])
    for kernels in ("native", "stock"):
        assert_close(Model(path, kernels=kernels).embed(TEXTS), torch.nn.functional.normalize(expected))


def test_a_plain_export_reranks_as_transformers_does(reranker_source, tmp_path):
    path = export(reranker_source, tmp_path / "out.onnx")
    ids = some_ids(40)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(reranker_source, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs.score(theirs.model(torch.tensor([ids])).last_hidden_state[0])
    for kernels in ("native", "stock"):
        assert_close(chunked_logits(path, ids, 17, kernels=kernels), expected)


def test_instructions_dimensions_and_ids(embedder):
    model = Model(embedder)
    [whole] = model.embed(["Instruct: find it\nQuery:why?"])
    assert (model.embed(["why?"], "find it") == whole).all()
    np.testing.assert_allclose(model.embed("why?", "find it", 16), [whole[:16] / np.linalg.norm(whole[:16])], atol=1e-6)
    ids = model.tokenize("why?")
    assert (model.embed([ids, ids[:-1]]) == model.embed(["why?"])).all()
    assert model.embed([]).shape == (0, 64)
    for bad in ({"dimensions": 65}, {"dimensions": 0}, {"prompt_name": "query"}, {"instruction": 1}):
        with pytest.raises(InputError):
            model.embed(["a"], **bad)


def test_long_text_is_refused_or_cut_before_its_ending(embedder, reranker):
    model = Model(embedder, context=20)
    with pytest.raises(InputError, match=r"text 1 makes 21 tokens.*truncate"):
        model.embed(["a" * 19, "a" * 20])
    with pytest.raises(InputError, match="over 20 tokens"):
        model.embed(["a" * 2**20])
    assert (model.embed(["ab" * 99], truncate=True) == model.embed(["ab" * 9 + "a"])).all()

    [empty] = make_relevances(Model(reranker)._loaded, "q", [""])
    model = Model(reranker, context=empty.prompt_tokens + 4)
    with pytest.raises(InputError, match="document 0"):
        model.rerank("q", ["abcde"])
    assert model.rerank("q", ["abcde"], truncate=True) == model.rerank("q", ["abcd"])
    with pytest.raises(InputError, match="shorten the query"):
        model.rerank("q" * 9, ["a"], truncate=True)


def test_a_rerankers_query_is_computed_once(reranker, kernels):
    model, query = Model(reranker, kernels=kernels), "what {document} is it? " * 9
    steps, documents = spy_on_steps(model), [f"{n} is the answer" for n in range(12)]
    scores = model.rerank(query, documents)
    [alone] = make_relevances(model._loaded, query, documents[:1])
    assert sum(step.new for step in steps) < alone.prompt_tokens + 11 * 50
    assert scores[::5] == pytest.approx([Model(reranker).rerank(query, [d])[0] for d in documents[::5]], abs=0.02)
    assert 0 < min(scores) < max(scores) < 1


def test_a_file_for_another_task_says_what_it_is_for(embedder, reranker, model, capsys):
    for wrong, words in [
        (lambda: Model(embedder).generate("hi"), "Model.embed"),
        (lambda: Model(embedder).logits([1]), "Model.embed"),
        (lambda: Model(reranker).embed(["hi"]), "Model.rerank"),
        (lambda: model.rerank("q", ["a"]), "Model.generate.*--task rerank"),
    ]:
        with pytest.raises(InputError, match=words):
            wrong()
    assert main([str(embedder), "--prompt", "hi"]) == 1
    assert "makes embeddings" in capsys.readouterr().err
    assert read_metadata(embedder).format_version == 2


def test_batch_files(embedder, reranker, tmp_path, capsys):
    def run(path, *lines):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        assert main([str(path), "--batch", str(tmp_path / "in.jsonl")]) == 1
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    first, bad, bare = run(embedder, {"id": 7, "text": "a", "dimensions": 4}, {"text": "a", "seed": 1}, "b")
    assert (first["id"], first["embedding"]) == (7, Model(embedder).embed(["a"], dimensions=4)[0].tolist())
    assert "seed" in bad["error"]
    assert bare["embedding"] == Model(embedder).embed(["b"])[0].tolist()
    good, bad = run(reranker, {"query": "q", "documents": ["a", "b"]}, {"query": "q"})
    assert good["scores"] == Model(reranker).rerank("q", ["a", "b"])
    assert "documents" in bad["error"]


@pytest.mark.parametrize("flags", [["--temperature", "0"], ["--no-think"], ["--system", "Be brief."]])
def test_flags_for_generating_are_refused_by_name(embedder, tmp_path, capsys, flags):
    (tmp_path / "in.jsonl").write_text('"a"')
    assert main([str(embedder), "--batch", str(tmp_path / "in.jsonl"), *flags]) == 1
    printed = capsys.readouterr()
    assert (printed.out, f"{flags[0]} is for models that generate" in printed.err) == ("", True)
