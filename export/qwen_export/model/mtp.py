"""The MTP head: one attention layer that guesses the token after next, from a token and the state before it."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.ops.base import Past, Place, Residual, Weights
from qwen_export.model.qwen import Qwen

JOIN, LAYER, OUT = "mtp.join", "mtp.layer", "mtp.out"
DRAFTED_IDS = 32768  # the lowest ids are the commonest tokens, and the whole table would cost a third of a step


def head_config(config: Config) -> Config:
    experts = config.experts and replace(config.experts, layers=(0,))
    return replace(config, windows=(None,), delta_net=None, experts=experts, vision=None)


def next_hidden(
    head: Qwen, weights: Mapping[str, Weights], input_ids: Tensor, hidden: Tensor, place: Place, past: Past
) -> tuple[Tensor, Past]:
    """`hidden` is the model's after its last norm, or for a further guess the head's own. So is the result."""
    w, embedded = weights[JOIN], head.embed(weights["embedding"], input_ids)
    first, _ = head.ops.normed_linear(embedded, w["embedding_norm"], w["embedding"], None)
    second, _ = head.ops.normed_linear(Residual(hidden), w["hidden_norm"], w["hidden"], None)
    stream, present = head.layer(weights[LAYER], 0, Residual(first, second), place, past, trim=True)
    return head.head_input(weights[OUT], stream), present
