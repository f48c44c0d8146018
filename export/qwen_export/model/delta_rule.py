"""The gated delta rule, a chunk of tokens at a time.

Token by token it is: state *= exp(decay); state += key ⊗ strength * (value - key · state); output = query · state.
Within a chunk each token's write depends on the earlier ones' alone, so one triangular solve gives them all.
"""

import torch
from torch import Tensor

_CHUNK = 64


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """q, k and v are [batch, heads, tokens, size]; decay, a logarithm, and strength are [batch, heads, tokens]."""
    outputs = []
    for start in range(0, q.shape[2], _CHUNK):
        own = (slice(None), slice(None), slice(start, start + _CHUNK))
        output, state = _chunk(q[own], k[own], v[own], decay[own], strength[own], state)
        outputs.append(output)
    return torch.cat(outputs, 2), state


def _chunk(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    total = decay.double().cumsum(-1).unsqueeze(-1)  # differences of large sums need the digits
    left = total.exp().float()  # of the first state, at each token
    kept = (total - total.mT).clamp(max=0).exp().float().tril()  # of each earlier write, at each token
    strength = strength.unsqueeze(-1)
    writes = torch.linalg.solve_triangular(
        strength * kept * (k @ k.mT), strength * (v - left * (k @ state)), upper=False, unitriangular=True
    )
    outputs = left * (q @ state) + (kept * (q @ k.mT)) @ writes
    return outputs, left[:, :, -1:] * state + (k * kept[:, :, -1:].mT).mT @ writes
