"""What a step is told of images: rows in place of embeddings, and positions of three axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.format.contract import IMAGE_PLACES, IMAGE_ROWS, POSITION_OFFSETS


class Sight(NamedTuple):
    offsets: NDArray[np.int64]  # [tokens, 3]: each token's time, row and column, less its place in the cache
    places: NDArray[np.int64]  # which tokens are of images
    rows: list[NDArray[np.float32]]  # theirs, in pieces


class Placed(NamedTuple):
    start: int
    height: int  # in tokens
    width: int
    rows: NDArray[np.float32] | None = None  # needed only while its tokens are being read

    @property
    def end(self) -> int:
        return self.start + self.height * self.width


def sight_of(images: Sequence[Placed], start: int, count: int) -> Sight:
    """For some tokens of a sequence that has these images, in order."""
    indices = np.arange(start, start + count)
    offsets, is_image, rows = np.zeros((count, 3), np.int64), np.zeros(count, bool), []
    for image in images:
        inside = (image.start <= indices) & (indices < image.end)
        own = indices[inside] - image.start
        if len(own):
            assert image.rows is not None
            offsets[inside] += np.stack([0 * own, own // image.width, own % image.width], 1) - own[:, None]
            is_image |= inside
            rows.append(image.rows[own[0] : own[-1] + 1])
        # Text goes on after the image's longer side, and not after all of its tokens.
        offsets[indices >= image.end] += max(image.height, image.width) - image.height * image.width
    return Sight(offsets, is_image.nonzero()[0].astype(np.int64), rows)


def sight_feeds(sights: Sequence[Sight | None], counts: Sequence[int]) -> dict[str, Any]:
    """For spans of these lengths, end to end. An input that is left out keeps its default."""
    if not any(sights):
        return {}
    whole = [sight or sight_of([], 0, count) for sight, count in zip(sights, counts, strict=True)]
    feeds: dict[str, Any] = {POSITION_OFFSETS: np.concatenate([sight.offsets for sight in whole])}
    if rows := [piece for sight in whole for piece in sight.rows]:
        starts = np.cumsum([0, *counts[:-1]])
        feeds[IMAGE_PLACES] = np.concatenate([sight.places + start for sight, start in zip(whole, starts, strict=True)])
        feeds[IMAGE_ROWS] = np.concatenate(rows)
    return feeds
