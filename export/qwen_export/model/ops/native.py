"""The operators of runtime/native. Running the definition on these records a graph, and computes nothing.

Every tensor is a handle with no data. A weight's stands for an offset into the weights' file, and any other for a
value of the graph. docs/reference/file.md lists the operators.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from qwen_export.model.config import Config, DeltaNet, Experts
from qwen_export.model.float_forms import FORMS, Holding
from qwen_export.model.ops.base import RESCORED_TOKENS, Images, Ops, Past, Place, Residual, Weights, dense
from qwen_export.model.ops.portable import LABEL_PREFIX
from qwen_export.model.weights import Packed, Transposed, Weight
from qwen_runtime.format import contract

_ABSENT = -1  # as an offset


@dataclass(frozen=True)
class PagedPlace(Place):
    spans: Tensor


class PagePool(NamedTuple):
    """All attention layers' keys and values, written in place."""

    table: Tensor  # each sequence's pages
    pages: Tensor


class StatePool(NamedTuple):
    """All DeltaNet layers' states, written in place."""

    table: Tensor  # for each span, the state to read and the one to write
    states: Tensor


class Offsets:
    """Where each stored tensor lies, by its stand-in, as operators' attributes."""

    def __init__(self) -> None:
        self._offsets: dict[Tensor, int] = {}
        self._holdings: dict[Tensor, Holding] = {}

    def add(self, stand_in: Tensor, offset: int, holding: Holding | None) -> Tensor:
        self._offsets[stand_in] = offset
        if holding:
            self._holdings[stand_in] = holding
        return stand_in

    def can_multiply(self, weight: Weight) -> bool:
        return isinstance(weight, Packed) or _tensor_of(weight) in self._holdings

    def matrix(self, weight: Weight) -> dict[str, Any]:
        return self._quantized(weight) if isinstance(weight, Packed) else self._floats(weight)

    def of(self, weight: Weight | None) -> int:
        return _ABSENT if weight is None else self._offsets[_tensor_of(weight)]

    def _floats(self, weight: Weight) -> dict[str, Any]:
        tensor, transposed = _tensor_of(weight), isinstance(weight, Transposed)
        rows, columns = tensor.shape[::-1] if transposed else (tensor.shape[:-1].numel(), tensor.shape[-1])
        held, high_bytes = self._holdings[tensor]
        attributes = {"rows": rows, "columns": columns, "values": self.of(weight), "transposed": int(transposed)}
        forms = {"stored": int(FORMS[tensor.dtype]), "held": int(held)}
        return attributes | forms | ({"high_bytes": list(high_bytes)} if high_bytes else {})

    def _quantized(self, weight: Packed) -> dict[str, Any]:
        sizes = {"rows": weight.shape[0], "columns": weight.shape[1], "bits": weight.bits, "block": weight.block}
        parts = {"codes": weight.codes, "scales": weight.scales, "zeros": weight.zeros, "order": weight.order}
        parts |= {} if weight.ends is None else {"ends": weight.ends}
        sizes |= {"used_bits": weight.used_bits, "turned": int(weight.turned)}
        sizes |= {"short_scales": 1} if weight.scales.dtype == torch.bfloat16 else {}
        return sizes | {name: self.of(part) for name, part in parts.items()}


def _tensor_of(weight: Weight) -> Tensor:
    return weight.matrix if isinstance(weight, Transposed) else dense(weight)


class NativeOps(Ops):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.inputs: list[ir.Value] = []
        self.nodes: list[ir.Node] = []
        self._values: dict[Tensor, ir.Value] = {}
        self.offsets = Offsets()
        self._file = self.input(contract.WEIGHTS, ir.DataType.UINT8, ["bytes"])

    def input(self, name: str, dtype: ir.DataType, shape: list[int | str]) -> Tensor:
        self.inputs.append(ir.val(name, dtype, shape))
        return self._handle(self.inputs[-1])

    def value_of(self, handle: Tensor) -> ir.Value:
        return self._values[handle]

    def paged_place(self, spans: Tensor, images: Images | None) -> Place:
        rope = self.config.rope
        settings = {"frequencies": self.frequencies.tolist(), "amplitude": float(rope.amplitude)}
        settings |= {"row_pairs": rope.sections[1], "column_pairs": rope.sections[2]} if images else {}
        cos, sin = self._emit("Rope", [spans, images.offsets if images else None], 2, **settings)
        return PagedPlace(cos, sin, spans, images=images)

    def put_rows(self, x: Tensor, images: Images, level: int) -> Tensor:
        return self._emit("PutRows", [x, images.rows, images.places], level=level)[0]

    def embedding(self, table: Weight, ids: Tensor) -> Tensor:
        return self._emit("Embed", [ids], **self.offsets.matrix(table))[0]

    def norm(self, stream: Residual, gain: Weight) -> tuple[Tensor, Tensor]:
        normed, total = self._emit("AddNorm", [*stream], 2, columns=self.config.hidden_size, **self._norm(gain))
        return normed, total

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        if not self.offsets.can_multiply(weight):  # the final gain of a rotated model
            size = self.config.hidden_size
            return self._emit("FloatProduct", [x], rows=size, columns=size, matrix=self.offsets.of(weight))[0]
        return self._emit("Product", [x], bias=self.offsets.of(bias), **self.offsets.matrix(weight))[0]

    def normed_linear(
        self, stream: Residual, gain: Weight, weight: Weight, bias: Weight | None
    ) -> tuple[Tensor, Tensor]:
        return self._normed_product(stream, gain, weight, bias, gated=False)

    def gated_linear(
        self, stream: Residual, gain: Weight, weight: Weight, bias: Weight | None
    ) -> tuple[Tensor, Tensor]:
        return self._normed_product(stream, gain, weight, bias, gated=True)

    def normed_attention(
        self, qkv: Tensor, gains: tuple[Weight, Weight] | None, past: Past, place: Place, layer: int
    ) -> tuple[Tensor, Past]:
        assert isinstance(past, PagePool) and isinstance(place, PagedPlace)
        config, (q_gain, k_gain) = self.config, gains or (None, None)
        [attended] = self._emit(
            "PagedAttention",
            [qkv, place.cos, place.sin, place.spans, past.table, past.pages],
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            gated=int(config.gated_attention),
            layer=config.attention_layers.index(layer),
            layers=len(config.attention_layers),
            window=config.windows[layer] or 0,
            q_norm=self.offsets.of(q_gain),
            k_norm=self.offsets.of(k_gain),
            epsilon=float(config.norm_epsilon),
            frequencies=self.frequencies.tolist(),
        )
        return attended, past

    def delta_net(
        self, net: DeltaNet, mixed: Tensor, w: Weights, past: Past, place: Place, layer: int
    ) -> tuple[Tensor, Past]:
        assert isinstance(past, StatePool) and isinstance(place, PagedPlace)
        sizes = {name: getattr(net, name) for name in ("key_heads", "value_heads", "key_dim", "value_dim", "kernel")}
        offsets = {name: self.offsets.of(w[name]) for name in ("conv", "decay_rate", "step_bias")}
        place_in_pool = {"layer": net.layers.index(layer), "layers": len(net.layers)}
        attributes = sizes | offsets | place_in_pool | self._norm(w["delta_norm"])
        return self._emit("DeltaNet", [mixed, place.spans, past.table, past.states], **attributes)[0], past

    def mixture(self, experts: Experts, stream: Residual, w: Weights) -> tuple[Tensor, Tensor]:
        hidden, residual = self.norm(stream, w["mlp_norm"])
        shared = (
            self.linear(self.gated_linear(stream, w["mlp_norm"], w["gate_up"], None)[0], w["down"])
            if experts.shared_size
            else None
        )
        attributes = {"experts": experts.count, "active": experts.active, "normalized": int(experts.normalized)}
        attributes |= {name: self.offsets.of(w.get(name)) for name in ("router", "shared_gate")}
        for name in ("gate_up", "down"):
            attributes |= {f"{name}_{key}": value for key, value in self.offsets.matrix(w[f"experts.{name}"]).items()}
        return self._emit("Experts", [hidden, shared], **attributes)[0], residual

    def keep_last(self, x: Tensor, place: Place) -> Tensor:
        assert isinstance(place, PagedPlace)
        return self._emit("KeepLast", [x, place.spans])[0]

    def logits(self, hidden: Tensor, table: Weight, coarse_table: Weight | None) -> Tensor:
        attributes = self.offsets.matrix(table if coarse_table is None else coarse_table)
        if coarse_table is not None:
            attributes |= {f"fine_{name}": value for name, value in self.offsets.matrix(table).items()}
        shortlist = min(RESCORED_TOKENS, self.config.vocab_size)
        return self._emit(
            "Head", [hidden], 4, shortlist=shortlist, rescored=int(coarse_table is not None), **attributes
        )[0]

    def score(self, hidden: Tensor, vector: Weight) -> Tensor:
        return self._emit("Score", [hidden], columns=self.config.hidden_size, vector=self.offsets.of(vector))[0]

    def widened(self, x: Tensor) -> Tensor:
        return x

    def label(self, x: Tensor, name: str) -> Tensor:
        self._values[x].name = LABEL_PREFIX + name
        return x

    def _normed_product(
        self, stream: Residual, gain: Weight, weight: Weight, bias: Weight | None, gated: bool
    ) -> tuple[Tensor, Tensor]:
        attributes = self._norm(gain) | self.offsets.matrix(weight)
        y, total = self._emit("NormedProduct", [*stream], 2, gated=int(gated), bias=self.offsets.of(bias), **attributes)
        return y, total

    def _norm(self, gain: Weight) -> dict[str, Any]:
        return {"gain": self.offsets.of(gain), "epsilon": float(self.config.norm_epsilon)}

    def _emit(self, op: str, inputs: list[Tensor | None], outputs: int = 1, **attributes: Any) -> list[Tensor]:
        values = [self._values[handle] for handle in [self._file, *inputs] if handle is not None]
        name = f"{op}.{len(self.nodes)}"
        self.nodes.append(
            ir.node(op, values, attributes, domain=contract.NATIVE_DOMAIN, num_outputs=outputs, name=name)
        )
        return [self._handle(value) for value in self.nodes[-1].outputs]

    def _handle(self, value: ir.Value) -> Tensor:
        handle = torch.empty(0)
        self._values[handle] = value
        return handle
