"""A model with a trained one's outliers passes the gate, and faults planted in its export still do not."""

import functools

import numpy as np
import pytest
import torch

import mutations
from checkpoints import FAMILIES, NEWER_FAMILIES, load_transformers, some_ids
from qwen_export.cli import main
from qwen_export.verify.limits import EXACT_TOLERANCE
from qwen_runtime import Model
from qwen_runtime.format.modelfile import read_metadata
from trained import FIRST_TOKEN, make_trained_checkpoint

IDS = [FIRST_TOKEN, *some_ids(60)]
EVERY_FAMILY = [*FAMILIES, *NEWER_FAMILIES]
NEAREST = "int4 --no-calibration"
# Every family takes the first, and the others in turn. Qwen2, whose biases are the hardest, takes them all.
PRECISIONS = ["int8", "int6", "int5", "int4", NEAREST]
MOST_KL = {"int8": 0.02, "int6": 0.05, "int5": 0.1, "int4": 0.2, NEAREST: 0.5, "fp16": 0.1}
QUANTIZED = [("qwen2", precision) for precision in MOST_KL]
QUANTIZED += [(family, each) for n, family in enumerate(EVERY_FAMILY[1:]) for each in ("int8", PRECISIONS[1 + n % 4])]


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    return functools.cache(lambda family: make_trained_checkpoint(tmp_path_factory.mktemp(family), family))


def logits_in(dtype, folder):
    with torch.no_grad():
        model = load_transformers(folder).to(dtype)
        model.set_experts_implementation("eager")  # the default takes no float64
        return model(torch.tensor([IDS])).logits[0].float()


def exported(source, folder, precision):
    status = main([str(source), str(folder / "out.onnx"), "--precision", *precision.split()])
    return None if status else folder / "out.onnx"


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_plain_export_is_as_close_as_float32_can_be(source_of, tmp_path, family):
    path, theirs = exported(source_of(family), tmp_path, "fp32"), logits_in(torch.float32, source_of(family)).numpy()
    is_biased = family in ("qwen2", "qwen2_moe", "llama")
    assert (read_metadata(path).verification["exact_tolerance"] > EXACT_TOLERANCE) == is_biased
    noise = np.linalg.norm(theirs - logits_in(torch.float64, source_of(family)).numpy()) if is_biased else 0
    for kernels in ("native", "stock"):
        error = np.linalg.norm(Model(path, kernels=kernels).logits(IDS) - theirs)
        assert error < max(3 * noise, 1e-5 * np.linalg.norm(theirs))


@pytest.mark.parametrize(("family", "precision"), QUANTIZED)
def test_narrower_exports_pass_and_stay_close(source_of, tmp_path, family, precision):
    ours = torch.from_numpy(Model(exported(source_of(family), tmp_path, precision)).logits(IDS)).log_softmax(-1)
    theirs = logits_in(torch.float32, source_of(family)).log_softmax(-1)
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < MOST_KL[precision]


@pytest.mark.parametrize(
    ("fault", "precision"),
    [
        (mutations.bias_not_read, "fp32"),
        (mutations.gelu_for_silu, "fp32"),
        (mutations.value_bias_left_unrotated, "int8"),
        (mutations.wrong_attention_scale, "fp32"),
        (mutations.unwanted_window, "int8"),
        (mutations.steps_one_position_early, "fp32"),
        (mutations.one_cached_step_gives_zeros, "int8"),
        (mutations.native_pages_crossed, "fp32"),
    ],
)
def test_a_planted_fault_is_refused(source_of, tmp_path, monkeypatch, capsys, fault, precision):
    fault(monkeypatch)
    assert exported(source_of("qwen2"), tmp_path, precision) is None
    assert "verification failed" in capsys.readouterr().err
