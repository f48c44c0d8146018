"""The hybrids and the mixtures of experts, against transformers."""

import json
import re
import shutil

import onnx
import pytest
import torch

from checkpoints import (
    NEWER_FAMILIES,
    assert_close,
    chunked_logits,
    cut,
    edit_json,
    edit_tensors,
    export,
    growing_cache_logits,
    make_checkpoint,
    some_ids,
    transformers_logits,
)
from eager import eager_logits
from qwen_export.cli import main
from qwen_export.quantize.calibration import Calibrator
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.config import read_config
from qwen_export.recipe import Recipe
from qwen_export.verify.errors import rounding_steps
from qwen_runtime import InputError, Model
from qwen_runtime.format.modelfile import read_metadata

IDS = some_ids(70)  # more than one chunk of the delta rule


@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_fp32_agrees_cached_and_uncached(checkpoint_of, export_of, family):
    expected = transformers_logits(checkpoint_of(family), IDS)
    for size in (1, 2, 17, len(IDS)):
        assert_close(eager_logits(checkpoint_of(family), cut(IDS, size)), expected)
        assert_close(growing_cache_logits(export_of(family), cut(IDS, size)), expected)
        for kernels in ("native", "stock"):
            assert_close(chunked_logits(export_of(family), IDS, size, kernels=kernels), expected)


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_5_moe"])
def test_the_portable_graph_agrees(checkpoint_of, export_of, family):
    path = export_of(family, "--graph", "portable")
    onnx.checker.check_model(path, full_check=True)
    for size in (1, 17):
        assert_close(growing_cache_logits(path, cut(IDS, size)), transformers_logits(checkpoint_of(family), IDS))


@pytest.mark.parametrize(
    ("family", "flags", "most_kl"),
    [
        ("qwen2_moe", "int8", 0.002),
        ("qwen3_moe", "int4", 0.1),
        ("qwen3_next", "int4 --no-calibration", 0.3),
        ("qwen3_next", "int8 --graph portable", 0.005),
        ("qwen3_5", "int8", 0.005),
        ("qwen3_5_moe", "int4", 0.1),
    ],
)
def test_quantized_exports_stay_close_on_every_kernel(checkpoint_of, export_of, family, flags, most_kl):
    path = export_of(family, "--precision", *flags.split())
    original = torch.from_numpy(transformers_logits(checkpoint_of(family), IDS)).log_softmax(-1)
    for kernels in ["stock"] if "portable" in flags else ["stock", "native"]:
        ours = torch.from_numpy(Model(path, kernels=kernels).logits(IDS)).log_softmax(-1)
        assert (original.exp() * (original - ours)).sum(-1).mean() < most_kl


def test_an_expert_that_calibration_never_reaches_is_still_rounded(tmp_path):
    def hide_the_last_experts(tensors):
        tensors["model.layers.0.mlp.gate.weight"].zero_()  # all tie, so the same two always win

    folder = make_checkpoint(tmp_path / "in", "qwen3_moe", num_hidden_layers=1)
    edit_tensors(folder, hide_the_last_experts)
    stages = list((checkpoint := Checkpoint(str(folder))).stages())
    calibrator = Calibrator(checkpoint.config, torch.tensor([IDS]), Recipe("int4"))
    _, rounded = (calibrator.advance(stage) for stage in stages[:2])
    for name in (name for name in rounded.weights if name.startswith("experts.")):
        assert rounding_steps(stages[1].weights[name], rounded.weights[name]) < 0.5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_moe", {"norm_topk_prob": True, "qkv_bias": False, "mlp_only_layers": []}),
        ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2}),
        ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1], "linear_conv_kernel_dim": 3}),
        ("qwen3_5", {"layer_types": None, "full_attention_interval": 2, "partial_rotary_factor": 0.5}),
        ("qwen3_5", {"attention_bias": True, "tie_word_embeddings": True}),
    ],
    ids=json.dumps,
)
def test_settings(tmp_path, family, settings):
    folder = make_checkpoint(tmp_path, family, **settings)
    assert_close(eager_logits(folder, cut(IDS, 33)), transformers_logits(folder, IDS))


def test_the_layout_of_the_hub(checkpoint_of, tmp_path, caplog):
    """Multimodal, with stacked experts and an MTP layer."""

    def as_on_the_hub(tensors):
        for stem in {key.partition(".experts.")[0] for key in tensors if ".experts." in key}:
            gate, up, down = (
                torch.stack([tensors.pop(f"{stem}.experts.{number}.{kind}_proj.weight") for number in range(6)])
                for kind in ("gate", "up", "down")
            )
            tensors |= {f"{stem}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.experts.down_proj": down}
        renamed = {
            re.sub(r"^model\.(language_model\.)?", "model.language_model.", key): tensors[key] for key in tensors
        }
        others = ["mtp.layers.0.input_layernorm.weight", "model.visual.blocks.0.norm1.weight"]
        return renamed | {key: torch.ones(64) for key in others}

    folder = shutil.copytree(checkpoint_of("qwen3_5_moe"), tmp_path / "in")
    edit_tensors(folder, as_on_the_hub)
    inner = json.loads((folder / "config.json").read_text())
    inner["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    del inner["architectures"]
    outer = {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "image_token_id": 300,
    }
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": inner, "vision_config": {"depth": 1}}))
    assert_close(
        Model(export(folder, tmp_path / "out.onnx")).logits(IDS), transformers_logits(checkpoint_of("qwen3_5_moe"), IDS)
    )
    assert "1 vision tensors are skipped" in caplog.text
    assert "1 MTP tensors are skipped" in caplog.text


def test_only_a_file_with_recurrent_state_is_of_format_2(export_of):
    assert read_metadata(export_of("qwen3_moe")).to_entries()["qwen_onnx.format_version"] == "1"
    assert read_metadata(export_of("qwen3_5")).to_entries()["qwen_onnx.format_version"] == "2"
    graph = onnx.load(export_of("qwen3_5"), load_external_data=False).graph
    assert [value.name for value in graph.input][5:8] == ["past.1.conv", "past.1.recurrent", "past_key_values.2.key"]
    assert [value.name for value in graph.output][1:3] == ["present.0.conv", "present.0.recurrent"]


@pytest.mark.parametrize(
    "changes",
    [
        {"attn_output_gate": False},
        {"linear_num_key_heads": 3},
        {"layer_types": ["linear_attention"] * 3},
        {"norm_topk_prob": False},
        {"num_experts_per_tok": 7},
        {"use_sliding_window": True},
        {"moe_router_bias": True},
    ],
    ids=json.dumps,
)
def test_what_is_not_computed_is_refused_by_name(checkpoint_of, tmp_path, changes):
    path = shutil.copyfile(checkpoint_of("qwen3_5_moe") / "config.json", tmp_path / "config.json")
    edit_json(path, **changes)
    with pytest.raises(InputError, match=f"{next(iter(changes))} is"):
        read_config(path)


@pytest.mark.parametrize(
    ("family", "flags", "words"),
    [
        ("qwen3_5", "--device cuda", "DeltaNet layers have no 16-bit graph"),
        ("qwen3_moe", "--device cuda --precision int8", "quantized experts"),
        ("qwen3_moe", "--layout hub", "--layout hub takes dense"),
    ],
)
def test_a_target_without_the_kernels_is_refused(checkpoint_of, tmp_path, capsys, family, flags, words):
    assert main([str(checkpoint_of(family)), str(tmp_path / "out.onnx"), *flags.split()]) == 1
    assert words in capsys.readouterr().err


def test_experts_for_cuda_are_wired_right(export_of):
    assert read_metadata(export_of("qwen2_moe", "--device", "cuda")).verification["exact_error"] < 1e-5
