"""Quantized releases against each format's own dequantizing code."""

import importlib.util
import shutil
import sys
from functools import cache, partial
from pathlib import Path
from unittest.mock import MagicMock, patch

import compressed_tensors
import numpy as np
import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from checkpoints import (
    assert_close,
    edit_json,
    edit_tensors,
    export,
    growing_cache_logits,
    make_checkpoint,
    some_ids,
    transformers_logits,
)
from quantizers import awq as our_awq
from quantizers import gptq as our_gptq
from qwen_export.cli import main
from qwen_export.quantize.carry import carry
from qwen_export.read.checkpoint import Checkpoint
from qwen_runtime import Model
from qwen_runtime.format.modelfile import read_metadata

IDS, GROUP = some_ids(24), 32


@cache
def oracle(name):
    """One file of a package, without the package's imports."""
    helpers = MagicMock(requires_generic_bit_packing=lambda _: False, SUPPORTED_BITS=(4, 8))
    stubs = dict.fromkeys(["auto_round", "auto_round.utils", "auto_round.utils.bit_packing"], helpers)
    if name.endswith("_zp"):
        stubs["auto_round_extension.torch.qlinear_torch"] = oracle(name.removesuffix("_zp"))
    spec = importlib.util.spec_from_file_location("oracle", Path(__file__).parents[2] / f"build/oracles/{name}.py")
    with patch.dict(sys.modules, stubs):
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def words(*shape, mask=-1):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32) & mask


def awq(weight):
    rows, columns = weight.shape
    parts = {"qweight": words(columns, rows // 8), "qzeros": words(columns // GROUP, rows // 8)}
    parts["scales"] = (0.01 + 0.01 * torch.rand(columns // GROUP, rows)).half()
    dequantize = oracle("awq/utils/packing_utils").dequantize_gemm
    return parts, dequantize(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, GROUP).T


def gptq(weight, bits=4, v2=False, ordered=False, zero_mask=-1):
    rows, columns = weight.shape
    kind = oracle("auto_round_extension/torch/qlinear_torch" + ("" if v2 else "_zp")).QuantLinear
    layers = [kind(bits, GROUP, columns, 32, False, g_idx=True) for _ in range(rows // 32)]  # it fails on tall ones
    for layer in layers:
        layer.qweight, layer.qzeros = words(*layer.qweight.shape), words(*layer.qzeros.shape, mask=zero_mask)
        layer.scales = ((1 + torch.rand(layer.scales.shape)) * 0.16 / 2**bits).half().float()
        if ordered:  # matrices that share an input share an order, as calibration gives them
            layer.g_idx = layer.g_idx[torch.randperm(columns, generator=torch.Generator().manual_seed(0))]
    parts = {name: torch.cat([getattr(layer, name) for layer in layers], 1) for name in ("qweight", "qzeros", "scales")}
    parts |= {"scales": parts["scales"].half(), "g_idx": layers[0].g_idx}
    return parts, torch.cat([layer(torch.eye(columns)).T for layer in layers])


def fp8(weight):
    codes, scales = (weight * 500).to(torch.float8_e4m3fn), 0.001 + 0.002 * torch.rand([n // 32 for n in weight.shape])
    return {"weight": codes, "weight_scale_inv": scales}, Fp8Dequantize(None)._dequantize_one(codes, scales).float()


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
FORMATS = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "version": "GEMM"}, "int4"),
    "gptq": (partial(gptq, zero_mask=~0x11111111), GPTQ, "int4"),
    "gptq with a zero point of 16": (gptq, GPTQ, None),
    "gptq v2": (partial(gptq, v2=True), GPTQ | {"checkpoint_format": "gptq_v2"}, "int4"),
    "gptq act-order": (partial(gptq, ordered=True, zero_mask=~0x11111111), GPTQ | {"desc_act": True}, "int4"),
    "gptq 8": (partial(gptq, bits=8, zero_mask=~0x01010101), GPTQ | {"bits": 8}, "int8"),
    "fp8": (fp8, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}, "int8"),
}
COMPRESSED = {
    "4 bits": ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": GROUP}),
    "4 bits with zero points": (
        "pack-quantized",
        {"num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": False},
    ),
    "8 bits by row": ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
    "8 bits unpacked": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "fp8 by row": ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
}


def release(folder, quantize, config, family="qwen2"):
    """A quantized checkpoint, and the logits of its dequantized twin."""
    source = make_checkpoint(folder / "source", family)
    twin, floats = shutil.copytree(source, folder / "twin"), {}

    def replace(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            parts, dequantized = quantize(tensors.pop(name))
            floats[name] = dequantized.contiguous()
            tensors |= {name.removesuffix("weight") + kind: part.contiguous() for kind, part in parts.items()}

    edit_tensors(source, replace)
    edit_tensors(twin, lambda tensors: tensors | floats)
    edit_json(source / "config.json", quantization_config=config)
    return source, transformers_logits(twin, IDS)


def check(source, expected, precision, capsys):
    assert_close(Model(export(source, source / "fp32.onnx", "--precision", "fp32")).logits(IDS), expected)
    model = Model(path := export(source, source / "default.onnx"))
    assert model.info.kernels == "native"
    assert precision in (None, model.info.precision)
    # Rounding the codes again would cost several times what 8-bit tables and activations do.
    for logits in (model.logits(IDS), growing_cache_logits(path, [IDS])):
        assert np.linalg.norm(logits - expected) < 0.05 * np.linalg.norm(expected)
    if "fp8" not in source.parent.name:
        assert read_metadata(path).origin["rounding"] == "carried over"
        stage = (checkpoint := Checkpoint(str(source))).layer(1)
        for name, carried in carry(checkpoint, stage).weights.items():
            assert torch.equal(carried.float(), stage.weights[name].float())
    assert ("rounds them twice" in capsys.readouterr().err) == ("fp8" in source.parent.name)


@pytest.mark.parametrize("name", FORMATS)
def test_a_release_matches_its_oracle_and_carries_over(tmp_path, capsys, name):
    quantize, config, precision = FORMATS[name]
    check(*release(tmp_path / name, quantize, config), precision, capsys)


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors(tmp_path, capsys, name):
    form, weights = COMPRESSED[name]
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights, format=form)
    compressor = compressed_tensors.BaseCompressor.get_value_from_registry(form)

    def quantize(weight):
        groups = weight.unflatten(1, (-1, weights.get("group_size", weight.shape[1])))
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        parts = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return parts, compressor.decompress(dict(parts), scheme)["weight"].float()

    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=form, ignore=["lm_head"])
    saved = config.model_dump(mode="json")
    check(*release(tmp_path / name, quantize, saved), f"int{weights['num_bits']}", capsys)


@pytest.mark.parametrize("less", [0, 1])
def test_the_layouts_that_the_quick_tests_write_are_theirs(less):
    weight = torch.randn(32, 64)
    parts, floats = our_gptq(weight, symmetric=False, less=less)
    layer = oracle("auto_round_extension/torch/qlinear_torch" + "_zp" * less).QuantLinear(4, GROUP, 64, 32, False)
    layer.qweight, layer.qzeros, layer.scales = parts["qweight"], parts["qzeros"], parts["scales"].float()
    assert_close(layer(torch.eye(64)).T, floats)
    parts, floats = our_awq(weight)
    dequantize = oracle("awq/utils/packing_utils").dequantize_gemm
    assert_close(dequantize(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, GROUP).T, floats)


def test_experts_carry_over_and_a_precision_rounds_twice(tmp_path, capsys):
    source, expected = release(tmp_path, *FORMATS["awq"][:2], family="qwen3_moe")
    check(source, expected, "int4", capsys)
    export(source, tmp_path / "out.onnx", "--precision", "int8")
    assert "rounds them twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        (GPTQ | {"bits": 3}, "bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"sym": True}, "mislabelled"),
        ({"quant_method": "awq"}, "config.json"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
    ],
)
def test_a_layout_that_is_not_known_is_refused_by_name(tmp_path, capsys, config, cause):
    source, _ = release(tmp_path, gptq, config)
    assert main([str(source), str(tmp_path / "out.onnx")]) == 1
    assert cause in capsys.readouterr().err
