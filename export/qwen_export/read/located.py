"""A model that has been found, in whatever format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from qwen_export.read.tensors import Header


class Rounding(NamedTuple):
    """How a source is quantized."""

    name: str
    # The smallest precisions that add little to its loss, for when its codes cannot carry over.
    calibrated: str = "int8"
    uncalibrated: str = "int8"
    code_bits: int | None = None  # of most of its weights, if it is known that they can


@dataclass(frozen=True)
class Source:
    path: Path  # which leads to it again
    folder: Path  # with config.json, and the tokenizer
    headers: Callable[[], dict[str, Header]]
    rounding: Rounding | None = None  # unless config.json says
    about: dict[str, Any] = field(default_factory=dict)  # what it says of itself, for the export's origin
    scratch: object = None  # which lives as long as it does
