"""The multi-token prediction head of Qwen3.5 and Qwen3-Next."""

from qwen_export.model.config import Config
from qwen_export.model.mtp import JOIN, LAYER, OUT, head_config
from qwen_export.model.table import Shape, gain, layer_table
from qwen_export.model.weights import Stage
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.read.tensors import MTP

_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def mtp_head(checkpoint: Checkpoint) -> Checkpoint:
    config = head_config(checkpoint.config)
    return checkpoint.part(MTP, config, mtp_shapes(config))


def mtp_shapes(config: Config) -> dict[str, Shape]:
    hidden = config.hidden_size
    expected: dict[str, Shape] = {"fc.weight": (hidden, 2 * hidden)} | {f"{name}.weight": (hidden,) for name in _NORMS}
    for entry in layer_table(config, 0).values():
        expected |= {f"layers.0.{part}": shape for part, shape in entry.parts.items()}
    return expected


def mtp_stages(head: Checkpoint) -> list[Stage]:
    embedding_norm, hidden_norm, norm = (head.join(gain(head.config, name, head.config.hidden_size)) for name in _NORMS)
    from_embedding, from_hidden = head.read("fc.weight").chunk(2, 1)
    join = {
        "embedding_norm": embedding_norm,
        "embedding": from_embedding,
        "hidden_norm": hidden_norm,
        "hidden": from_hidden,
    }
    return [Stage(JOIN, join), Stage(LAYER, head.layer(0).weights, 0), Stage(OUT, {"norm": norm})]
