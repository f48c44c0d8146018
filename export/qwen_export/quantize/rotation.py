"""Turn the residual stream and each value head by an orthogonal matrix. The logits do not change.

A few channels of a trained model are huge, and waste the grid of every block that holds one.
The rotation spreads them over all channels, and costs nothing at run time: it is folded into the weights.
"""

import torch
from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.ops.base import dense
from qwen_export.model.table import MIXER_NORM, MLP_NORM, layer_table
from qwen_export.model.weights import Stage, row_chunks


def turn(x: Tensor) -> Tensor:
    """Multiply the last axis by random signs and the Hartley matrix: orthogonal, nearly flat, fast at any size."""
    size = x.shape[-1]
    signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(size)) * 2 - 1
    rows = x.reshape(-1, size)
    turned = torch.empty(rows.shape)
    for chunk in row_chunks(rows):
        spectrum = torch.fft.fft(rows[chunk].float() * signs, norm="ortho")
        turned[chunk] = spectrum.real - spectrum.imag
    return turned.reshape(x.shape)


def rotate(stage: Stage, config: Config) -> Stage:
    w = {name: dense(weight) for name, weight in stage.weights.items()}
    if stage.layer is not None:
        _rotate_stream(w, config, stage.layer)
        if not config.gated_attention:  # a gate acts channel by channel
            _rotate_values(w, config)
    elif "table" in w:
        w["table"] = turn(w["table"])
    if stage.name == "head":
        gain = w["norm"].float()
        if "score" in w:
            w["score"] = turn(w["score"] * gain)
        elif "table" in w:  # folding the gain into the table would untie it, so a small matrix applies it
            w["gain"] = gain_matrix(gain)
        else:  # that matrix also turns an embedding back
            w["gain"] = turn(torch.diag(gain))
        w["norm"] = torch.ones(config.hidden_size)
    return Stage(stage.name, w, stage.layer)


def gain_matrix(gain: Tensor) -> Tensor:
    """What applies a gain to the turned stream."""
    return turn(turn(torch.diag(gain.float())).T)


def rotate_factors(name: str, up: Tensor, down: Tensor, base: Stage, config: Config) -> tuple[Tensor, Tensor]:
    """What `rotate` does to one matrix of a layer, done to the factors of an adapter's change to it."""
    assert base.layer is not None
    if (norm := layer_table(config, base.layer)[name].reads_through) is not None:
        down = turn(down * base.weights[norm].float())
    else:
        up = turn(up.T).T
    if name == "qkv" and not config.gated_attention:
        values = config.qkv_sizes[2]
        up = torch.cat([up[:-values], _turn_heads(up[-values:].T, config).T])
    return up, _turn_heads(down, config) if name == "out" and not config.gated_attention else down


def _turn_heads(x: Tensor, config: Config) -> Tensor:
    return turn(x.reshape(-1, config.head_dim)).reshape(x.shape)


def _rotate_stream(w: dict[str, Tensor], config: Config, layer: int) -> None:
    for name, entry in layer_table(config, layer).items():
        if (norm := entry.reads_through) is not None:
            # RMSNorm commutes with a rotation once its gain has moved into the next matrix.
            w[name] = turn(w[name].float() * w[norm].float())
        elif entry.writes:
            w[name] = turn(w[name].t()).t().contiguous()
    w[MIXER_NORM] = w[MLP_NORM] = torch.ones(config.hidden_size)


def _rotate_values(w: dict[str, Tensor], config: Config) -> None:
    values = slice(-config.qkv_sizes[2], None)
    w["qkv"][values] = _turn_heads(w["qkv"][values].T, config).T
    w["out"] = _turn_heads(w["out"], config)
    if "qkv_bias" in w:
        w["qkv_bias"] = w["qkv_bias"].float().clone()
        w["qkv_bias"][values] = _turn_heads(w["qkv_bias"][values], config)
