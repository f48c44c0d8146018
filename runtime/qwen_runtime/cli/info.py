"""ort-info"""

import json
from collections import Counter
from typing import Any

import click

from qwen_runtime.cli.common import MODEL, Command, refuse_together
from qwen_runtime.format.contract import Metadata, Task
from qwen_runtime.format.integrity import StoredWeights
from qwen_runtime.format.modelfile import check_data_file, find_graph, read_metadata
from qwen_runtime.hub.find import find_model

_SHAPE = ["layers", "hidden_size", "kv_heads", "head_dim", "vocab_size", "max_positions"]


@click.command("ort-info", cls=Command)
@click.argument("model", type=MODEL, required=False)
@click.option("--json", "as_json", is_flag=True, help="print one JSON object")
@click.option("--verify", is_flag=True, help="read all the weights, and fail unless they match their stored hash")
@click.option("--kept", is_flag=True, help="list what hub ids have left on this machine")
@click.option("--remove", metavar="HUB_ID", help="delete the exports that are kept for this id")
def _command(model: str | None, as_json: bool, verify: bool, kept: bool, remove: str | None) -> None:
    """Say what a file is, where it came from and what the gate measured. Only --verify reads the weights."""
    refuse_together({"MODEL": model, "--kept": kept or None, "--remove": remove})
    refuse_together({"--verify": verify or None, "--kept": kept or None, "--remove": remove})
    if model is not None:
        _describe(model, as_json, verify)
    elif kept or remove is not None:
        _list_kept(remove, as_json)
    else:
        raise click.UsageError("give a MODEL, --kept or --remove")


def _list_kept(to_remove: str | None, as_json: bool) -> None:
    from qwen_runtime.hub.inventory import inventory, remove

    items, left = (inventory(), []) if to_remove is None else remove(to_remove)
    if as_json:
        listed = [{"id": str(name), "kind": kind, "bytes": size, "path": str(path)} for name, kind, size, path in items]
        print(json.dumps({"kept" if to_remove is None else "removed": listed}))
        return
    for item in items:
        kind = item.kind if to_remove is None else "removed"
        print(f"{item.bytes / 1e6:9,.1f} MB  {kind:<17}  {_shown(str(item.name))}")
    for item in left:
        print(f"{item.bytes / 1e6:,.1f} MB of downloads stay, since other programs may use them; to delete them, run")
        print(f"  hf cache rm model/{item.name.repository}")
    if not items:
        print("No hub id has left anything here.")


def _describe(model: str, as_json: bool, verify: bool) -> None:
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
