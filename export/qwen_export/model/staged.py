"""Run the torch definition one stage at a time, so that the whole model is never in memory."""

import torch
from torch import Tensor

from qwen_export.model.ops.base import Images, Ops, Residual, blank_past
from qwen_export.model.qwen import Qwen
from qwen_export.model.weights import Stage


class StagedRun:
    """An uncached pass over input_ids, [batch, length]. Feed it the stages in order."""

    def __init__(self, ops: Ops, input_ids: Tensor, record: bool = False, images: Images | None = None) -> None:
        config = ops.config
        self.qwen = Qwen(config, ops)
        self.stream = Residual(torch.empty(0))
        self.logits = torch.empty(0)
        self.outputs: dict[str, Tensor] = {}  # each stage's contribution to the stream, if recording
        self._ids, self._record = input_ids, record
        mask = torch.ones_like(input_ids)
        self._place = ops.place_with_images(input_ids, mask, None, images) if images else ops.place(input_ids, mask)

    def advance(self, stage: Stage) -> None:
        if stage.name == "head":
            self.logits = self.qwen.head(stage.weights, self.stream)
            return
        if stage.layer is None:
            self.stream = self.qwen.embed(stage.weights, self._ids, self._place.images)
        else:
            past = blank_past(self.qwen.config, stage.layer, len(self._ids))
            self.stream, _ = self.qwen.layer(stage.weights, stage.layer, self.stream, self._place, past)
        if self._record:
            self.outputs[stage.name] = self.stream.residual if self.stream.update is None else self.stream.update
