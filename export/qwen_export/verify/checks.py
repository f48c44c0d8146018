"""The list of checks that a staged export must pass. Each raises, or returns the metadata with what it found."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from qwen_export.progress import say
from qwen_export.read.checkpoint import Checkpoint
from qwen_export.recipe import Recipe
from qwen_export.verify.gate import Gate
from qwen_export.verify.images import ImageGate
from qwen_export.verify.mtp import check_mtp
from qwen_export.verify.native import check_same_bits
from qwen_export.verify.noise import exact_limits
from qwen_export.verify.original import run_original
from qwen_export.verify.prediction import check_prediction
from qwen_export.verify.probe import probe_ids
from qwen_export.verify.report import summary
from qwen_export.verify.trace import check_opens
from qwen_export.write import compact
from qwen_runtime.format.contract import Metadata

Check = Callable[[Path, Metadata], Metadata]


class Proof:
    """What the untouched checkpoint gives. It is made first, so that a misread one is refused at once."""

    def __init__(self, checkpoint: Checkpoint, assets: Metadata, must_predict: bool, verbose: bool) -> None:
        self._checkpoint, self._assets, self._verbose = checkpoint, assets, verbose
        self._original = run_original(checkpoint, probe_ids(assets))
        self._predicted = check_prediction(checkpoint, assets, self._original) if must_predict else None
        self._limits = exact_limits(checkpoint, self._original)

    def checks(self, recipe: Recipe, max_kl: float) -> tuple[list[Gate], list[Check]]:
        """The gates follow the weights as those are written, and the checks run afterwards."""
        gates = [Gate(self._checkpoint.config, recipe, max_kl, self._original, self._limits)]
        checks: list[Check] = [check_opens] if recipe.activations == "bf16" else []  # the gate may run a widened copy
        checks.append(partial(self._check_text, gates[0]))
        if recipe.images:
            image_gate = ImageGate(self._checkpoint, recipe, self._assets, max_kl)
            gates.append(image_gate.answer)
            checks.append(partial(self._check_images, image_gate))
        if recipe.mtp:
            checks.append(partial(self._check_mtp, recipe))
        if recipe.compact:
            checks.append(_check_compact)
        return gates, checks

    def _check_text(self, gate: Gate, path: Path, metadata: Metadata) -> Metadata:
        say("verifying")
        metadata = gate.check(path, metadata, self._verbose)
        say(summary(metadata.verification))
        return metadata if self._predicted is None else _noting(metadata, tokens_predicted=round(self._predicted, 2))

    def _check_images(self, gate: ImageGate, path: Path, metadata: Metadata) -> Metadata:
        figures = gate.check(path, metadata, self._verbose)
        tower, answer = figures["tower_error"], figures["answer_relative_error"]
        say(f"on a picture, the tower is within {tower:.1e}, and an answer's logits within {answer:.1e}")
        return _noting(metadata, images=figures)

    def _check_mtp(self, recipe: Recipe, path: Path, metadata: Metadata) -> Metadata:
        figures = check_mtp(path, metadata, self._checkpoint, self._original, recipe, self._limits.worst)
        say(f"the MTP head's logits are within {figures['logits_error']:.1e} of the checkpoint's")
        return _noting(metadata, mtp=figures)


def _check_compact(path: Path, metadata: Metadata) -> Metadata:
    check_same_bits(path, path.with_name(compact.GRAPH))
    say("the compact file gives the same bits on the native kernels")
    return metadata


def _noting(metadata: Metadata, **figures: object) -> Metadata:
    return replace(metadata, verification=metadata.verification | figures)
