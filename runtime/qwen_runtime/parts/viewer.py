"""Images to their rows, on a thread beside the steps, so that other streams go on while the tower runs."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.parts.tower import Tower
from qwen_runtime.runners.base import Floats
from qwen_runtime.runners.sight import Placed, Sight, sight_of
from qwen_runtime.system.watch import WeightsWatch

Picture = tuple[NDArray[np.uint8], bytes]  # its pixels, and a digest that stands for them

_KEPT_BYTES = 2**27


class Viewer:
    """Looks at one image at a time, and keeps the rows of the latest. Only whoever is stepping calls it."""

    def __init__(self, tower: Tower, watch: WeightsWatch) -> None:
        self.tower, self._watch = tower, watch
        self._kept: OrderedDict[bytes, Floats] = OrderedDict()
        self._failures: dict[bytes, Exception] = {}
        self._thread = threading.Thread()
        watch.rest()

    def rows(self, picture: Picture) -> Floats | None:
        """None until they are ready: ask again. Raises if the tower has failed on this picture."""
        _, digest = picture
        is_busy = self._thread.is_alive()  # first, since the thread leaves its result and then ends
        if digest in self._kept:
            self._kept.move_to_end(digest)
            return self._kept[digest]
        if digest in self._failures:
            raise self._failures.pop(digest)
        if not is_busy:
            while sum(rows.nbytes for rows in self._kept.values()) > _KEPT_BYTES and len(self._kept) > 1:
                self._kept.popitem(last=False)
            self._failures.clear()  # of requests that have gone; any other would just ask again
            self._thread = threading.Thread(target=self._look, args=picture, name="qwen-onnx tower")
            self._thread.start()
        return None

    def wait(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _look(self, pixels: NDArray[np.uint8], digest: bytes) -> None:
        try:
            with self._watch:
                rows = self.tower.run(pixels)
            self._kept[digest] = rows
        except Exception as error:
            self._failures[digest] = error
        finally:
            self._watch.rest()


class Images:
    """Those of one sequence. It holds the rows of the ones that are being read, and asks for no others."""

    def __init__(self, viewer: Viewer, placed: Sequence[Placed], pictures: Sequence[Picture]) -> None:
        self._viewer, self._placed, self._pictures = viewer, list(placed), pictures

    def starts_after(self, position: int) -> list[int]:
        return [image.start for image in self._placed if image.start > position]

    def are_ready(self, start: int, end: int) -> bool:
        """For a span over these positions. If not, ask again."""
        for index, image in enumerate(self._placed):
            if image.end <= start or end <= image.start:
                self._placed[index] = image._replace(rows=None)
            elif image.rows is None:
                self._placed[index] = image._replace(rows=self._viewer.rows(self._pictures[index]))
                if self._placed[index].rows is None:
                    return False
        return True

    def sight(self, start: int, count: int) -> Sight:
        return sight_of(self._placed, start, count)
