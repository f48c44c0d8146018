"""What the torch definition gives on the probe that every GPU must pass at load. format/gpu.py describes the probe."""

from dataclasses import asdict, replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from qwen_export.model.config import Config
from qwen_export.model.ops.base import Ops, Residual, blank_past, dense
from qwen_export.model.qwen import Qwen
from qwen_export.model.staged import StagedRun
from qwen_export.model.weights import Stage, Weight
from qwen_export.verify.probe import probe_ids
from qwen_runtime.format import gpu
from qwen_runtime.format.contract import Metadata

_COLUMNS = 8  # the highest of each row
_NOISE_TOKENS = 32
# The limit is this multiple of what a GPU's rounding costs the model in torch, within these bounds.
_NOISE_MULTIPLE, _LEAST_LIMIT, _WIDEST_LIMIT = 8, 0.005, 0.1


class _RoundingOps(Ops):
    """Rounds about as much as a GPU does: what goes into attention, and every product of a 16-bit file."""

    def __init__(self, config: Config, dtype: torch.dtype) -> None:
        super().__init__(config)
        self._dtype = dtype

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        y = super().linear(x.to(self._dtype).float(), weight).to(self._dtype).float()
        return y if bias is None else y + dense(bias)

    def normed_linear(
        self, stream: Residual, gain: Weight, weight: Weight, bias: Weight | None
    ) -> tuple[Tensor, Tensor]:
        y, residual = super().normed_linear(stream, gain, weight, None)
        return y.half().float() + (0 if bias is None else dense(bias)), residual


class GpuProbe:
    """Follows the weights as they are written. The start is computed once, and the two endings as a batch on top."""

    def __init__(self, config: Config, metadata: Metadata, dtype: torch.dtype) -> None:
        self._qwen, passage = Qwen(config, Ops(config)), probe_ids(metadata)
        # A passage that repeats makes a model lean on its far past, and so on every page.
        ids = list(islice(cycle(passage), gpu.PROBE_START + gpu.PROBE_ENDING))
        self._start, first = ids[: gpu.PROBE_START], ids[gpu.PROBE_START :]
        self._endings = [first, ids[: gpu.PROBE_ENDING][::-1]]
        self._ids = torch.tensor([self._start]), torch.tensor(self._endings)
        masks = torch.ones(1, gpu.PROBE_START, dtype=torch.int64), torch.ones(2, len(ids), dtype=torch.int64)
        self._places = [self._qwen.ops.place(own, mask) for own, mask in zip(self._ids, masks, strict=True)]
        self._streams: list[Residual] = []
        self._noisy = StagedRun(_RoundingOps(config, dtype), self._ids[0][:, :_NOISE_TOKENS])
        self._outputs = self._noiseless = torch.empty(0)

    def follow(self, _: Stage, rounded: Stage) -> None:
        qwen, weights = self._qwen, {name: each for name, each in rounded.weights.items() if name != "coarse_table"}
        self._noisy.advance(replace(rounded, weights=weights))
        if rounded.layer is not None:
            blank = blank_past(qwen.config, rounded.layer, 1)
            start, past = qwen.layer(weights, rounded.layer, self._streams[0], self._places[0], blank)
            both = type(past)(*(torch.cat([part, part]) for part in past))
            self._streams = [start, qwen.layer(weights, rounded.layer, self._streams[1], self._places[1], both)[0]]
        elif rounded.name == "head":
            start_rows, ending_rows = map(_summed, self._streams)
            rows = torch.cat([start_rows[0, :_NOISE_TOKENS], start_rows[0, -gpu.PROBE_ENDING :], *ending_rows])
            outputs = qwen.head(weights, Residual(rows))
            self._noiseless, self._outputs = outputs[:_NOISE_TOKENS], outputs[_NOISE_TOKENS:].unflatten(0, (3, -1))
        else:
            self._streams = [qwen.embed(weights, ids) for ids in self._ids]

    def entry(self) -> dict[str, Any]:
        outputs = self._outputs.double().nan_to_num()
        values, columns = outputs.topk(min(_COLUMNS, outputs.shape[-1]))
        spread = float(outputs.std(-1).mean()) if outputs.shape[-1] > 1 else max(1.0, float(outputs.abs().mean()))
        noise = float((self._noisy.logits[0] - self._noiseless).square().mean(-1).sqrt().median()) / (spread or 1)
        limit = max(_NOISE_MULTIPLE * noise, _LEAST_LIMIT) if _NOISE_MULTIPLE * noise < _WIDEST_LIMIT else _WIDEST_LIMIT
        return asdict(
            gpu.Probe(self._start, self._endings, columns.tolist(), values.round(decimals=5).tolist(), spread, limit)
        )


def _summed(stream: Residual) -> Tensor:
    return stream.residual if stream.update is None else stream.residual + stream.update
