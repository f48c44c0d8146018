"""ort-eval"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from qwen_runtime import InputError
from qwen_runtime.cli.common import PATH, Command, loads_model, topic
from qwen_runtime.for_export import Passage, Predictor, answers_in, tokenize_file
from qwen_runtime.format.contract import Task

_scoring = topic("Scoring")


@click.command("ort-eval", cls=Command)
@loads_model
@_scoring("--text", type=PATH, required=True, metavar="FILE", help="UTF-8 text, or chats in JSON Lines")
@_scoring("--adapter", type=PATH, metavar="FILE", help="from export-onnx --for")
@_scoring("--reference", metavar="SOURCE", help="the original checkpoint, for KL and top-token agreement")
@_scoring("--windows", type=int, default=8, metavar="N", help="default: 8")
@_scoring("--window-size", type=int, default=512, metavar="N", help="in tokens; default: 512")
@_scoring("--json", "as_json", is_flag=True, help="print one JSON object")
def _command(
    model: Path,
    text: Path,
    adapter: Path | None,
    reference: str | None,
    windows: int,
    window_size: int,
    as_json: bool,
    **loading: Any,
) -> None:
    """Score an export on the second half of each of a text's first windows, or on the answers in a file of chats."""
    # Imported late, so that --help does not wait for torch.
    import torch

    from qwen_export.verify.quality import cut_windows, original_logits, score

    if windows < 1 or window_size < 4:
        raise InputError("--windows must be 1 or more, and --window-size 4 or more")
    predictor = Predictor(model, adapters=adapter and {"it": adapter}, **loading)
    metadata = predictor.metadata
    torch.set_num_threads(predictor.info.threads)  # for the reference
    if metadata.task != Task.GENERATE:
        raise InputError(f"{model}: is made to {metadata.task}, and ort-eval scores models that generate; see ort-info")
    if (answers := answers_in(text, metadata)) is not None:
        passages = _first_answers(answers, text, windows * window_size // 2, predictor.info.context)
    elif len(ids := tokenize_file(text, metadata)) >= 4:
        passages = cut_windows(ids, min(window_size, predictor.info.context), windows)
    else:
        raise InputError(f"{text}: has {len(ids)} tokens, and scoring needs at least 4")
    figures = score(predictor, passages, original_logits(reference, passages, metadata) if reference else None)
    print(json.dumps(figures) if as_json else "\n".join(f"{key:<21}{value:.5g}" for key, value in figures.items()))


def _first_answers(answers: Iterator[Passage], path: Path, tokens: int, context: int) -> list[Passage]:
    """Until they have this many tokens. The last may be cut short, and so may one that passes the context."""
    passages = []
    for ids, start in answers:
        if start < context:
            passages.append(Passage(ids[: min(start + tokens, context)], start))
            tokens -= len(passages[-1].ids) - start
        if not tokens:
            break
    if not passages:
        raise InputError(f"{path}: has no assistant's turn that begins within the context of {context} tokens")
    return passages


main = _command.run
