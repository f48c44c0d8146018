"""The one description of a layer's weights. Reading, rotation and size estimates follow from it."""

from dataclasses import dataclass

from qwen_export.model.config import Config

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    parts: dict[str, Shape]  # the checkpoint's tensors whose rows make it up, by their names inside a layer
    reads_through: str | None = None  # if it reads the residual stream: the norm that comes between
    writes: bool = False  # whether its output is added to the residual stream

    @property
    def shape(self) -> Shape:
        first, *_ = self.parts.values()
        return (sum(shape[0] for shape in self.parts.values()), *first[1:])


def layer_table(config: Config) -> dict[str, Entry]:
    """Under the definition's names, in the order of the data file."""
    hidden, inner = config.hidden_size, config.intermediate_size
    q, k, v = config.qkv_sizes
    table = {
        "attention_norm": Entry({"input_layernorm.weight": (hidden,)}),
        "mlp_norm": Entry({"post_attention_layernorm.weight": (hidden,)}),
    }

    def add(name: str, rows: dict[str, int], columns: int, has_bias: bool, norm: str | None) -> None:
        """A matrix with no norm before it is one that writes."""
        matrices: dict[str, Shape] = {f"{part}.weight": (count, columns) for part, count in rows.items()}
        table[name] = Entry(matrices, reads_through=norm, writes=norm is None)
        if has_bias:
            table[f"{name}_bias"] = Entry(
                {f"{part}.bias": (count,) for part, count in rows.items()}, writes=norm is None
            )

    projections = {"self_attn.q_proj": q, "self_attn.k_proj": k, "self_attn.v_proj": v}
    add("qkv", projections, hidden, config.qkv_bias, norm="attention_norm")
    add("out", {"self_attn.o_proj": hidden}, q, config.out_bias, norm=None)
    add("gate_up", {"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden, config.mlp_bias, norm="mlp_norm")
    add("down", {"mlp.down_proj": hidden}, inner, config.mlp_bias, norm=None)
    if config.qk_norm:
        table |= {name: Entry({f"self_attn.{name}.weight": (config.head_dim,)}) for name in ("q_norm", "k_norm")}
    return table
