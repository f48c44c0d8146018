"""Embedders and rerankers that sentence-transformers saved, against what it makes of them when it loads them."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from checkpoints import (
    END_OF_TEXT,
    TEMPLATE,
    TURN_END,
    TURN_START,
    assert_close,
    byte_tokenizer,
    edit_json,
    export,
    load_transformers,
    make_checkpoint,
)
from qwen_export.cli import main
from qwen_runtime import Model
from qwen_runtime.format.modelfile import read_metadata
from retrievers import AFTER, BEFORE, OWN_PAIR_TEMPLATE, QWEN_PAIR_TEMPLATE

TEXTS = ["a", "The sky is blue. " * 20, "北京 is a City ", "one two three four five six seven " * 99]
PROMPTS = {"query": "Find: ", "document": ""}
IN_PARTS = "{% for m in messages %}{{ m.role }}={{ m.content[0].text | trim }}{{ sep_token }}{% endfor %}{{ mood }}"
SHORT = {"processor_kwargs": {"model_max_length": 90}}
FROM_THE_LEFT = {"processor_kwargs": {"model_max_length": 90, "truncation_side": "left"}}
SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 1024}


def plain(folder, template):
    source, tokenizer = make_checkpoint(folder / "plain", pad_token_id=END_OF_TEXT, **SMALL), byte_tokenizer()
    tokens = [("<|im_start|>", TURN_START), ("<|im_end|>", TURN_END)]
    single, pair = "$A <|im_end|>", "<|im_start|> $A <|im_start|> $B <|im_end|>"
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, tokens)
    tokenizer.save(str(source / "tokenizer.json"))
    settings = {"pad_token": "<|endoftext|>", "sep_token": "<|im_end|>", "chat_template": template}
    edit_json(source / "tokenizer_config.json", **settings)
    return str(source)


def saved(model, folder):
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def embedder(folder, template=None, pooling="lasttoken", include_prompt=True, last=modules.Normalize, **settings):
    own = {key: settings.pop(key) for key in ("truncate_dim", "default_prompt_name") if key in settings}
    parts = [modules.Transformer(plain(folder, template), **settings), modules.Pooling(64, pooling, include_prompt)]
    return saved(SentenceTransformer(modules=[*parts, last()], prompts=PROMPTS, **own), folder)


def reranker(folder, template=None, answers=None, labels=1, transformer=None, **settings):
    task = "text-generation" if answers else "sequence-classification"
    arguments = {"config_kwargs": {"num_labels": labels}, **(transformer or {})}
    first = modules.Transformer(plain(folder, template), transformer_task=task, **arguments)
    if not answers:
        first.model.score.weight.data.normal_(0, 0.1)
    return saved(CrossEncoder(modules=[first, LogitScore(*answers)] if answers else [first], **settings), folder)


def variables(**given):
    return {"processing_kwargs": {"chat_template": given}}


@pytest.mark.parametrize(
    ("settings", "version"),
    [
        ({}, 2),
        ({"pooling": "mean", "default_prompt_name": "query", **SHORT}, 2),
        ({"pooling": "mean_sqrt_len_tokens", "last": modules.Dropout, "do_lower_case": True}, 2),
        ({"include_prompt": False, "processing_kwargs": {"text": {"max_length": 40, "add_special_tokens": False}}}, 2),
        ({"truncate_dim": 24, **FROM_THE_LEFT}, 3),
        ({"template": TEMPLATE, "pooling": "mean", "include_prompt": False}, 3),
        ({"template": TEMPLATE, **FROM_THE_LEFT, **variables(add_generation_prompt=True, enable_thinking=False)}, 3),
        ({"template": IN_PARTS, "default_prompt_name": "query", **variables(mood="calm", max_length=50)}, 3),
    ],
)
def test_embeddings_match_sentence_transformers(tmp_path, settings, version):
    source = embedder(tmp_path, **settings)
    ours, theirs = Model(path := export(source, tmp_path / "out.onnx")), SentenceTransformer(str(source))
    for our_arguments, their_arguments in [
        ({}, {}),
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"prompt_name": "document"}, {"prompt_name": "document"}),
        ({"instruction": "Do"}, {"prompt": "Instruct: Do\nQuery:"}),
        ({"dimensions": 40}, {"truncate_dim": 40}),
    ]:
        expected = theirs.encode(TEXTS, normalize_embeddings=True, **their_arguments)
        assert_close(ours.embed(TEXTS, truncate=True, **our_arguments), expected)
    assert read_metadata(path).format_version == version
    assert read_metadata(path).data_bytes < 1.1 * (source / "model.safetensors").stat().st_size


def test_a_checkpoint_saved_with_nothing_but_defaults(tmp_path):
    theirs = SentenceTransformer(str(make_checkpoint(tmp_path / "plain")))
    theirs.tokenizer.pad_token = "<|endoftext|>"
    ours = Model(export(saved(theirs, tmp_path), tmp_path / "out.onnx"))
    assert_close(ours.embed(TEXTS[:3]), theirs.encode(TEXTS[:3], normalize_embeddings=True))


def test_an_embedder_in_the_form_of_older_releases(tmp_path):
    source = embedder(tmp_path, TEMPLATE)
    (source / "sentence_bert_config.json").write_text('{"max_seq_length": 30, "do_lower_case": true}')
    (source / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 64, "pooling_mode_lasttoken": true}')
    ours = Model(export(source, tmp_path / "out.onnx"))
    assert_close(ours.embed(TEXTS, truncate=True), SentenceTransformer(str(source)).encode(TEXTS))


DEFAULT = {"prompts": {"law": "Find the statute. "}, "default_prompt_name": "law"}


@pytest.mark.parametrize(
    ("settings", "version"),
    [
        ({"template": QWEN_PAIR_TEMPLATE, "answers": (9, 7)}, 2),
        ({"template": QWEN_PAIR_TEMPLATE, "answers": (9, 7), **DEFAULT}, 2),
        ({"template": QWEN_PAIR_TEMPLATE, "answers": (9,), "activation_fn": torch.nn.Identity()}, 3),
        ({"template": OWN_PAIR_TEMPLATE, "transformer": SHORT, **DEFAULT}, 3),
        ({"template": TEMPLATE, "answers": (9, 7), "transformer": variables(add_generation_prompt=True)}, 3),
        ({"template": IN_PARTS, "labels": 2, "transformer": FROM_THE_LEFT}, 3),
        ({"transformer": SHORT, **DEFAULT}, 3),
        ({"transformer": FROM_THE_LEFT, "answers": (9, 7)}, 3),
    ],
)
def test_scores_match_a_cross_encoder(tmp_path, settings, version):
    source = reranker(tmp_path, **settings)
    ours, theirs = Model(path := export(source, tmp_path / "out.onnx")), CrossEncoder(str(source))
    # With no template, a query of over half the room is cut too.
    for query in ["why?", "and why is it so? " * (1 if "template" in settings else 3)]:
        for instruction in (None, "Find it"):
            pairs, two_labels = [(query, text) for text in TEXTS], "labels" in settings
            expected = theirs.predict(pairs, prompt=instruction, apply_softmax=two_labels)
            scores = ours.rerank(query, TEXTS, instruction, truncate=True)
            assert_close(scores, expected[:, 1] if two_labels else expected)
    assert read_metadata(path).format_version == version


def test_a_checkpoint_with_a_template_for_pairs_and_no_modules(tmp_path):
    source = reranker(tmp_path, OWN_PAIR_TEMPLATE)
    for name in ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"):
        (source / name).unlink()
    edit_json(source / "config.json", sentence_transformers={"activation_fn": "torch.nn.modules.linear.Identity"})
    expected = CrossEncoder(str(source)).predict([("why?", text) for text in TEXTS[:3]])
    assert_close(Model(export(source, tmp_path / "out.onnx")).rerank("why?", TEXTS[:3]), expected)


def routed_embedder(folder):
    query, document = ([modules.Transformer(str(make_checkpoint(folder / "base")))] for _ in range(2))
    parts = [modules.Router.for_query_document(query, document), modules.Pooling(64, "lasttoken")]
    SentenceTransformer(modules=parts).save(str(folder / "saved"))
    return folder / "saved"


def router():
    return modules.Router.for_query_document([modules.Dense(64, 8)], [modules.Dense(64, 8)])


@pytest.mark.parametrize(
    ("save", "settings", "words"),
    [
        (embedder, {"pooling": "max"}, "pooling by max"),
        (embedder, {"pooling": ("mean", "lasttoken")}, "pooling by mean+lasttoken"),
        (embedder, {"pooling": "mean", "include_prompt": False}, "include_prompt"),
        (embedder, {"last": lambda: modules.Dense(64, 8)}, "Dense"),
        (embedder, {"last": lambda: modules.LayerNorm(64)}, "LayerNorm"),
        (embedder, {"last": lambda: modules.Normalize("token_embeddings")}, "module_input_name"),
        (embedder, {"query_length": 8}, "query_length"),
        (embedder, {"template": "{{ task }}" + TEMPLATE}, "variable task"),
        (embedder, {"template": TEMPLATE, **variables(restore_suffix=False)}, "restore_suffix"),
        (embedder, {"processor_kwargs": {"split_special_tokens": True}}, "split_special_tokens"),
        (embedder, {"last": router}, "Router"),
        (routed_embedder, {}, "Router"),
        (reranker, {"activation_fn": torch.nn.Tanh()}, "activation_fn"),
        (reranker, {"template": "{{ messages[0].content }}"}, "query and document"),
        (reranker, {"template": OWN_PAIR_TEMPLATE + "<|endoftext|>"}, "pad_token_id"),
        (reranker, {"transformer": {"processing_kwargs": {"text": {"truncation": "only_first"}}}}, "truncation"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, capsys, save, settings, words):
    assert main([str(save(tmp_path, **settings)), str(tmp_path / "out.onnx")]) == 1
    assert words in capsys.readouterr().err.replace(str(tmp_path), "")


@pytest.mark.parametrize("converted", [False, True])
def test_both_forms_of_reranker(tmp_path, converted):
    source, tokenizer = make_checkpoint(tmp_path / "in"), byte_tokenizer()
    no, yes = 7, 9
    saved = tokenizer.to_str().replace(f'"{tokenizer.id_to_token(no)}":{no}', f'"no":{no}')
    saved = saved.replace(f'"{tokenizer.id_to_token(yes)}":{yes}', f'"yes":{yes}')
    (source / "tokenizer.json").write_text(saved)
    causal, expected = load_transformers(source), []
    for text in TEXTS[:3]:
        ids = tokenizer.encode(f"{BEFORE}<Instruct>: Find it\n<Query>: why?\n<Document>: {text}{AFTER}").ids
        with torch.no_grad():
            expected.append(causal(torch.tensor([ids])).logits[0, -1, [no, yes]].softmax(0)[1])
    if converted:
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1)
        classifier.score.weight.data = (causal.lm_head.weight[yes] - causal.lm_head.weight[no]).detach()[None]
        classifier.save_pretrained(source)
    path = export(source, tmp_path / "out.onnx", *([] if converted else ["--task", "rerank"]))
    assert_close(Model(path).rerank("why?", TEXTS[:3], "Find it"), np.array(expected))
    assert read_metadata(path).data_bytes < 4 * (causal.num_parameters() - causal.lm_head.weight.numel() / 2)
