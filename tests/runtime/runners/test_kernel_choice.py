"""Which kernels run, what is said about it, and that the native ones take every kind of model."""

import numpy as np
import onnx
import pytest

from checkpoints import edit_tensors, export, make_checkpoint, some_ids, transformers_logits
from qwen_runtime import InputError, Model, QwenOnnxError
from qwen_runtime.cli.generate import main
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.runners.native import library

INT8 = ("--precision", "int8")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}


@pytest.fixture
def path(export_of):
    return export_of("qwen3", *INT8)


@pytest.mark.parametrize(("flags", "ran"), [([], "native"), (["--kernels", "stock"], "stock")])
def test_the_statistics_line_says_which_ran(path, capsys, caplog, flags, ran):
    assert main([str(path), "--prompt", "hi", "--max-new-tokens", "2", *flags]) == 0
    assert f"{ran} kernels" in capsys.readouterr().err
    assert not caplog.text


def test_the_plain_export_runs_natively_with_a_float_cache(tiny, export_of):
    for path in (tiny, export_of("qwen3", "--no-verify")):
        assert (Model(path).info.kernels, Model(path).info.cache_type) == ("native", "fp32")


def test_a_portable_export_stays_on_stock_kernels(export_of, caplog):
    path = export_of("qwen3", "--graph", "portable")
    caplog.clear()
    assert Model(path).info.kernels == "stock"
    assert not caplog.text
    with pytest.raises(InputError, match="with the fused graph"):
        Model(path, kernels="native")
    with pytest.raises(InputError, match="int8 needs the native ones"):
        Model(path, cache_type="int8")


def test_without_the_library_auto_says_so_and_native_fails(path, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv(library.PATH_VARIABLE, str(tmp_path / "missing.so"))
    assert Model(path).info.kernels == "stock"
    assert "install a C++ compiler" in caplog.text
    with pytest.raises(InputError, match="were not built"):
        Model(path, kernels="native")


def test_a_single_file_runs_natively_until_another_tool_rewrites_it(checkpoint, tmp_path, path, caplog):
    single = export(checkpoint, tmp_path / "one.onnx", *INT8, "--single-file")
    assert (Model(single, kernels="native").logits(some_ids(9)) == Model(path).logits(some_ids(9))).all()
    model = onnx.load(single)
    model.graph.doc_string = "moves the weights"
    onnx.save(model, single)
    assert Model(single).info.kernels == "stock"
    assert "rewritten" in caplog.text


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
        ("qwen3", {"rope_parameters": YARN, "tie_word_embeddings": True, "vocab_size": 333}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_size": 80, "num_key_value_heads": 1}),
    ],
)
def test_the_native_graph_agrees_with_transformers(tmp_path, family, settings):
    folder, ids = make_checkpoint(tmp_path / "in", family, **settings), some_ids(300)
    logits = Model(export(folder, tmp_path / "out.onnx", *INT8), kernels="native").logits(ids)
    expected = transformers_logits(folder, ids)
    assert np.linalg.norm(logits - expected) < 0.04 * np.linalg.norm(expected)


def test_values_past_16_bits_get_a_wider_cache_or_an_error(checkpoint, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"] *= 1e6
        tensors["model.layers.1.self_attn.o_proj.weight"] /= 1e6

    edit_tensors(checkpoint, enlarge)
    path = export(checkpoint, tmp_path / "out.onnx", *INT8)
    assert read_metadata(path).verification["native"]["fp16_cache_kl"] is None
    assert Model(path).info.cache_type == "fp32"
    with pytest.raises(QwenOnnxError, match="--cache-type fp32"):
        Model(path, cache_type="fp16").generate("hi")
