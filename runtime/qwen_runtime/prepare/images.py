"""Give a work its images.

Their pads are all one id, so in the work each is replaced by a negative number that follows from the image. Then
whatever keys on tokens, as the cache does, tells images apart and knows nothing of them.
"""

import hashlib
from functools import partial

import numpy as np

from qwen_runtime.backend.base import Span
from qwen_runtime.backend.sight import Placed, sight_of
from qwen_runtime.engine.work import Work
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.text.prompts import Encoded


def show_images(model: LoadedModel, encoded: Encoded, work: Work) -> None:
    if not encoded.pictures:
        return
    assert model.tower is not None
    side, placed = model.metadata.vision["token_side"], []
    for start, (pixels, digest) in encoded.pictures.items():
        height, width, _ = pixels.shape
        placed.append(image := Placed(start, height // side, width // side, partial(model.tower.rows, pixels, digest)))
        numbers = np.frombuffer(hashlib.shake_256(digest).digest(8 * (image.end - start)), "<i8")
        work.tokens[start : image.end] = (numbers | np.int64(-(2**63))).tolist()
    # Another question about these images parts from this one right after them.
    work.marks = sorted({*work.marks, placed[-1].end})
    work.completed = partial(_seeing, placed, model.metadata.vision["pad_id"])


def _seeing(images: list[Placed], pad_id: int, span: Span) -> Span:
    tokens = [pad_id if token < 0 else token for token in span.tokens]
    return span._replace(tokens=tokens, sight=sight_of(images, span.place.start, len(tokens)))
