"""An export's MTP head, as a model of one layer over the same weights."""

from dataclasses import replace
from typing import Any

import numpy as np

from qwen_runtime.backend.base import ExtraInputs, Span
from qwen_runtime.format.contract import HIDDEN, Metadata


def head_metadata(metadata: Metadata) -> Metadata:
    return replace(metadata, layers=1, recurrent_layers=[], native_graph=metadata.mtp_head_graph)


class HiddenInputs(ExtraInputs):
    def __init__(self, metadata: Metadata) -> None:
        self._width = metadata.hidden_size

    def feeds(self, spans: list[Span]) -> dict[str, Any]:
        rows = [np.zeros((len(span.tokens), self._width)) if span.hidden is None else span.hidden for span in spans]
        return {HIDDEN: np.concatenate(rows, dtype=np.float32)}
