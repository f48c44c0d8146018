"""Give a work its images. Their pads are all one id, so the cache knows each by its pixels."""

from functools import partial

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
        work.stand_in(start, image.end - start, digest)
    # Another question about these images parts from this one right after them.
    work.marks = sorted({*work.marks, placed[-1].end})
    work.completed = partial(_seeing, placed)


def _seeing(images: list[Placed], span: Span) -> Span:
    return span._replace(sight=sight_of(images, span.place.start, len(span.tokens)))
