"""ort-eval"""

import json
from pathlib import Path
from typing import Any

import click

from qwen_runtime import InputError, Model
from qwen_runtime.cli.common import PATH, Command, loads_model, topic
from qwen_runtime.for_export import tokenize_file
from qwen_runtime.format.contract import Task
from qwen_runtime.format.modelfile import find_graph, read_metadata

_scoring = topic("Scoring")


@click.command("ort-eval", cls=Command)
@loads_model
@_scoring("--text", type=PATH, required=True, metavar="FILE", help="UTF-8 text")
@_scoring("--reference", metavar="SOURCE", help="the original checkpoint, for KL and top-token agreement")
@_scoring("--windows", type=int, default=8, metavar="N", help="default: 8")
@_scoring("--window-size", type=int, default=512, metavar="N", help="in tokens; default: 512")
@_scoring("--json", "as_json", is_flag=True, help="print one JSON object")
def _command(
    model: Path, text: Path, reference: str | None, windows: int, window_size: int, as_json: bool, **loading: Any
) -> None:
    """Score an export on the second half of each of a text's first windows."""
    # Imported late, so that --help does not wait for torch.
    import torch

    from qwen_export.verify.quality import cut_windows, original_logits, score

    if windows < 1 or window_size < 4:
        raise InputError("--windows must be 1 or more, and --window-size 4 or more")
    loaded, metadata = Model(model, **loading), read_metadata(find_graph(model))
    torch.set_num_threads(loaded.info.threads)  # for the reference
    if metadata.task != Task.GENERATE:
        raise InputError(f"{model}: is made to {metadata.task}, and ort-eval scores models that generate; see ort-info")
    ids = tokenize_file(text, metadata)
    if len(ids) < 4:
        raise InputError(f"{text}: has {len(ids)} tokens, and scoring needs at least 4")
    scored = cut_windows(ids, min(window_size, metadata.max_positions), windows)
    figures = score(loaded.logits, scored, original_logits(reference, scored, metadata) if reference else None)
    print(json.dumps(figures) if as_json else "\n".join(f"{key:<21}{value:.5g}" for key, value in figures.items()))


main = _command.run
