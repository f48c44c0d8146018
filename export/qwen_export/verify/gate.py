"""The gate: a chain of checks from the untouched checkpoint to the written file, as the runtime runs it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qwen_export.model.config import Config
from qwen_export.model.ops.base import dense
from qwen_export.model.staged import StagedRun
from qwen_export.model.weights import Quantized, Stage
from qwen_export.progress import say
from qwen_export.recipe import Recipe
from qwen_export.verify import limits
from qwen_export.verify.errors import (
    against_embedding,
    describe,
    forgive_ties,
    overall_error,
    refuse,
    rounding_steps,
    worst_error,
)
from qwen_export.verify.loss import distance, loss_figures
from qwen_export.verify.native import trace_native
from qwen_export.verify.noise import Limits, RoundingOps, kernel_limits
from qwen_export.verify.original import Original
from qwen_export.verify.probe import as_images, probe_loading, run_probe
from qwen_export.verify.ties import Comparison, TieNotingOps
from qwen_export.verify.trace import trace
from qwen_export.verify.vectors import make_vectors
from qwen_runtime.errors import NoGpuError
from qwen_runtime.format.contract import LOGITS, Metadata, Task
from qwen_runtime.runners.base import Floats, Runner, check_finite
from qwen_runtime.runners.cuda import cuda_installed
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.native import library
from qwen_runtime.runners.native.runner import NativeRunner
from qwen_runtime.runners.sight import Placed
from qwen_runtime.runners.stock.runner import StockRunner

Figures = dict[str, Any]


class Gate:
    """Follows the stream of weights with torch, then holds the finished file to what it saw."""

    def __init__(
        self,
        config: Config,
        recipe: Recipe,
        max_kl: float,
        original: Original,
        exact_limits: Limits,
        images: Sequence[Placed] = (),
    ) -> None:
        """`exact_limits` are for whatever is computed in float32."""
        self._exact_limits, tolerance = exact_limits, exact_limits.worst
        self._recipe, self._max_kl, self._tolerance, self._images = recipe, max_kl, tolerance, images
        self._ids, self._original, self._original_logits = original.ids, original.outputs, original.logits
        ids = torch.tensor([self._ids])
        self._exact, float_ops = recipe.exact, TieNotingOps(config, tolerance)
        self._ops = float_ops if self._exact else TieNotingOps(config, tolerance, recipe.dtype)
        seen = as_images(images, len(self._ids))
        self._unrounded = StagedRun(float_ops, ids, record=True, images=seen)
        self._expected = self._unrounded if self._exact else StagedRun(self._ops, ids, record=True, images=seen)
        self._noisy = StagedRun(RoundingOps(config, recipe), ids, images=seen)
        self._to_original = Comparison(float_ops, len(self._ids))
        self._comparable = len(self._ids)  # positions, before any tie that a graph broke the other way
        self._rounding_steps = 0.0
        self._is_rescored = config.task == Task.GENERATE and recipe.head_bits is not None

    def follow(self, transformed: Stage, rounded: Stage) -> None:
        """Takes each stage before rounding and after."""
        self._unrounded.advance(transformed)
        self._check_transform(transformed)
        if not self._exact:
            if not self._images:  # the gate for text has seen to that
                self._check_rounding(transformed, rounded)
            self._expected.advance(rounded)
            self._noisy.advance(rounded)

    def check(self, path: Path, metadata: Metadata, verbose: bool) -> Metadata:
        """The metadata, with the gate's figures in it. Raises, naming the first stage that diverges, if it fails."""
        check_finite(self._expected.logits[0].numpy())
        figures: Figures = {"passed": True, "positions": len(self._ids), "exact_tolerance": self._tolerance}
        if not self._exact:
            figures["exact_error"], logits = self._check_graph(path, metadata, verbose)
        elif verbose:
            self._check_graph(path, metadata, verbose)
        runner, figures["ran_on"] = _open(path, metadata, streamed=self._ops.config.experts is not None)
        if runner is not None:
            positions, logits = run_probe(runner, self._ids, self._images)
            metadata = replace(metadata, test_vectors=make_vectors(runner, metadata))
            del runner
            if self._exact and not worst_error(logits, self._expected_at(positions)) <= self._tolerance:
                self._check_graph(path, metadata, verbose=False)  # to name the layer, if one is at fault
            figures |= self._check_kernels(positions, logits, "this machine's kernels")
        figures["verified_on_device"] = figures["ran_on"] == metadata.device
        if not self._exact:
            figures |= self._check_loss(logits) | {"rounding_steps": self._rounding_steps}
        if metadata.native_graph and library.why_unusable():
            figures["native"] = None
        elif metadata.native_graph:
            cache_type, native = self._check_native(path, metadata, verbose)
            metadata, figures["native"] = replace(metadata, native_cache_type=cache_type), _rounded(native)
        if (compared := min(self._comparable, self._to_original.positions)) < len(self._ids):
            figures["exact_positions"] = compared
        return replace(metadata, verification=_rounded(figures))

    def _check_native(self, path: Path, metadata: Metadata, verbose: bool) -> tuple[str, Figures]:
        """The cache type to use by default, and the figures."""
        traced = trace_native(path, metadata, self._ids, "fp32", self._images)
        figures: Figures = {
            "exact_error": self._check_stages(traced, "the torch definition in the native graph", verbose)
        }
        for narrow in ("fp16", "int8"):
            logits = trace_native(path, metadata, self._ids, narrow, self._images)[LOGITS]
            kl = distance(loss_figures(metadata.task, torch.from_numpy(traced[LOGITS]), torch.from_numpy(logits)))
            figures[f"{narrow}_cache_kl"] = max(kl, 0.0) if math.isfinite(kl) else None
        half_kl = figures["fp16_cache_kl"]
        cache_type = "fp32" if self._exact or half_kl is None or half_kl > limits.HALF_CACHE_KL else "fp16"
        runner = NativeRunner(path, metadata, probe_loading(self._ids, cache_type=cache_type))
        positions, logits = run_probe(runner, self._ids, self._images)
        figures |= self._check_kernels(positions, logits, "the native kernels")
        if not self._exact:
            figures |= self._check_loss(logits)
        return cache_type, figures | {"cache_type": cache_type}

    def _check_transform(self, stage: Stage) -> None:
        if stage.name == "head":
            actual, original = self._unrounded.logits[0].numpy(), self._original_logits.numpy()
        else:
            actual = against_embedding({name: rows[0] for name, rows in self._unrounded.outputs.items()}, stage.name)
            original = against_embedding(self._original, stage.name)
        if not (error := self._to_original.worst_error(stage.name, actual, original)) <= self._tolerance:
            refuse(
                f"before any rounding, {describe(stage.name)} is the first to diverge from the checkpoint "
                f"(relative error {error:.2g}, limit {self._tolerance:.2g})"
            )

    def _check_rounding(self, transformed: Stage, rounded: Stage) -> None:
        for name, weight in rounded.weights.items():
            if isinstance(weight, Quantized):
                steps = rounding_steps(dense(transformed.weights[name.removeprefix("coarse_")]), weight)
                limit = limits.NEAREST_STEPS
                if self._recipe.calibrate and (name != "table" or weight.bits < 8):
                    # A wide matrix also makes up for the narrow ones before it.
                    narrowest = weight.bits if name == "table" else self._recipe.bits or weight.bits
                    limit = limits.CALIBRATED_STEPS * 2 ** max(weight.bits - narrowest, 0)
                if not steps <= limit:
                    remedy = "; try more varied --calibration text" if self._recipe.calibrate else ""
                    refuse(
                        f"rounding moved {name} of {describe(rounded.name)} by {steps:.2g} steps of its grid "
                        f"(limit {limit:g}){remedy}"
                    )
                self._rounding_steps = max(self._rounding_steps, steps)

    def _check_graph(self, path: Path, metadata: Metadata, verbose: bool) -> tuple[float, Floats]:
        """The worst stage's error in exact arithmetic, and the logits."""
        traced = trace(path, metadata, [self._ids[:-1], self._ids[-1:]], self._images)
        return self._check_stages(traced, "the torch definition", verbose), traced[LOGITS]

    def _check_stages(self, traced: dict[str, Floats], against: str, verbose: bool) -> float:
        comparison, outputs = Comparison(self._ops, len(self._ids)), self._expected.outputs
        errors = {name: comparison.worst_error(name, traced[name], rows[0].numpy()) for name, rows in outputs.items()}
        expected = self._expected.logits[0].numpy()
        logits = forgive_ties(traced[LOGITS], expected) if self._is_rescored else traced[LOGITS]
        errors[LOGITS] = comparison.worst_error(LOGITS, logits, expected)
        self._comparable = min(self._comparable, comparison.positions)
        if verbose:
            say("\n".join(f"  {describe(name):<12} {error:.1e}" for name, error in errors.items()))
        for name, error in errors.items():
            if not error <= self._tolerance:
                refuse(
                    f"{describe(name)} is the first to diverge from {against} "
                    f"(relative error {error:.2g}, limit {self._tolerance:.2g})"
                )
        return max(errors.values())

    def _check_kernels(self, positions: list[int], logits: Floats, kernels: str) -> Figures:
        check_finite(logits)
        if self._exact:
            kept = [index for index, position in enumerate(positions) if position < self._comparable]
            positions, logits = [positions[index] for index in kept], logits[kept]
        expected = self._expected_at(positions)
        overall, worst = overall_error(logits, expected), worst_error(logits, expected)
        limit, worst_limit = self._kernel_limits()
        if not (overall <= limit and worst <= worst_limit):
            refuse(
                f"every layer is right in plain arithmetic, but with {kernels} the runtime's logits are off by "
                f"{overall:.2g} (limit {limit:.2g}), and by {worst:.2g} at the worst position (limit {worst_limit:.2g})"
            )
        figures = {"relative_error": overall, "tolerance": limit, "worst_error": worst, "worst_tolerance": worst_limit}
        return figures | {"max_abs_error": float(abs(logits - expected).max())}

    def _kernel_limits(self) -> Limits:
        if self._exact:
            return self._exact_limits
        return kernel_limits(self._ops.config, self._noisy.logits[0].numpy(), self._expected.logits[0].numpy())

    def _check_loss(self, logits: Floats) -> Figures:
        figures = loss_figures(self._ops.config.task, self._original_logits, torch.from_numpy(logits[: len(self._ids)]))
        if "cosine" in figures and not figures["cosine"] >= (least := max(limits.LEAST_COSINE, 1 - self._max_kl)):
            refuse(
                f"the embeddings' cosine with the original's is {figures['cosine']:.3g}, and the least is {least:g}; "
                "use a higher --precision"
            )
        if not (loss := distance(figures)) <= self._max_kl:
            uncalibrated = self._recipe.bits in (4, 5, 6) and not (self._recipe.calibrate or self._recipe.carried)
            first_remedy = "leave out --no-calibration, " if uncalibrated else ""
            refuse(
                f"the file's KL from the original is {loss:.3g}, and the limit is {self._max_kl:g}; "
                f"{first_remedy}use a higher --precision, or raise --max-kl"
            )
        return figures

    def _expected_at(self, positions: list[int]) -> Floats:
        return self._expected.logits[0, positions].numpy()


def _rounded(figures: Figures) -> Figures:
    return {
        name: float(f"{value:.{6 if name == 'cosine' else 3}g}") if isinstance(value, float) else value
        for name, value in figures.items()
    }


def _open(path: Path, metadata: Metadata, streamed: bool) -> tuple[Runner | None, str | None]:
    """A runner on the file's own device or, failing that, on the CPU; none if the CPU cannot run it."""
    if metadata.device == "cuda" and cuda_installed():
        try:
            return StockRunner(path, metadata, Loading(device="cuda", slots=2)), "cuda"
        except NoGpuError as error:
            say(str(error))
    if metadata.cache_type == "bfloat16":
        return None, None
    return StockRunner(path, metadata, Loading(slots=2, streamed=streamed)), "cpu"
