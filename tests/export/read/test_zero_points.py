"""A quantized source gives the weights that were rounded, or is refused by name."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

from checkpoints import edit_json, edit_tensors, export, make_checkpoint, some_ids, transformers_logits
from quantizers import GROUP, awq, compressed, gptq, quantize_in_place
from qwen_export.quantize.carry import carry
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.verify.limits import KERNEL_TOLERANCE
from qwen_runtime import InputError, Model

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
ASYMMETRIC, V1, V2 = GPTQ | {"sym": False}, {"checkpoint_format": "gptq"}, {"checkpoint_format": "gptq_v2"}
EXCLUSIONS = {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*mtp.*": {}, "-:.*visual.*": {}}
MIXED = GPTQ | {"dynamic": {r"+:model\.layers\.1\..*": {"sym": False, "bits": 8}}}
as_is, asymmetric = partial(gptq, less=0), partial(gptq, symmetric=False)


def everywhere(quantize, **settings):
    return lambda _: partial(quantize, **settings)


def mixed(less):
    return lambda name: partial(asymmetric, bits=8, less=less) if "layers.1." in name else partial(gptq, less=less)


def without(part, quantize):
    def stripped(weight):
        parts, floats = quantize(weight)
        return {kind: tensor for kind, tensor in parts.items() if kind != part}, floats

    return everywhere(stripped)


def groups(**settings_by_target):
    listed = {
        target: {"targets": [target], "weights": {"num_bits": 4} | settings}
        for target, settings in settings_by_target.items()
    }
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": listed}


def fp8_with_exponents(weight):
    return {"weight": weight.to(torch.float8_e4m3fn), "weight_scale_inv": torch.tensor([[127]]).byte()}, weight


def assert_reads(folder, floats):
    source = Checkpoint(str(folder))
    assert floats
    for name, expected in floats.items():
        assert torch.equal(source.read(name.removeprefix("model.")), expected), name


def as_qwen3_5_is_released(folder):
    config = GPTQ | {"dynamic": EXCLUSIONS, "modules_to_not_convert": []}
    return quantize_in_place(folder, config, lambda name: None if "attn" in name or "shared" in name else as_is)


def test_qwen3_5_in_gptq_carries_over_to_the_logits_of_its_float_twin(tmp_path, checkpoint_of):
    source, twin = (shutil.copytree(checkpoint_of("qwen3_5"), tmp_path / name) for name in ("source", "twin"))
    floats, ids = as_qwen3_5_is_released(source), some_ids(24)
    edit_tensors(twin, lambda tensors: tensors | floats)
    coded, plain = Checkpoint(str(source)), Checkpoint(str(twin))
    for name, carried in carry(coded, coded.layer(0)).weights.items():
        assert torch.equal(carried.float(), plain.layer(0).weights[name]), name
    model, expected = Model(export(source, tmp_path / "out.onnx")), transformers_logits(twin, ids)
    assert model.info.precision == "int4"
    assert np.linalg.norm(model.logits(ids) - expected) < KERNEL_TOLERANCE * np.linalg.norm(expected)


def test_the_experts_of_qwen3_5_in_gptq_are_read_exactly(tmp_path):
    assert_reads(tmp_path, as_qwen3_5_is_released(make_checkpoint(tmp_path, "qwen3_5_moe")))


READ = {
    "symmetric, less 1": (GPTQ | {"dynamic": EXCLUSIONS}, everywhere(gptq)),
    "symmetric, as is": (GPTQ, everywhere(as_is)),
    "symmetric, as is against its label": (GPTQ | V1, everywhere(as_is)),
    "symmetric, less 1 against its label": (GPTQ | V2, everywhere(gptq)),
    "symmetric in 8 bits, as is": (GPTQ | {"bits": 8}, everywhere(as_is, bits=8)),
    "asymmetric, less 1": (ASYMMETRIC, everywhere(asymmetric)),
    "asymmetric, as is": (ASYMMETRIC | V2, everywhere(asymmetric, less=0)),
    "an override, less 1": (MIXED, mixed(1)),
    "an override, as is like its symmetric kin": (MIXED, mixed(0)),
    "awq": ({"quant_method": "awq"}, everywhere(awq)),
    "compressed, a pattern before a class": (
        groups(Linear={}, **{"re:.*down_proj": {"symmetric": False}}),
        lambda name: partial(compressed, symmetric="down" not in name),
    ),
}
REFUSED = {
    "as is with no label": (ASYMMETRIC, everywhere(asymmetric, less=0), "set checkpoint_format to gptq_v2"),
    "less 1 as v2": (ASYMMETRIC | V2, everywhere(asymmetric), "set checkpoint_format to gptq in"),
    "not symmetric after all": (GPTQ | {"dynamic": EXCLUSIONS}, everywhere(asymmetric), "said to be symmetric"),
    "symmetric after all": (ASYMMETRIC, everywhere(as_is), "set sym to true"),
    "an override against its label": (MIXED | V1, mixed(0), "set that to gptq_v2"),
    "two labels": (ASYMMETRIC | V1 | {"format": "gptq_v2"}, everywhere(asymmetric), "conflicts"),
    "a broken pattern": (GPTQ | {"dynamic": {"+:(": {}}}, everywhere(gptq), "dynamic.*not a regular expression"),
    "a lost order": (GPTQ | {"desc_act": True}, without("g_idx", gptq), "no g_idx"),
    "awq less 1": ({"quant_method": "awq"}, everywhere(awq, less=1), r"average \+1.0 steps"),
    "compressed with lost zero points": (
        groups(Linear={"symmetric": False}),
        without("weight_zero_point", partial(compressed, symmetric=False)),
        "no weight_zero_point",
    ),
    "compressed and not symmetric": (groups(Linear={}), everywhere(compressed, symmetric=False), "said to be symm"),
    "compressed with a lost order": (groups(Linear={"actorder": "group"}), everywhere(compressed), "no g_idx"),
    "fp8 scales as exponents": ({"quant_method": "fp8"}, everywhere(fp8_with_exponents), "weight_scale_inv U8"),
}


@pytest.mark.parametrize("name", READ)
def test_the_weights_are_those_that_were_rounded(checkpoint, name):
    assert_reads(checkpoint, quantize_in_place(checkpoint, *READ[name]))


@pytest.mark.parametrize("name", REFUSED)
def test_tensors_that_disagree_with_their_config_are_refused(checkpoint, name):
    *release, cause = REFUSED[name]
    floats = quantize_in_place(checkpoint, *release)
    with pytest.raises(InputError, match=cause):
        assert_reads(checkpoint, floats)


def test_a_label_that_only_the_quantizers_own_file_has_is_honoured(checkpoint):
    floats = quantize_in_place(checkpoint, ASYMMETRIC, everywhere(asymmetric, less=0))
    edit_json(checkpoint / "quantize_config.json", **ASYMMETRIC, **V2)
    assert_reads(checkpoint, floats)
