"""ort-eval"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from qwen_runtime.cli.common import Parser, add_model_arguments, model_arguments, run_command
from qwen_runtime.errors import InputError
from qwen_runtime.loaded import LoadedModel


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("ort-eval", "Score an export on the second half of each of a text's first windows.")
    add_model_arguments(parser)
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="UTF-8 text")
    parser.add_argument("--reference", metavar="SOURCE", help="the original checkpoint, for KL and top-token agreement")
    parser.add_argument("--windows", type=int, default=8, metavar="N", help="default: 8")
    parser.add_argument("--window-size", type=int, default=512, metavar="N", help="in tokens; default: 512")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return run_command(parser, _evaluate, argv)


def _evaluate(arguments: argparse.Namespace) -> None:
    # Imported late, so that --help does not wait for torch.
    import numpy as np

    from qwen_export.read.texts import tokenize_file
    from qwen_export.verify.quality import cut_windows, original_logits, score

    if arguments.windows < 1 or arguments.window_size < 4:
        raise InputError("--windows must be 1 or more, and --window-size 4 or more")
    model = LoadedModel(arguments.model, **model_arguments(arguments))
    ids = tokenize_file(arguments.text, model.metadata)
    if len(ids) < 4:
        raise InputError(f"{arguments.text}: has {len(ids)} tokens, and scoring needs at least 4")
    windows = cut_windows(ids, min(arguments.window_size, model.context), arguments.windows)
    original = original_logits(arguments.reference, windows, model.metadata) if arguments.reference else None
    figures = score(lambda window: np.concatenate(model.engine.score(window)), windows, original)
    print(
        json.dumps(figures) if arguments.json else "\n".join(f"{key:<21}{value:.5g}" for key, value in figures.items())
    )
