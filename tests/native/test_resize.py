import ctypes

import numpy as np
from PIL import Image

from qwen_runtime.runners.native import library


def test_a_picture_is_resized_to_the_bit_as_pillow_does():
    resize, random = ctypes.CDLL(str(library.path())).QwenResize, np.random.default_rng(0)
    resize.restype = ctypes.c_bool
    extremes = [[1, 1, 64, 32], [64, 96, 64, 96], [1500, 8, 864, 32], [9, 1700, 32, 448], [900, 700, 32, 32]]
    for sizes in [*np.array(extremes, np.int64), *random.integers(1, 150, (40, 4))]:
        source = random.integers(256, size=(*sizes[:2], 3), dtype=np.uint8)
        target = np.empty((*sizes[2:], 3), np.uint8)
        assert resize(source.ctypes, sizes[:2].ctypes, target.ctypes, sizes[2:].ctypes)
        expected = Image.fromarray(source).resize(sizes[:1:-1].tolist(), Image.Resampling.BICUBIC)
        np.testing.assert_array_equal(target, expected, str(sizes))
