"""How far one model's predictions are from another's."""

import torch
from torch import Tensor


def divergence(original: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Per position: KL(original, logits) in nats, and whether the top tokens agree."""
    target, other = original.log_softmax(-1), logits.log_softmax(-1)
    kl = (target.exp() * (target - other)).sum(-1, dtype=torch.float64)
    return kl, original.argmax(-1) == logits.argmax(-1)
