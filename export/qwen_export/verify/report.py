"""The gate's figures, in words."""

from typing import Any


def summary(figures: dict[str, Any]) -> str:
    lines = []
    if not figures["verified_on_device"]:
        instead = (
            "it ran on the CPU provider" if figures["ran_on"] else "the CPU cannot run bf16, so it ran widened to fp32"
        )
        lines.append(f"NOT verified on CUDA, which this machine lacks: {instead}. The file records this")
    if figures["ran_on"]:
        lines.append(
            f"verified on {figures['positions']} positions, prefill, cached and batched: logits within "
            f"{figures['relative_error']:.1e} of torch (limit {figures['tolerance']:g}), "
            f"and {figures['worst_error']:.1e} at the worst position (limit {figures['worst_tolerance']:g})"
        )
    if "exact_error" in figures:
        error, limit = figures["exact_error"], figures["exact_tolerance"]
        lines.append(f"in exact arithmetic, every layer is within {error:.1e} (limit {limit:g})")
    if "exact_positions" in figures:
        lines.append(f"two experts nearly tie after {figures['exact_positions']} positions, so exact checks stop there")
    if _loss(figures):
        lines.append(f"loss against the original, on those positions: {_loss(figures)}")
    if "native" in figures:
        lines += _native_lines(figures["native"])
    return "\n".join(lines)


def _native_lines(figures: dict[str, Any] | None) -> list[str]:
    if figures is None:
        return ["NOT verified on the native kernels, which this install lacks. The file records this"]
    half, byte = (figures[f"{name}_cache_kl"] for name in ("fp16", "int8"))
    loss = _loss(figures)
    return [
        f"native kernels: every layer within {figures['exact_error']:.1e} in exact arithmetic, logits within "
        f"{figures['relative_error']:.1e} ({figures['worst_error']:.1e} at worst){loss and ', '}{loss}",
        f"their cache is {figures['cache_type']} by default; against fp32, fp16 {_cost(half)} and int8 {_cost(byte)}",
    ]


def _loss(figures: dict[str, Any]) -> str:
    """Empty for a file that loses nothing."""
    if "cosine" in figures:
        return f"cosine {figures['cosine']:.4f}"
    if "kl" not in figures:
        return ""
    if "score_error" in figures:
        return f"KL {figures['kl']:.3g}, scores within {figures['score_error']:.2g}"
    return f"KL {figures['kl']:.3g}, same top token {figures['top_token_agreement']:.0%}"


def _cost(kl: float | None) -> str:
    return "overflows" if kl is None else f"costs {kl:.2g}"
