"""ort-info"""

import json
from collections import Counter
from typing import Any

import click

from qwen_runtime.cli.common import MODEL, Command
from qwen_runtime.format.contract import Metadata, Task
from qwen_runtime.format.integrity import StoredWeights
from qwen_runtime.format.modelfile import check_data_file, find_graph, read_metadata
from qwen_runtime.hub.find import find_model

_SHAPE = ["layers", "hidden_size", "kv_heads", "head_dim", "vocab_size", "max_positions"]


@click.command("ort-info", cls=Command)
@click.argument("model", type=MODEL)
@click.option("--json", "as_json", is_flag=True, help="print one JSON object")
@click.option("--verify", is_flag=True, help="read all the weights, and fail unless they match their stored hash")
def _command(model: str, as_json: bool, verify: bool) -> None:
    """Say what a file is, how it was made and what the gate measured. Only --verify reads the weights."""
    path = find_graph(find_model(model).path)
    metadata = read_metadata(path)
    facts = _facts(metadata, path.stat().st_size)
    if verify:
        check_data_file(path, metadata)
        StoredWeights(path, metadata).verify()
        facts["weights_match_hash"] = True
    if widths := not as_json and facts["origin"].get("widths"):
        counts = sorted(Counter(widths.values()).items())
        facts["origin"] |= {"widths": ", ".join(f"{count} of {bits} bits" for bits, count in counts)}
    print(
        json.dumps(facts) if as_json else "\n".join(_lines(facts | {"verification": facts["verification"] or "none"}))
    )


main = _command.run


def _facts(metadata: Metadata, graph_bytes: int) -> dict[str, Any]:
    def own(*names: str) -> dict[str, Any]:
        return {name: getattr(metadata, name) for name in names}

    return {
        **own("task", "precision", "device", "graph", "compact", "format_version"),
        "native_kernels": bool(metadata.native_graph),
        "gpu_graph": bool(metadata.gpu_graph),
        "mtp_head": bool(metadata.mtp_head_graph),
        "images": bool(metadata.vision),
        "bytes": graph_bytes + metadata.data_bytes,
        **own("data_file", *_SHAPE),
        "recurrent_layers": len(metadata.recurrent_layers),
        "tokenizer": bool(metadata.tokenizer),
        "chat_template": bool(metadata.chat_template),
        **(own("stop_ids", "sampling") if metadata.task == Task.GENERATE else {}),
        **(own("pooling", "prompts") if metadata.task == Task.EMBED else {}),
        **own("origin", "verification"),
    }


def _lines(facts: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for key, value in facts.items():
        label = indent + _shown(key).replace("_", " ")
        if isinstance(value, dict):
            lines += [label, *_lines(value, indent + "  ")] if value else []
        else:
            lines.append(f"{label:<25} {_shown(value)}")
    return lines


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)
