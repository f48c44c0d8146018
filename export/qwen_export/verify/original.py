"""A second forward pass, straight from the checkpoint's tensors.

It shares only the config and RoPE's frequencies with the definition, so a fault in reading, packing or the
definition itself cannot be in both.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.read.checkpoint import Checkpoint

_HEAD_ROWS = 4096  # at a time, so that the table is never whole in float32


def run_original(checkpoint: Checkpoint, ids: list[int]) -> tuple[dict[str, Tensor], Tensor]:
    """The embedding and each layer's last addition to the residual stream, [positions, hidden], and the logits."""
    x = checkpoint.read("embed_tokens.weight")[ids].float()
    outputs = {"embedding": x}
    for index in range(checkpoint.config.layers):
        layer = _Module(checkpoint, f"layers.{index}.")
        x = x + _attention(layer, layer.norm(x, "input_layernorm"), checkpoint.config.windows[index])
        normed = layer.norm(x, "post_attention_layernorm")
        biased = checkpoint.config.mlp_bias
        inner = F.silu(layer.linear(normed, "mlp.gate_proj", biased)) * layer.linear(normed, "mlp.up_proj", biased)
        outputs[f"layers.{index}"] = update = layer.linear(inner, "mlp.down_proj", biased)
        x = x + update
    x = _Module(checkpoint, "").norm(x, "norm")
    return outputs, torch.cat(
        [F.linear(x, rows.float()) for rows in checkpoint.read("lm_head.weight").split(_HEAD_ROWS)], 1
    )


class _Module:
    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self.config, self._checkpoint, self._prefix = checkpoint.config, checkpoint, prefix

    def linear(self, x: Tensor, name: str, biased: bool) -> Tensor:
        return F.linear(x, self._read(f"{name}.weight"), self._read(f"{name}.bias") if biased else None)

    def norm(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, [x.shape[-1]], self._read(f"{name}.weight"), self.config.norm_epsilon)

    def _read(self, name: str) -> Tensor:
        return self._checkpoint.read(self._prefix + name).float()


def _attention(layer: _Module, x: Tensor, window: int | None) -> Tensor:
    config, length = layer.config, len(x)
    q, k, v = (
        layer.linear(x, f"self_attn.{name}_proj", config.qkv_bias).reshape(length, -1, config.head_dim).transpose(0, 1)
        for name in "qkv"
    )
    if config.qk_norm:
        q, k = layer.norm(q, "self_attn.q_norm"), layer.norm(k, "self_attn.k_norm")
    angles = torch.outer(torch.arange(length).float(), config.rope.frequencies(config.head_dim))
    turns = torch.polar(torch.full_like(angles, config.rope.amplitude), angles)
    # A head's halves are the real and imaginary parts. The order of channels is nothing to a dot product.
    q, k = (torch.view_as_real(torch.complex(*heads.chunk(2, -1)) * turns).flatten(-2) for heads in (q, k))
    visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - min(window or length, length))
    attended = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return layer.linear(attended.transpose(0, 1).flatten(1), "self_attn.o_proj", config.out_bias)
