"""transformers, our eager model and the ONNX file agree at 1e-5, on both kinds of kernels."""

import base64
import statistics

import onnx
import pytest
import torch

from checkpoints import (
    FAMILIES,
    assert_close,
    chunked_logits,
    cut,
    edit_tensors,
    export,
    growing_cache_logits,
    load_transformers,
    make_checkpoint,
    shared_cache_logits,
    some_ids,
    stock_runner,
    transformers_logits,
)
from eager import eager_logits
from qwen_export.model.float_forms import FloatForm
from qwen_export.model.ops.fused import FusedOps
from qwen_export.read.checkpoint import Checkpoint
from qwen_runtime import Model
from qwen_runtime.format.modelfile import read_metadata

IDS = some_ids(37)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [1, 2, 5, 17, len(IDS)])
def test_all_three_agree_for_any_chunk_size(checkpoint_of, export_of, family, size):
    expected, chunks = transformers_logits(checkpoint_of(family), IDS), cut(IDS, size)
    assert_close(eager_logits(checkpoint_of(family), chunks), expected)
    assert_close(shared_cache_logits(export_of(family), chunks), expected)
    assert_close(growing_cache_logits(export_of(family), chunks), expected)
    assert_close(chunked_logits(export_of(family), IDS, size, kernels="native"), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_those_of_transformers(checkpoint_of, export_of, family, kernels):
    expected = load_transformers(checkpoint_of(family)).generate(
        torch.tensor([IDS]), max_new_tokens=20, do_sample=False, suppress_tokens=list(range(263, 320))
    )
    model = Model(export_of(family), kernels=kernels)
    assert model.generate(IDS, max_new_tokens=20).token_ids == expected[0, len(IDS) :].tolist()


@pytest.mark.parametrize(
    ("dtype", "held"), [(torch.bfloat16, FloatForm.INDEXED), (torch.float16, FloatForm.FLOAT16)], ids=str
)
def test_half_precision_checkpoints(tmp_path, dtype, held):
    """One matrix is as a merged adapter leaves it, and it alone takes 32 bits."""
    folder = make_checkpoint(tmp_path / "in", "qwen2_moe", dtype, tie_word_embeddings=True)
    merged = "model.layers.0.self_attn.o_proj.weight"
    edit_tensors(folder, lambda tensors: tensors | {merged: tensors[merged].float() * 1.001})
    path, compact = export(folder, tmp_path / "out.onnx"), export(folder, tmp_path / "compact.onnx", "--compact")
    for kernels in ("native", "stock"):
        assert_close(Model(path, kernels=kernels).logits(IDS), transformers_logits(folder, IDS))
    graph = onnx.load_from_string(base64.b64decode(read_metadata(path).native_graph)).graph
    forms = [each.i for node in graph.node for each in node.attribute if each.name.endswith("held")]
    assert (forms.count(FloatForm.FLOAT32), statistics.mode(forms)) == (1, held)
    assert (Model(compact).logits(IDS) == Model(path).logits(IDS)).all()
    assert read_metadata(compact).data_bytes < 0.65 * read_metadata(path).data_bytes


def test_only_the_wanted_logits_are_computed(tiny, model):
    session = stock_runner(tiny).session
    assert_close(session.forward(0, [IDS], [0], keep=3)[0], model.logits(IDS)[-3:])


def test_the_graph_is_fused_and_names_no_local_path(export_of):
    path = export_of("qwen2")
    graph = onnx.load(path, load_external_data=False).graph
    kinds = [node.op_type for node in graph.node]
    assert kinds.count("GroupQueryAttention") == 2
    assert kinds.count("MatMul") == 2 * 4
    assert kinds.count("SkipSimplifiedLayerNormalization") == 4
    assert [value.name for value in graph.input][:5] == [
        "input_ids",
        "attention_mask",
        "num_logits_to_keep",
        "past_key_values.0.key",
        "past_key_values.0.value",
    ]
    offsets = [int(e.value) for tensor in graph.initializer for e in tensor.external_data if e.key == "offset"]
    assert offsets
    assert all(offset % 4096 == 0 for offset in offsets)
    assert b".py" not in path.read_bytes()


def test_fused_operators_refuse_to_run_eagerly(checkpoint):
    with pytest.raises(RuntimeError, match="only be exported"):
        FusedOps(Checkpoint(str(checkpoint)).config).silu(torch.ones(3))
