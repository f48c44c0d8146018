"""Faults to plant in the exporter and the runtime. Each takes pytest's monkeypatch."""

import dataclasses

import torch

from qwen_export.model import rope, table
from qwen_export.model.ops import fused
from qwen_export.model.ops.base import Ops
from qwen_export.model.ops.native import NativeOps, Offsets
from qwen_export.quantize import calibration, plan, rotation, rounding
from qwen_export.read import checkpoint
from qwen_export.write import datafile
from qwen_runtime.cache.snapshots import BLANK, Snapshots
from qwen_runtime.runners.native.session import NativeSession
from qwen_runtime.runners.stock.session import StockSession


def wrap(monkeypatch, owner, name, wrapper):
    """Calls go to wrapper(original, ...)."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **named: wrapper(original, *arguments, **named))


def changed(stage, name, change, layer=1):
    if stage.layer != layer or name not in stage.weights:
        return stage
    weights = dict(stage.weights) | {name: change(stage.weights[name])}
    return dataclasses.replace(stage, weights={key: value for key, value in weights.items() if value is not None})


def spoil_reading(monkeypatch, name, change):
    wrap(monkeypatch, checkpoint.Checkpoint, "stages", lambda f, self: (changed(s, name, change) for s in f(self)))


def spoil_writing(monkeypatch, name, change):
    wrap(monkeypatch, datafile.DataWriter, "add", lambda add, self, stage: add(self, changed(stage, name, change)))


def spoil_attribute(monkeypatch, name, value):
    def emit(nodes, *arguments, **attributes):
        return nodes(*arguments, **attributes | ({name: value} if name in attributes else {}))

    wrap(monkeypatch, fused, "nodes", emit)


def spoil_steps(monkeypatch, change):
    """change(run, tokens, starts) stands in for each cached step."""

    def forward(original, self, slot, tokens, starts, *rest):
        if len(tokens[0]) > 1:
            return original(self, slot, tokens, starts, *rest)
        return change(lambda tokens, starts: original(self, slot, tokens, starts, *rest), tokens, starts)

    wrap(monkeypatch, StockSession, "forward", forward)


# Reading


def gate_and_up_swapped(monkeypatch):
    spoil_reading(monkeypatch, "gate_up", lambda matrix: torch.cat(matrix.chunk(2)[::-1]))


def bias_not_read(monkeypatch):
    spoil_reading(monkeypatch, "qkv_bias", lambda bias: None)


def norm_gain_off_by_one(monkeypatch):
    spoil_reading(monkeypatch, "mlp_norm", lambda gain: gain + 1)


# The definition


def gelu_for_silu(monkeypatch):
    monkeypatch.setattr(Ops, "silu", lambda self, x: torch.nn.functional.gelu(x))


# Rotation


def gate_up_left_unrotated(monkeypatch):
    def rotate(original, stage, config):
        return changed(original(stage, config), "gate_up", lambda _: stage.weights["gate_up"])

    wrap(monkeypatch, plan, "rotate", rotate)


def value_bias_left_unrotated(monkeypatch):
    def rotate(original, stage, config):
        return changed(original(stage, config), "qkv_bias", lambda _: stage.weights["qkv_bias"])

    wrap(monkeypatch, plan, "rotate", rotate)


def final_gain_lost(monkeypatch):
    wrap(monkeypatch, plan, "rotate", lambda f, *given: changed(f(*given), "gain", lambda _: None, layer=None))


def rotation_not_orthogonal(monkeypatch):
    wrap(monkeypatch, rotation, "turn", lambda turn, x: 1.01 * turn(x))


# Rounding


def codes_rounded_down_a_step(monkeypatch):
    wrap(monkeypatch, rounding, "to_codes", lambda f, values, scales, *rest: f(values - scales, scales, *rest))


def grid_too_narrow(monkeypatch):
    wrap(monkeypatch, rounding, "fit_grid", lambda fit, low, high, *rest: fit(low / 4, high / 4, *rest))


def calibrated_scales_lose_their_signs(monkeypatch):
    def spoiled(original, *arguments):
        result = original(*arguments)
        return dataclasses.replace(result, scales=result.scales.abs())

    wrap(monkeypatch, calibration, "round_with_feedback", spoiled)


# Packing and writing


def swapped_nibbles(monkeypatch):
    def pack(original, codes, bits):
        packed = original(codes, bits)
        return packed if bits == 8 else (packed >> 4) | (packed << 4)

    wrap(monkeypatch, datafile, "pack", pack)


def zero_points_left_out(monkeypatch):
    monkeypatch.setattr(datafile.Quantized, "centred", True)


def transposed_matrix(monkeypatch):
    spoil_writing(monkeypatch, "out", lambda matrix: matrix.T)


def dropped_bias(monkeypatch):
    spoil_writing(monkeypatch, "qkv_bias", lambda bias: None)


# RoPE


def backward_rope_in_the_graph(monkeypatch):
    def place(original, *arguments):
        right = original(*arguments)
        return dataclasses.replace(right, sin=-right.sin)

    wrap(monkeypatch, fused.FusedOps, "place", place)


def backward_rope_everywhere(monkeypatch):
    wrap(monkeypatch, rope, "tables", lambda tables, positions, *rest: tables(-positions, *rest))


def interleaved_rope(monkeypatch):
    spoil_attribute(monkeypatch, "rotary_interleaved", 1)


# The graph


def wrong_attention_scale(monkeypatch):
    spoil_attribute(monkeypatch, "scale", 1 / 7)


def unwanted_window(monkeypatch):
    spoil_attribute(monkeypatch, "local_window_size", 100)


# The cache


def some_cached_steps_give_zeros(monkeypatch):
    spoil_steps(monkeypatch, lambda run, tokens, starts: run(tokens, starts) * (starts[0] % 2))


def one_cached_step_gives_zeros(monkeypatch):
    spoil_steps(monkeypatch, lambda run, tokens, starts: run(tokens, starts) * (starts[0] != 125))


def steps_one_position_early(monkeypatch):
    spoil_steps(monkeypatch, lambda run, tokens, starts: run(tokens, [start - 1 for start in starts]))


def batch_rows_crossed(monkeypatch):
    spoil_steps(monkeypatch, lambda run, tokens, starts: run(tokens, starts)[::-1])


# The native graph and its cache


def spoil_native(monkeypatch, name, change):
    def emit(original, *arguments, **attributes):
        return original(
            *arguments, **{key: change(value) if key == name else value for key, value in attributes.items()}
        )

    wrap(monkeypatch, NativeOps, "_emit", emit)


def native_bias_absent(monkeypatch):
    spoil_native(monkeypatch, "bias", lambda offset: -1)


def native_scales_misplaced(monkeypatch):
    spoil_native(monkeypatch, "fine_scales", lambda offset: offset + 4)


def native_layers_share_a_cache(monkeypatch):
    spoil_native(monkeypatch, "layer", lambda layer: 0)


def native_floats_misplaced(monkeypatch):
    spoil_native(monkeypatch, "values", lambda offset: offset + 4)


def native_pages_crossed(monkeypatch):
    def run(original, self, spans, *rest):
        places = [span.place._replace(pages=other.place.pages) for span, other in zip(spans, spans[::-1], strict=True)]
        return original(self, [span._replace(place=place) for span, place in zip(spans, places, strict=True)], *rest)

    wrap(monkeypatch, NativeSession, "run", run)


# Hybrids and experts


def gates_read_as_queries(monkeypatch):
    monkeypatch.setattr(
        table, "_gates_last", lambda _, parts: torch.cat([parts[0].chunk(2)[0], *parts[1:], parts[0].chunk(2)[1]])
    )


def key_heads_left_grouped(monkeypatch):
    monkeypatch.setattr(table, "_ungrouped", lambda _, parts: torch.cat(parts))


def convolution_backward(monkeypatch):
    spoil_writing(monkeypatch, "conv", lambda taps: taps.flip(-1))


def router_left_unrotated(monkeypatch):
    def rotate(original, stage, config):
        return changed(original(stage, config), "router", lambda _: stage.weights["router"])

    wrap(monkeypatch, plan, "rotate", rotate)


def one_expert_too_few(monkeypatch):
    def emit(node, op, *arguments, **attributes):
        return node(op, *arguments, **attributes | ({"k": attributes["k"] - 1} if "k" in attributes else {}))

    wrap(monkeypatch, fused, "node", emit)


def native_shares_normalized(monkeypatch):
    spoil_native(monkeypatch, "normalized", lambda _: 1)


def state_forgotten_between_steps(monkeypatch):
    def place(original, *arguments):
        return BLANK, original(*arguments)[1]

    wrap(monkeypatch, Snapshots, "place", place)


# Widths, and the turn at run time


def widened_off_centre(monkeypatch):
    wrap(monkeypatch, datafile, "widen", lambda f, m: dataclasses.replace(f(m), codes=f(m).codes + 1))


def widened_with_the_top_bit_lost(monkeypatch):
    def widen(original, matrix):
        return original(dataclasses.replace(matrix, codes=matrix.codes % 2 ** (matrix.bits - 1)))

    wrap(monkeypatch, datafile, "widen", widen)


def spoil_native_matrix(monkeypatch, change):
    wrap(monkeypatch, Offsets, "matrix", lambda f, self, weight, *rest: f(self, change(weight), *rest))


def native_six_bits_read_as_five(monkeypatch):
    spoil_native_matrix(monkeypatch, lambda weight: dataclasses.replace(weight, used_bits=min(weight.used_bits, 5)))


def native_inputs_left_unturned(monkeypatch):
    spoil_native_matrix(monkeypatch, lambda weight: dataclasses.replace(weight, turned=False))


def turn_left_out_of_the_file(monkeypatch):
    spoil_writing(monkeypatch, "down", lambda matrix: dataclasses.replace(matrix, turned=False))
