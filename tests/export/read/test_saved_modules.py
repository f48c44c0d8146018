"""sentence-transformers' settings, in files of its form. tests/interop has the library write them, and compares."""

import json
import shutil

import numpy as np
import pytest
import torch

from checkpoints import TEMPLATE, TURN_END, assert_close, byte_tokenizer, edit_json, export, load_transformers
from qwen_export.read.assets import read_assets
from qwen_export.read.checkpoint import Checkpoint
from qwen_runtime import InputError, Model
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.text.prompts import PromptEncoder
from qwen_runtime.text.retrieval import RetrievalEncoder
from retrievers import AFTER, BEFORE, OWN_PAIR_TEMPLATE, QWEN_PAIR_TEMPLATE

SETTINGS, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
MESSAGES = {"modality_config": {"text": {"method": "forward"}, "message": {"method": "forward", "format": "flat"}}}
DEFAULT = {"prompts": {"law": "Find the law"}, "default_prompt_name": "law"}


def list_modules(folder, **configs):
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, config) in enumerate(configs.items(), 1):
        listed.append({"idx": index, "path": f"{index}_{name}", "type": f"sentence_transformers.models.{name}"})
        (folder / f"{index}_{name}").mkdir()
        edit_json(folder / f"{index}_{name}/config.json", **config)
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


@pytest.fixture
def embedder(checkpoint):
    return list_modules(checkpoint, Pooling={"pooling_mode": "lasttoken"}, Normalize={})


@pytest.fixture
def reranker(checkpoint):
    edit_json(checkpoint / SETTINGS, model_type="CrossEncoder", **DEFAULT)
    edit_json(checkpoint / TRANSFORMER, transformer_task="text-generation", **MESSAGES)
    return list_modules(checkpoint, LogitScore={"true_token_id": 9, "false_token_id": 7})


def assets(folder, template=None):
    return read_assets(folder, Checkpoint(str(folder)).config, template=template)


def encoder_of(metadata):
    return RetrievalEncoder(metadata, PromptEncoder(metadata), metadata.max_positions, truncate=True)


def ids_of(text):
    return byte_tokenizer().encode(text).ids


def test_an_embedder_with_a_template_a_length_and_a_width(embedder, tmp_path):
    edit_json(embedder / TRANSFORMER, **MESSAGES)
    edit_json(embedder / SETTINGS, truncate_dim=8, **DEFAULT)
    edit_json(embedder / "tokenizer_config.json", model_max_length=45)
    model = Model(path := export(embedder, tmp_path / "out.onnx"))
    ids = ids_of("<|im_start|>system\nFind the law<|im_end|>\n<|im_start|>user\n" + "a" * 15 + "<|im_end|>\n")
    with torch.no_grad():
        expected = load_transformers(embedder).model(torch.tensor([ids])).last_hidden_state[0, -1, :8].numpy()
    assert_close(model.embed(["a" * 15, "a" * 99, ids], truncate=True), [expected / np.linalg.norm(expected)] * 3)
    assert model.embed(["a"], dimensions=64).shape == (1, 64)
    assert model.tokenize("<|im_end|>").count(TURN_END) == 2
    assert read_metadata(path).format_version == 3


def test_a_reranker_with_its_own_template_prompt_and_activation(reranker, tmp_path):
    edit_json(reranker / "tokenizer_config.json", chat_template=OWN_PAIR_TEMPLATE)
    edit_json(reranker / SETTINGS, activation_fn="torch.nn.modules.linear.Identity")
    with torch.no_grad():
        ids = ids_of("s: Find the law|Q: why?|d: so|<|im_start|>Fit?")
        logits = load_transformers(reranker)(torch.tensor([ids])).logits[0, -1]
    assert_close(Model(export(reranker, tmp_path / "out.onnx")).rerank("why?", [" so "]), [logits[9] - logits[7]])


def test_scores_that_are_logits_draw_a_notice_with_the_remedy(reranker, caplog):
    edit_json(reranker / "tokenizer_config.json", chat_template=QWEN_PAIR_TEMPLATE)
    edit_json(reranker / SETTINGS, activation_fn="torch.nn.modules.linear.Identity")
    assert assets(reranker).activation == "none"
    assert "set it to torch.nn.Sigmoid" in caplog.text
    edit_json(reranker / SETTINGS, activation_fn="torch.nn.Sigmoid")
    assert assets(reranker).activation == "sigmoid"


@pytest.mark.parametrize(("saved", "activation"), [("Identity", "none"), ("Sigmoid", "sigmoid")])
def test_one_label_may_be_given_as_a_number(reranker_source, tmp_path, saved, activation):
    folder, settings = shutil.copytree(reranker_source, tmp_path / "in"), {"activation_fn": f"torch.nn.{saved}"}
    edit_json(folder / "config.json", drop=["id2label"], num_labels=1, sentence_transformers=settings)
    assert assets(folder).activation == activation


def test_arguments_for_loading_that_change_no_result_pass(embedder):
    plain, model_args = assets(embedder), {"torch_dtype": "bfloat16", "attn_implementation": "flash_attention_2"}
    edit_json(embedder / TRANSFORMER, model_args=model_args, tokenizer_args={"padding_side": "left"})
    assert assets(embedder) == plain


def test_qwens_own_template_needs_no_new_format(reranker):
    edit_json(reranker / "tokenizer_config.json", chat_template=QWEN_PAIR_TEMPLATE)
    metadata = assets(reranker)
    expected = ids_of(f"{BEFORE}<Instruct>: Find the law\n<Query>: q\n<Document>: d{AFTER}")
    assert (metadata.format_version, encoder_of(metadata).pairs("q", ["d"], None)) == (2, [expected])
    edit_json(reranker / "tokenizer_config.json", chat_template=QWEN_PAIR_TEMPLATE.replace("t }}<", "t | trim }}<"))
    assert assets(reranker).format_version == 3


def test_a_given_template_is_used_and_an_instruction_is_never_dropped(reranker_source, tmp_path):
    assert assets(reranker_source).format_version == 2  # its own is for chat
    (template := tmp_path / "pair.jinja").write_text("{{ messages[-2].content }}|{{ messages[-1].content }}")
    encoder = encoder_of(assets(reranker_source, template))
    assert encoder.pairs("q", ["d"], None) == [ids_of("q|d")]
    with pytest.raises(InputError, match="no place for an instruction"):
        encoder.pairs("q", ["d"], "Find it")


def test_a_chat_template_is_left_out_unless_the_library_uses_it(embedder):
    edit_json(embedder / TRANSFORMER, do_lower_case=True, max_seq_length=4)
    metadata = assets(embedder)
    assert (metadata.format_version, encoder_of(metadata).texts("ABCDEF", None, None)) == (2, [ids_of("abcd")])
    edit_json(embedder / "tokenizer_config.json", truncation_side="left", chat_template=TEMPLATE)
    metadata = assets(embedder)
    assert (metadata.format_version, encoder_of(metadata).texts("ABCDEF", None, None)) == (3, [ids_of("cdef")])


@pytest.mark.parametrize(
    ("kind", "name", "changes", "words"),
    [
        ("embedder", SETTINGS, {"novel": 1}, "novel"),
        ("embedder", SETTINGS, {"model_type": "SparseEncoder"}, "model_type"),
        ("embedder", SETTINGS, {"truncate_dim": 8, "similarity_fn_name": "dot"}, "similarity_fn_name"),
        ("embedder", TRANSFORMER, {"novel": 1}, "novel"),
        ("embedder", TRANSFORMER, {"modality_config": {"novel": {}}}, "novel"),
        ("embedder", TRANSFORMER, {"modality_config": {"text": {"method_output_name": "x"}}}, "method_output_name"),
        ("embedder", TRANSFORMER, {"processing_kwargs": {"text": {"novel": 1}}}, "novel"),
        ("embedder", TRANSFORMER, {"config_args": {"is_causal": False}}, "is_causal"),
        ("embedder", TRANSFORMER, {"document_length": 9}, "document_length"),
        ("embedder", "1_Pooling/config.json", {"pooling_mode_novel": True}, "pooling_mode_novel"),
        ("embedder", "2_Normalize/config.json", {"novel": 1}, "novel"),
        ("reranker", "1_LogitScore/config.json", {"novel": 1}, "novel"),
        ("reranker", SETTINGS, {"activation_fn": "mine.Sigmoid"}, "activation_fn"),
        ("reranker", "tokenizer_config.json", {"chat_template": "{{ messages[0].content }}"}, "query and document"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(request, kind, name, changes, words):
    edit_json((folder := request.getfixturevalue(kind)) / name, **changes)
    with pytest.raises(InputError, match=f": .*{words}"):
        (assets(folder), Checkpoint(str(folder)).head())
