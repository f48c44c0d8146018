"""The tokens that the gate tries, and the steps in which it feeds them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from qwen_export.model.ops.base import Images
from qwen_export.write import image_inputs
from qwen_runtime.cache.base import Claim
from qwen_runtime.format.contract import Metadata
from qwen_runtime.runners import sight
from qwen_runtime.runners.base import Floats, Kind, Runner, Span
from qwen_runtime.runners.loading import Loading
from qwen_runtime.runners.sight import Placed

_CACHED_STEPS = 8
_PROBE_TOKENS = 128
_PROBE = (
    "The harbour town woke early. By six the boats were in, and the market smelled of salt and diesel. "
    "A teacher on her way to school stopped to ask what the catch had been: 412 crates, mostly herring, "
    "a third less than last year. Nobody was sure why. Some blamed the warm spring; others said that the "
    "fish had simply moved north.\n\ndef mean(values):\n    return sum(values) / len(values)\n\n"
    "Question: What is the capital of France?\nAnswer: The capital of France is Paris, which lies on the Seine."
)


def probe_ids(metadata: Metadata) -> list[int]:
    count = min(_PROBE_TOKENS, metadata.max_positions)
    ids = metadata.bos_ids + (Tokenizer.from_str(metadata.tokenizer).encode(_PROBE).ids if metadata.tokenizer else [])
    if len(ids) < 16:
        ids = np.random.default_rng(0).integers(metadata.vocab_size, size=count).tolist()
    return [token % metadata.vocab_size for token in ids[:count]]


def probe_loading(ids: list[int], **settings: Any) -> Loading:
    """For a runner with room for two such sequences."""
    return Loading(slots=2, context=len(ids), streamed=True, **settings)


def sight_at(images: Sequence[Placed], start: int, count: int) -> sight.Sight | None:
    return sight.sight_of(images, start, count) if images else None


def as_images(images: Sequence[Placed], count: int) -> Images | None:
    """For the definition, from what the runtime would give a prefill and then single steps."""
    if not images:
        return None
    first_step = count - _CACHED_STEPS
    steps = [(0, first_step), *((start, 1) for start in range(first_step, count))]
    feeds = sight.sight_feeds([sight_at(images, *step) for step in steps], [length for _, length in steps])
    return Images(*(torch.from_numpy(feeds[name]) for name in image_inputs.NAMES))


def feed(runner: Runner, chunks: dict[Claim, list[int]], images: Sequence[Placed] = ()) -> list[Floats]:
    """One step. The logits after every token of each chunk."""
    spans = [
        Span(
            Kind.PROMPT,
            runner.cache.place(claim),
            tokens,
            len(tokens),
            sight=sight_at(images, len(claim.tokens), len(tokens)),
        )
        for claim, tokens in chunks.items()
    ]
    outputs = runner.forward(spans) if spans else []
    for claim, tokens in chunks.items():
        runner.cache.commit(claim, tokens)
    return [np.array([row.logits() for row in output.rows]) for output in outputs]


def run_probe(runner: Runner, ids: list[int], images: Sequence[Placed] = ()) -> tuple[list[int], Floats]:
    """Positions, and the logits there: first every position in order, then the earlier ones again.

    One sequence takes a prefill, a second chunk on top of it, and single steps. A second, which is not as far on,
    takes those steps in the same batch.
    """
    count = len(ids)
    first_step = max(count // 2, count - _CACHED_STEPS)
    second_chunk, behind = first_step * 3 // 4, first_step // 2
    leader, follower = (runner.cache.open(ids, count) for _ in range(2))
    assert leader is not None and follower is not None
    rows: dict[Claim, list[Floats]] = {leader: [], follower: []}

    def step(*ends: tuple[Claim, int]) -> None:
        chunks = {claim: ids[len(claim.tokens) : end] for claim, end in ends if end > len(claim.tokens)}
        for claim, logits in zip(chunks, feed(runner, chunks, images), strict=True):
            rows[claim].append(logits)

    step((leader, second_chunk))
    step((leader, first_step), (follower, behind))
    for done in range(1, count - first_step + 1):
        step((leader, first_step + done), (follower, behind + done))
    positions = [*range(count), *range(len(follower.tokens))]
    for claim in rows:
        runner.cache.close(claim)
    return positions, np.concatenate(rows[leader] + rows[follower])
