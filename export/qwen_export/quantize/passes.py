"""The definition as calibration runs it: on whole sequences with no past, and as fast as torch can."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_export.model.attention import Cache, unseen
from qwen_export.model.config import DeltaNet
from qwen_export.model.ops.base import MaskedPlace, Ops, Place, Residual, blank_past, dense
from qwen_export.model.qwen import Qwen
from qwen_export.model.rope import rotate
from qwen_export.model.weights import Stage, Weight
from qwen_export.quantize.products import rough_product

SEQUENCES_AT_ONCE = 8
# A sequence's first token has huge activations. Left as they are, they would drown out every other token's.
_LOUDEST_TOKEN = 4.0  # times the median norm


class PassOps(Ops):
    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        y = rough_product(x, dense(weight).T).float()
        return y if bias is None else y + dense(bias)

    def attention(self, qkv: Sequence[Tensor], past: Cache, place: Place, window: int | None) -> tuple[Tensor, Cache]:
        """A sequence at a time, so that its heads stay in the processor's cache."""
        assert isinstance(place, MaskedPlace)
        cos, sin = place.cos[:1], place.sin[:1]
        mask = None if window is None else ~unseen(place.positions[:1], place.columns, window)
        attended = []
        for parts in zip(*(part.split(1) for part in qkv), strict=True):
            q, k, v = self.heads(parts)
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
            heads = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
            attended.append(heads.transpose(1, 2))
        return self.merge_last(torch.cat(attended)), past

    def recur(
        self, net: DeltaNet, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A sequence at a time, too."""
        recur = super().recur
        sequences = zip(*(part.split(1) for part in (q, k, v, decay, strength, state)), strict=True)
        return torch.cat([recur(net, *parts)[0] for parts in sequences]), state


def through(ops: Ops, stage: Stage, stream: Tensor) -> Tensor:
    """One layer, on [sequences, length, hidden]."""
    assert stage.layer is not None
    mask, past = torch.ones(1, stream.shape[1], dtype=torch.int64), blank_past(ops.config, stage.layer, len(stream))
    (residual, update), _ = Qwen(ops.config, ops).layer(
        stage.weights, stage.layer, Residual(stream), ops.place(mask, mask), past
    )
    return residual + dense(update)


def volumes(inputs: Tensor) -> Tensor:
    norms: Tensor = inputs.norm(dim=1, keepdim=True).float().clamp(min=1e-20)
    return (_LOUDEST_TOKEN * norms.median() / norms).clamp(max=1)
