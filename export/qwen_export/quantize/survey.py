"""What each matrix's inputs are like on more text than calibration could hold at once, in the original model."""

import torch
from torch import Tensor

from qwen_export.model.config import Config, Experts
from qwen_export.model.ops.base import Ops, Residual, Weights
from qwen_export.model.qwen import Qwen
from qwen_export.model.weights import Stage, Weight
from qwen_export.quantize.gptq import add_products
from qwen_export.quantize.passes import SEQUENCES_AT_ONCE, PassOps, through, volumes


class Survey(PassOps):
    """Feed it the stages in order. It holds the text's stream, and what it found of the latest stage."""

    def __init__(self, config: Config, ids: Tensor) -> None:
        super().__init__(config)
        self._ids, self.tokens = ids, ids.numel()
        self._streams: list[Tensor] = []
        self.sums: dict[int, Tensor] = {}  # of products of the inputs, by the identity of the matrix
        # All experts' sums would not fit in memory, so their inputs are kept instead, with the experts that each chose.
        self._routes: list[tuple[Tensor, Tensor]] = []

    def advance(self, stage: Stage) -> None:
        self.sums, self._routes = {}, []
        if stage.layer is None:
            parts = self._ids.split(SEQUENCES_AT_ONCE) if self.tokens else ()
            self._streams = [self.embedding(stage.weights["table"], ids) for ids in parts]
            return
        for stream in self._streams:
            stream.copy_(through(self, stage, stream))

    def head_sums(self, stage: Stage) -> Tensor | None:
        qwen, sums = Qwen(self.config, Ops(self.config)), None
        while self._streams:
            sums = add_products(qwen.head_input(stage.weights, Residual(self._streams.pop())).flatten(0, 1), sums)
        return sums

    def sent_to(self, expert: int) -> Tensor:
        parts = [x[(chosen == expert).any(-1)] for x, chosen in self._routes]
        return torch.cat([torch.empty(0, self.config.hidden_size), *parts])

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        inputs = x.flatten(0, -2)
        self.sums[id(weight)] = add_products(inputs * volumes(inputs), self.sums.get(id(weight)))
        return super().linear(x, weight, bias)

    def routed(self, experts: Experts, x: Tensor, scores: Tensor, w: Weights) -> Tensor:
        self._routes.append((x, scores.topk(experts.active).indices))
        return PassOps(self.config).routed(experts, x, scores, w)
