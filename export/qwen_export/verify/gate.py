"""The parity gate: the written file against the torch definition."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from qwen_export.model.ops.base import Ops
from qwen_export.model.staged import StagedRun
from qwen_export.model.weights import Stage
from qwen_export.progress import say
from qwen_export.read.config import Config
from qwen_export.recipe import Recipe
from qwen_export.verify.quality import divergence
from qwen_export.verify.trace import trace
from qwen_runtime.backend.session import Session, cuda_installed
from qwen_runtime.engine.sampling import Floats, check_finite
from qwen_runtime.errors import NoGpuError, QwenOnnxError
from qwen_runtime.format import contract

# Errors are relative: the size of the difference over the size of the reference.
EXACT_TOLERANCE = 1e-3  # at the worst position, in float32 arithmetic
KERNEL_TOLERANCE = 0.2  # over all positions, with kernels that round activations to 8 or 16 bits

_PROBE_TOKENS = 128
_PROBE = (
    "The harbour town woke early. By six the boats were in, and the market smelled of salt and diesel. "
    "A teacher on her way to school stopped to ask what the catch had been: 412 crates, mostly herring, "
    "a third less than last year. Nobody was sure why. Some blamed the warm spring; others said that the "
    "fish had simply moved north.\n\ndef mean(values):\n    return sum(values) / len(values)\n\n"
    "Question: What is the capital of France?\nAnswer: The capital of France is Paris, which lies on the Seine."
)


class Gate:
    """Follows the stream of weights with torch, then holds the finished file to what it saw."""

    def __init__(self, config: Config, recipe: Recipe, metadata: contract.Metadata) -> None:
        self._recipe = recipe
        self._ids = _probe_ids(metadata)
        ids = torch.tensor([self._ids])
        self._expected = StagedRun(Ops(config, recipe.dtype), ids, record=True)
        self._original = StagedRun(Ops(config), ids) if recipe.precision != "fp32" else None

    def follow(self, original: Stage, converted: Stage) -> None:
        self._expected.advance(converted)
        if self._original is not None:
            self._original.advance(original)

    def check(self, path: Path, metadata: contract.Metadata, verbose: bool) -> dict[str, Any]:
        """The figures to store in the file. Raises, naming the first stage that diverges, if it fails."""
        expected = self._expected.logits[0].numpy()
        check_finite(expected)
        exact = self._recipe.precision == "fp32"
        figures: dict[str, Any] = {"passed": True, "positions": len(self._ids)}
        if not exact:
            figures["exact_error"], logits = self._check_stages(path, metadata, verbose)
        elif verbose:
            self._check_stages(path, metadata, verbose)
        session, figures["ran_on"] = _open(path, metadata)
        if session is not None:
            logits = self._run(session)
            del session
            error = _worst_error(logits, expected) if exact else _overall_error(logits, expected)
            tolerance = EXACT_TOLERANCE if exact else KERNEL_TOLERANCE
            if not error <= tolerance:
                if exact:
                    self._check_stages(path, metadata, verbose=False)
                check_finite(logits)
                raise QwenOnnxError(
                    f"verification failed: every layer is right in plain arithmetic, but the runtime's logits are off "
                    f"by {error:.2g} (limit {tolerance:g}) with this machine's kernels. Nothing was written"
                )
            largest = float(abs(logits - expected).max())
            figures |= {"relative_error": error, "tolerance": tolerance, "max_abs_error": largest}
        figures["verified_on_device"] = figures["ran_on"] == metadata.device
        if self._original is not None:
            kl, agrees = divergence(self._original.logits[0], torch.from_numpy(logits))
            figures |= {"kl": float(kl.mean()), "top_token_agreement": float(agrees.float().mean())}
        return {name: float(f"{value:.3g}") if isinstance(value, float) else value for name, value in figures.items()}

    def _run(self, session: Session) -> Floats:
        """A prefill, a second chunk on top of it, then single steps, all on the shared cache."""
        count = len(self._ids)
        session.reserve(1, count)
        first_step = max(count // 2, count - 8)
        starts = sorted({0, first_step * 3 // 4, *range(first_step, count)})
        return np.concatenate(
            [
                session.forward(0, [self._ids[start:end]], [start], end - start)[0].copy()
                for start, end in zip(starts, [*starts[1:], count], strict=True)
            ]
        )

    def _check_stages(self, path: Path, metadata: contract.Metadata, verbose: bool) -> tuple[float, Floats]:
        """The worst stage's error, and the logits."""
        expected = self._expected.outputs | {contract.LOGITS: self._expected.logits}
        traced = trace(path, metadata, [self._ids[:-1], self._ids[-1:]])
        logits = self._expected.logits[0].numpy()
        errors = {name: _worst_error(traced[name], value[0].numpy()) for name, value in expected.items()}
        if self._recipe.rescored:
            errors[contract.LOGITS] = _worst_error(_forgive_ties(traced[contract.LOGITS], logits), logits)
        if verbose:
            say("\n".join(f"  {_describe(name):<12} {error:.1e}" for name, error in errors.items()))
        for name, error in errors.items():
            if not error <= EXACT_TOLERANCE:
                raise QwenOnnxError(
                    f"verification failed: {_describe(name)} is the first to diverge from the torch definition "
                    f"(relative error {error:.2g}, limit {EXACT_TOLERANCE:g}). Nothing was written"
                )
        return max(errors.values()), traced[contract.LOGITS]


def _open(path: Path, metadata: contract.Metadata) -> tuple[Session | None, str | None]:
    """A session on the file's own device or, failing that, on the CPU; none if the CPU cannot run it."""
    if metadata.device == "cuda" and cuda_installed():
        try:
            return Session(path, metadata, device="cuda", capture=True), "cuda"
        except NoGpuError as error:
            say(str(error))
    return (None, None) if metadata.cache_type == "bfloat16" else (Session(path, metadata), "cpu")


def summary(figures: dict[str, Any]) -> str:
    lines = []
    if not figures["verified_on_device"]:
        instead = (
            "it ran on the CPU provider" if figures["ran_on"] else "the CPU cannot run bf16, so it ran widened to fp32"
        )
        lines.append(f"NOT verified on CUDA, which this machine lacks: {instead}. The file records this")
    if figures["ran_on"]:
        lines.append(
            f"verified on {figures['positions']} positions, prefill and cached: logits within "
            f"{figures['relative_error']:.1e} of torch (limit {figures['tolerance']:g}; "
            f"largest difference {figures['max_abs_error']:.2g})"
        )
    if "exact_error" in figures:
        lines.append(
            f"in exact arithmetic, every layer is within {figures['exact_error']:.1e} (limit {EXACT_TOLERANCE:g})"
        )
    if "kl" in figures:
        lines.append(
            f"loss against the original, on those positions: KL {figures['kl']:.3g}, "
            f"same top token {figures['top_token_agreement']:.0%}"
        )
    return "\n".join(lines)


def _probe_ids(metadata: contract.Metadata) -> list[int]:
    count = min(_PROBE_TOKENS, metadata.max_positions)
    ids = metadata.bos_ids + (Tokenizer.from_str(metadata.tokenizer).encode(_PROBE).ids if metadata.tokenizer else [])
    if len(ids) < 16:
        ids = np.random.default_rng(0).integers(metadata.vocab_size, size=count).tolist()
    return [token % metadata.vocab_size for token in ids[:count]]


def _worst_error(actual: Floats, expected: Floats) -> float:
    sizes = np.linalg.norm(expected, axis=-1)
    return float((np.linalg.norm(actual - expected, axis=-1) / np.maximum(sizes, 1e-20)).max())


def _forgive_ties(actual: Floats, expected: Floats) -> Floats:
    """A near tie for the last rescored place may fall either way, which changes two logits of that position."""
    worst = np.argpartition(abs(actual - expected), -2)[:, -2:]
    forgiven = actual.copy()
    np.put_along_axis(forgiven, worst, np.take_along_axis(expected, worst, -1), -1)
    return forgiven


def _overall_error(actual: Floats, expected: Floats) -> float:
    return _worst_error(actual.reshape(1, -1), expected.reshape(1, -1))


def _describe(stage: str) -> str:
    return {"embedding": "the embedding", contract.LOGITS: "the head"}.get(stage, stage.replace("layers.", "layer "))
