"""Give a work its images. Their pads are all one id, so the cache knows each by its pixels."""

from qwen_runtime.engine.work import Work
from qwen_runtime.loaded import LoadedModel
from qwen_runtime.parts.viewer import Images
from qwen_runtime.runners.sight import Placed
from qwen_runtime.text.prompts import Encoded


def show_images(model: LoadedModel, encoded: Encoded, work: Work) -> None:
    if not encoded.pictures:
        return
    assert model.viewer is not None
    side, placed = model.metadata.vision["token_side"], []
    for start, (pixels, digest) in encoded.pictures.items():
        placed.append(Placed(start, pixels.shape[0] // side, pixels.shape[1] // side))
        work.stand_in(start, placed[-1].end - start, digest)
    # Another question about these images parts from this one right after them.
    work.marks = sorted({*work.marks, placed[-1].end})
    work.images = Images(model.viewer, placed, list(encoded.pictures.values()))
