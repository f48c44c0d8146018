"""Embedders against sentence-transformers, and both forms of reranker against transformers."""

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from checkpoints import (
    END_OF_TEXT,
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

TEXTS = ["a", "The sky is blue. " * 20, "北京 is a city"]
BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def embedder(folder, pooling):
    source, tokenizer = make_checkpoint(folder / "plain"), byte_tokenizer()
    ending = [("<|endoftext|>", END_OF_TEXT)]
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=ending)
    tokenizer.save(str(source / "tokenizer.json"))
    edit_json(source / "tokenizer_config.json", drop=["chat_template"], pad_token="<|endoftext|>")
    parts = [modules.Transformer(str(source)), modules.Pooling(64, pooling), modules.Normalize()]
    model = sentence_transformers.SentenceTransformer(modules=parts, prompts={"query": "Find: ", "document": ""})
    model.save(str(folder / "saved"), create_model_card=False)
    return model, folder / "saved"


@pytest.mark.parametrize("pooling", ["lasttoken", "mean"])
def test_embeddings_match_sentence_transformers(tmp_path, pooling):
    theirs, source = embedder(tmp_path, pooling)
    ours = Model(path := export(source, tmp_path / "out.onnx"))
    assert ours.info.task == "embed"
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS))
    assert_close(ours.embed(TEXTS, prompt_name="query"), theirs.encode(TEXTS, prompt_name="query"))
    assert_close(ours.embed(TEXTS, dimensions=8), theirs.encode(TEXTS, truncate_dim=8, normalize_embeddings=True))
    theirs.max_seq_length = 30
    assert_close(Model(path, context=30).embed(TEXTS, truncate=True), theirs.encode(TEXTS))
    assert read_metadata(path).data_bytes < 1.1 * (source / "model.safetensors").stat().st_size


def test_a_pooling_that_is_not_computed_is_refused(tmp_path, capsys):
    assert main([str(embedder(tmp_path, "max")[1]), str(tmp_path / "out.onnx")]) == 1
    assert "pooling by max" in capsys.readouterr().err


@pytest.mark.parametrize("converted", [False, True])
def test_both_forms_of_reranker(tmp_path, converted):
    source, tokenizer = make_checkpoint(tmp_path / "in"), byte_tokenizer()
    no, yes = 7, 9
    saved = tokenizer.to_str().replace(f'"{tokenizer.id_to_token(no)}":{no}', f'"no":{no}')
    saved = saved.replace(f'"{tokenizer.id_to_token(yes)}":{yes}', f'"yes":{yes}')
    (source / "tokenizer.json").write_text(saved)
    causal, expected = load_transformers(source), []
    for text in TEXTS:
        ids = tokenizer.encode(f"{BEFORE}<Instruct>: Find it\n<Query>: why?\n<Document>: {text}{AFTER}").ids
        with torch.no_grad():
            expected.append(causal(torch.tensor([ids])).logits[0, -1, [no, yes]].softmax(0)[1])
    if converted:
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1)
        classifier.score.weight.data = (causal.lm_head.weight[yes] - causal.lm_head.weight[no]).detach()[None]
        classifier.save_pretrained(source)
    path = export(source, tmp_path / "out.onnx", *([] if converted else ["--task", "rerank"]))
    assert_close(Model(path).rerank("why?", TEXTS, "Find it"), np.array(expected))
    assert read_metadata(path).data_bytes < 4 * (causal.num_parameters() - causal.lm_head.weight.numel() / 2)
