"""Operators that ONNX Runtime has on both CUDA and WebGPU, over packed tokens and pages.

Running the definition on these records a graph, and computes nothing: every tensor is a handle with no data. All is in
float32, which Qwen cannot overflow, but for the two operators that GPUs have only in 16 bits.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qwen_export.model.config import Config, DeltaNet, Experts
from qwen_export.model.ops.base import Images, Ops, Past, Place, Residual, Weights, dense
from qwen_export.model.weights import Packed, Transposed, Weight, hadamard

_FLOAT, _HALF, _MS = ir.DataType.FLOAT, ir.DataType.FLOAT16, "com.microsoft"
_SLOW_FREQUENCY = 1e-3  # radians a token


@dataclass(frozen=True)
class PackedPlace(Place):
    """`cos` and `sin` have a first row that turns nothing, and then one for each token."""

    rope_rows: Tensor  # [tokens * heads of Q, K and V, 1]
    kept_rows: Tensor
    attention: list[Tensor]  # the starts of the spans, their past lengths, and their pages
    bounds: Tensor
    recurrence: list[Tensor]  # the starts of the sequences, the states to read, and those to write


class Pools(NamedTuple):
    """A layer's keys and values, or its two kinds of state."""

    first: Tensor
    second: Tensor


class GpuOps(Ops):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.nodes: list[ir.Node] = []
        self.values: dict[Tensor, ir.Value] = {}
        self.initializers: dict[object, ir.Value] = {}
        self.stored: dict[Tensor, ir.ExternalTensor] = {}  # by stand-in
        self._latest_bias: Weight | None = None

    def handle(self, value: ir.Value) -> Tensor:
        self.values[handle := torch.empty(0)] = value
        return handle

    def emit_many(self, op: str, inputs: list[Tensor | None], outputs: int, **attributes: Any) -> list[Tensor]:
        domain, _, kind = op.rpartition("::")
        values = [None if each is None else self.values[each] for each in inputs]
        name = f"{kind}.{len(self.nodes)}"
        self.nodes.append(ir.node(kind, values, attributes, domain=domain, num_outputs=outputs, name=name))
        return [self.handle(value) for value in self.nodes[-1].outputs]

    def emit(self, op: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        return self.emit_many(op, list(inputs), 1, **attributes)[0]

    def constant(self, array: Any, dtype: type = np.int64) -> Tensor:
        array = np.asarray(array, dtype)
        return self._initializer((array.dtype, array.shape, array.tobytes()), ir.tensor(array))

    def cast(self, x: Tensor, dtype: ir.DataType) -> Tensor:
        return self.emit("Cast", x, to=int(dtype))

    def shaped(self, x: Tensor, *tail: int) -> Tensor:
        return self.emit("Reshape", x, self.constant([-1, *tail]))

    def embedding(self, table: Weight, ids: Tensor) -> Tensor:
        if not isinstance(table, Packed):
            rows = self.emit("Gather", self._weight(table, None), ids)
            return rows if self._type_of(table) == _FLOAT else self.cast(rows, _FLOAT)
        scales = self._weight(table.scales, shape=[*table.scales.shape, 1])
        zeros = self._weight(table.zeros, None, [*dense(table.zeros).shape, 1])
        settings = {"bits": table.bits, "block_size": table.block, "gather_axis": 0, "quantize_axis": 2}
        blocks = self.emit(
            f"{_MS}::GatherBlockQuantized", self._weight(table.codes, None), ids, scales, zeros, **settings
        )
        return self.shaped(blocks, table.shape[1])

    def put_rows(self, x: Tensor, images: Images, level: int) -> Tensor:
        """Shapes are fixed here, so every token has a row, of zeros for text. `places` is 1 for text, and else 0."""
        size, axis = self.config.hidden_size, self.constant([1])
        rows = self.emit("Slice", images.rows, self.constant([level * size]), self.constant([(level + 1) * size]), axis)
        return self.emit("Add", x if level else self.emit("Mul", x, images.places), rows)

    def rms_norm(self, x: Tensor, gain: Weight) -> Tensor:
        return self._normed(x, self._weight(gain))

    def add_rms_norm(self, residual: Tensor, update: Tensor, gain: Weight) -> tuple[Tensor, Tensor]:
        inputs: list[Tensor | None] = [residual, update, self._weight(gain)]
        epsilon = float(self.config.norm_epsilon)
        normed, *unread, total = self.emit_many(f"{_MS}::SkipSimplifiedLayerNormalization", inputs, 4, epsilon=epsilon)
        for statistic in unread:
            self.values[statistic].name = ""
        return normed, total

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        y = self._quantized_product(x, weight) if isinstance(weight, Packed) else self._float_product(x, weight)
        return y if bias is None else self.emit("Add", y, self._weight(bias))

    def normed_linear(
        self, stream: Residual, gain: Weight, weight: Weight, bias: Weight | None
    ) -> tuple[Tensor, Tensor]:
        self._latest_bias = bias  # attention needs that of its keys
        return super().normed_linear(stream, gain, weight, bias)

    def gate_halves(self, both: Tensor) -> Tensor:
        gate, up = self.emit_many("Split", [both], 2, axis=1, num_outputs=2)
        return self.emit("Mul", self.emit(f"{_MS}::QuickGelu", gate, alpha=1.0), up)

    def normed_attention(
        self, qkv: Tensor, gains: tuple[Weight, Weight] | None, past: Past, place: Place, layer: int
    ) -> tuple[Tensor, Past]:
        """Each step takes Q, K and V together, since on a GPU it is the number of steps that costs."""
        assert isinstance(place, PackedPlace)
        config, width, gate = self.config, sum(self.config.qkv_sizes), None
        if config.gated_attention:
            qkv, gate = self.emit_many("Split", [qkv, self.constant([width, config.qkv_sizes[0]])], 2, axis=1)
        heads = self.shaped(self._normed_heads(qkv, gains) if gains else qkv, 1, config.head_dim)
        turning = {"num_heads": 1, "rotary_embedding_dim": config.rotary_dim}
        heads = self.emit(f"{_MS}::RotaryEmbedding", heads, place.rope_rows, place.cos, place.sin, **turning)
        qkv = self.shaped(heads, width)
        if self._latest_bias is not None and not gains:
            qkv = self.emit("Sub", qkv, self._steady_keys(self._latest_bias))
        attended, *present = self.emit_many(
            f"{_MS}::PagedAttention",
            [self.cast(qkv, _HALF), None, None, *past, *place.attention, *[None] * 8, place.bounds],
            3,
            num_heads=config.heads,
            kv_num_heads=config.kv_heads,
            scale=config.head_dim**-0.5,
            local_window_size=config.windows[layer] or -1,
        )
        attended = self.cast(attended, _FLOAT)
        return attended if gate is None else self.emit("Mul", attended, self.emit("Sigmoid", gate)), Pools(*present)

    def delta_net(
        self, net: DeltaNet, mixed: Tensor, w: Weights, past: Past, place: Place, layer: int
    ) -> tuple[Tensor, Past]:
        assert isinstance(place, PackedPlace)
        starts, read, written = place.recurrence
        conv, state = (self.emit("Gather", pool, read) for pool in past)
        qkv, gate, strength, step = self.emit_many("Split", [mixed, self.constant(net.mixed_sizes)], 4, axis=1)
        inputs = [qkv, self._weight(w["conv"]), starts, None, conv]
        qkv, conv = self.emit_many(f"{_MS}::VarlenCausalConvWithState", inputs, 2, activation="silu")
        log_rate = self.emit("Log", self.emit("Neg", self._weight(w["decay_rate"])))
        heads, state = self.emit_many(
            f"{_MS}::GatedDeltaNet",
            [qkv, None, None, starts, step, strength, state, log_rate, self._weight(w["step_bias"])],
            2,
            gate_activation="qwen",  # softplus, by the only name that both providers take
            beta_activation="sigmoid",
            qk_l2_norm=1,
        )
        heads, epsilon = self.shaped(heads, net.qkv_sizes[2]), float(self.config.norm_epsilon)
        recalled = self.emit(f"{_MS}::GatedRMSNorm", heads, self._weight(w["delta_norm"]), gate, epsilon=epsilon)
        return recalled, Pools(
            self.emit("ScatterND", past[0], written, conv), self.emit("ScatterND", past[1], written, state)
        )

    def mixture(self, experts: Experts, stream: Residual, w: Weights) -> tuple[Tensor, Tensor]:
        hidden, residual = self.norm(stream, w["mlp_norm"])
        scores = self.linear(hidden, w["router"])
        update = self.routed(experts, hidden, scores, w)
        if not experts.normalized:  # the operators normalize whatever they are told, so that is undone
            shares, _ = self.emit_many("TopK", [self.emit("Softmax", scores), self.constant([experts.active])], 2)
            update = self.emit("Mul", update, self.emit("ReduceSum", shares, self.constant([1])))
        if experts.shared_size:
            shared = self.linear(self.gate_halves(self.linear(hidden, w["gate_up"])), w["down"])
            share = self.emit("Sigmoid", self.linear(hidden, w["shared_gate"]))
            update = self.emit("Add", update, self.emit("Mul", shared, share))
        return update, residual

    def routed(self, experts: Experts, x: Tensor, scores: Tensor, w: Weights) -> Tensor:
        first, second = w["experts.gate_up"], w["experts.down"]
        settings: dict[str, Any] = {"k": experts.active, "activation_type": "swiglu", "swiglu_fusion": 1}
        settings |= {"activation_alpha": 1.0, "activation_beta": 0.0, "normalize_routing_weights": 1}
        weights: list[Tensor | None] = []
        if isinstance(first, Packed) and isinstance(second, Packed):
            op, dtype = "QMoE", _HALF
            settings |= {"expert_weight_bits": first.bits, "block_size": first.block, "weights_prepacked": 0}
            for stack in (first, second):
                weights += [self._weight(stack.codes, None), self._weight(stack.scales, _HALF), None]
            zeros = [None if stack.zeros is None else self._weight(stack.zeros, None) for stack in (first, second)]
            weights += [None, None, None, *zeros]
        else:
            op, dtype = "MoE", self._type_of(first)
            weights = [self._weight(first, None), None, self._weight(second, None)]
        y = self.emit(f"{_MS}::{op}", self.cast(x, dtype), self.cast(scores, dtype), *weights, **settings)
        return self.cast(y, _FLOAT)

    def keep_last(self, x: Tensor, place: Place) -> Tensor:
        assert isinstance(place, PackedPlace)
        return self.emit("Gather", x, place.kept_rows)

    def logits(self, hidden: Tensor, table: Weight, coarse_table: Weight | None) -> Tensor:
        return self.linear(hidden, table)

    def score(self, hidden: Tensor, vector: Weight) -> Tensor:
        return self.emit("MatMul", hidden, self._weight(vector, shape=[self.config.hidden_size, 1]))

    def widened(self, x: Tensor) -> Tensor:
        return x

    def _normed(self, x: Tensor, gain: Tensor) -> Tensor:
        return self.emit("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=float(self.config.norm_epsilon))

    def _normed_heads(self, qkv: Tensor, gains: tuple[Weight, Weight]) -> Tensor:
        """All heads are normed, and those of V are then put back as they were."""
        config, ones = self.config, self.constant(np.ones(self.config.head_dim), np.float32)
        kinds = np.repeat([0, 1, 2], [config.heads, config.kv_heads, config.kv_heads])
        by_kind = self.shaped(self.emit("Concat", *map(self._weight, gains), ones, axis=0), config.head_dim)
        heads = self.shaped(qkv, len(kinds), config.head_dim)
        normed = self.emit("Mul", self._normed(heads, ones), self.emit("Gather", by_kind, self.constant(kinds)))
        return self.emit("Where", self.constant(kinds[:, None] == 2, np.bool_), heads, normed)

    def _steady_keys(self, bias: Weight) -> Tensor:
        """The part of the keys' bias that RoPE hardly turns. Taking it from every key changes no attention weight.

        In Qwen2.5 it is in the hundreds, and would leave few of a 16-bit key's digits for the rest.
        """
        config, steady = self.config, np.ones(self.config.head_dim)
        steady[: config.rotary_dim] = np.tile(np.where(self.frequencies < _SLOW_FREQUENCY, config.rope.amplitude, 0), 2)
        shares = [np.zeros(config.qkv_sizes[0]), np.tile(steady, config.kv_heads), np.zeros(config.qkv_sizes[2])]
        return self.emit("Mul", self._weight(bias), self.constant(np.concatenate(shares), np.float32))

    def _quantized_product(self, x: Tensor, weight: Packed) -> Tensor:
        rows, columns = weight.shape
        if weight.order is not None:
            x = self.emit("Gather", x, self._weight(weight.order, None), axis=1)
        if weight.turned:
            turn = self.constant(hadamard(weight.block), np.float32)
            x = self.shaped(self.emit("MatMul", self.shaped(x, weight.block), turn), columns)
        parts = [self._weight(weight.codes, None), self._weight(weight.scales)]
        parts += [] if weight.zeros is None else [self._weight(weight.zeros, None)]
        return self.emit(f"{_MS}::MatMulNBits", x, *parts, N=rows, K=columns, bits=weight.bits, block_size=weight.block)

    def _float_product(self, x: Tensor, weight: Weight) -> Tensor:
        """Weights of 16 bits are multiplied as they are, since widening them would double their memory."""
        stored = weight.matrix if isinstance(weight, Transposed) else weight
        dtype, matrix = self._type_of(stored), self._weight(stored, None)
        x = x if dtype == _FLOAT else self.cast(x, dtype)
        y = self.emit("MatMul", x, matrix) if isinstance(weight, Transposed) else self.emit("Gemm", x, matrix, transB=1)
        return y if dtype == _FLOAT else self.cast(y, _FLOAT)

    def _type_of(self, weight: Weight) -> ir.DataType:
        return self.stored[dense(weight)].dtype

    def _weight(
        self, weight: Weight | None, dtype: ir.DataType | None = _FLOAT, shape: list[int] | None = None
    ) -> Tensor:
        """In that type, to which ONNX Runtime casts it once, at load. None leaves it as it is stored."""
        old = self.stored[dense(weight)]
        size = ir.Shape(shape or old.shape)
        tensor = ir.ExternalTensor(old.location, old.offset, old.length, old.dtype, shape=size, name=old.name)
        handle = self._initializer((old.name, *size), tensor)
        return handle if dtype in (None, old.dtype) else self.cast(handle, dtype or old.dtype)

    def _initializer(self, key: object, tensor: ir.TensorProtocol) -> Tensor:
        if key not in self.initializers:
            name = f"{tensor.name or 'constant'}.{len(self.initializers)}"
            self.initializers[key] = ir.val(name, tensor.dtype, list(tensor.shape.numpy()), const_value=tensor)
        return self.handle(self.initializers[key])
