"""The gate passes good files, and refuses bad ones by the layer."""

import shutil

import pytest

import mutations
from checkpoints import edit_tensors, export
from qwen_export.cli import main
from qwen_runtime.format.modelfile import read_metadata

FP32, INT8, INT4 = "--precision fp32", "--precision int8", "--precision int4"
NEAREST = f"{INT4} --no-calibration"
CHECKPOINT, DEFINITION = (
    "is the first to diverge from the checkpoint",
    "is the first to diverge from the torch definition",
)
MUTATIONS = [
    (mutations.gate_and_up_swapped, FP32, f"layer 1 {CHECKPOINT}"),
    (mutations.bias_not_read, INT8, f"layer 1 {CHECKPOINT}"),
    (mutations.norm_gain_off_by_one, NEAREST, f"layer 1 {CHECKPOINT}"),
    (mutations.gelu_for_silu, f"{FP32} --graph portable", f"layer 0 {CHECKPOINT}"),
    (mutations.gate_up_left_unrotated, INT8, f"layer 1 {CHECKPOINT}"),
    (mutations.value_bias_left_unrotated, INT8, f"layer 1 {CHECKPOINT}"),
    (mutations.final_gain_lost, INT8, f"the head {CHECKPOINT}"),
    (mutations.rotation_not_orthogonal, INT8, f"the embedding {CHECKPOINT}"),
    (mutations.codes_rounded_down_a_step, INT8, "rounding moved table of the embedding"),
    (mutations.grid_too_narrow, NEAREST, "rounding moved table of the embedding"),
    (mutations.calibrated_scales_lose_their_signs, INT4, "rounding moved qkv of layer 0"),
    (mutations.swapped_nibbles, NEAREST, f"layer 0 {DEFINITION}"),
    (mutations.zero_points_left_out, NEAREST, f"layer 0 {DEFINITION}"),
    (mutations.transposed_matrix, FP32, f"layer 1 {DEFINITION}"),
    (mutations.dropped_bias, INT8, f"layer 1 {DEFINITION}"),
    (mutations.backward_rope_in_the_graph, FP32, f"layer 0 {DEFINITION}"),
    (mutations.backward_rope_everywhere, FP32, f"layer 0 {CHECKPOINT}"),
    (mutations.interleaved_rope, INT8, f"layer 0 {DEFINITION}"),
    (mutations.wrong_attention_scale, NEAREST, f"layer 0 {DEFINITION}"),
    (mutations.unwanted_window, FP32, f"layer 0 {DEFINITION}"),
    (mutations.some_cached_steps_give_zeros, INT8, "by 1 at the worst position"),
    (mutations.one_cached_step_gives_zeros, NEAREST, "by 1 at the worst position"),
    (mutations.steps_one_position_early, FP32, "at the worst position"),
    (mutations.batch_rows_crossed, INT8, "at the worst position"),
    (mutations.native_bias_absent, INT8, f"layer 0 {DEFINITION} in the native graph"),
    (mutations.native_scales_misplaced, NEAREST, f"the head {DEFINITION} in the native graph"),
    (mutations.native_layers_share_a_cache, INT8, f"layer 0 {DEFINITION} in the native graph"),
    (mutations.native_floats_misplaced, FP32, f"the embedding {DEFINITION} in the native graph"),
    (mutations.native_pages_crossed, INT8, "with the native kernels"),
    (mutations.widened_off_centre, "--precision int6 --no-calibration", f"layer 0 {DEFINITION}"),
    (mutations.widened_with_the_top_bit_lost, "--precision int5 --no-calibration", f"layer 0 {DEFINITION}"),
    (mutations.native_six_bits_read_as_five, "--precision int6 --no-calibration", "native"),
    (mutations.native_inputs_left_unturned, "--precision int5", f"layer 0 {DEFINITION} in the native graph"),
    (mutations.turn_left_out_of_the_file, "--precision auto --max-kl 0.01", f"layer 1 {DEFINITION}"),
]
FAMILY_MUTATIONS = {
    "qwen3_5": [
        (mutations.gates_read_as_queries, FP32, f"layer 2 {CHECKPOINT}"),
        (mutations.convolution_backward, INT8, f"layer 1 {DEFINITION}"),
        (mutations.state_forgotten_between_steps, INT8, "at the worst position"),
    ],
    "qwen3_next": [(mutations.key_heads_left_grouped, FP32, f"layer 0 {CHECKPOINT}")],
    "qwen3_moe": [
        (mutations.router_left_unrotated, INT8, f"layer 1 {CHECKPOINT}"),
        (mutations.one_expert_too_few, FP32, f"layer 0 {DEFINITION}"),
        (mutations.native_shares_normalized, INT8, f"layer 0 {DEFINITION} in the native graph"),
    ],
}
CASES = [
    pytest.param(family, *row, id=row[0].__name__)
    for family, rows in ({"qwen2": MUTATIONS} | FAMILY_MUTATIONS).items()
    for row in rows
]


@pytest.mark.parametrize(("family", "fault", "flags", "words"), CASES)
def test_a_mutation_is_refused_and_the_earlier_export_stays_whole(
    checkpoint_of, tiny, tmp_path, monkeypatch, capsys, family, fault, flags, words
):
    folder = shutil.copytree(tiny.parent, tmp_path / "out")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    fault(monkeypatch)
    assert main([str(checkpoint_of(family)), str(folder / tiny.name), *flags.split()]) == 1
    assert words in capsys.readouterr().err.splitlines()[-1]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_model_that_sound_rounding_wrecks_is_refused_with_the_remedy(checkpoint, tmp_path, capsys):
    edit_tensors(checkpoint, lambda tensors: tensors["model.norm.weight"].mul_(40) is None)  # so sure of itself
    arguments = [str(checkpoint), str(tmp_path / "out.onnx"), *NEAREST.split()]
    assert main(arguments) == 1
    assert "the limit is 1; leave out --no-calibration, use a higher --precision" in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists()
    assert main([*arguments, "--max-kl", "50"]) == 0


@pytest.mark.parametrize(("flags", "status"), [("1e-9", 1), ("0", 2), ("nan", 2), ("1 --no-verify", 2)])
def test_max_kl(checkpoint, tmp_path, capsys, flags, status):
    assert main([str(checkpoint), str(tmp_path / "out.onnx"), *INT8.split(), "--max-kl", *flags.split()]) == status
    assert "--max-kl" in capsys.readouterr().err.splitlines()[-1]


def test_figures_are_printed_and_stored(checkpoint, tmp_path, capsys):
    figures = read_metadata(export(checkpoint, tmp_path / "out.onnx", "--precision", "int8", "-v")).verification
    assert figures["passed"]
    assert figures["exact_error"] < 1e-5
    assert 0 < figures["kl"] < 0.01
    output = capsys.readouterr()
    assert output.out == ""
    for words in ("layer 0", "layer 1", "the head", "verified on", f"KL {figures['kl']:.3g}"):
        assert words in output.err


def test_no_verify_stores_no_figures(export_of):
    assert read_metadata(export_of("qwen3", "--no-verify")).verification == {}
