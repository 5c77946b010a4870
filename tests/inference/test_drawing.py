"""Where a picture's names go."""

import numpy as np
from PIL import Image

from detkit.inference.drawing import Overlay, draw_overlays


def test_in_a_crowd_no_name_hides_a_small_object():
    corners = [(x, y) for x in range(100, 400, 30) for y in range(100, 400, 30)]

    def draw(text):
        overlays = [Overlay([x, y, x + 24, y + 24], 0, text) for x, y in corners]
        return np.asarray(draw_overlays(Image.new("RGB", (640, 640)), overlays))

    changed = (draw("nucleus 0.99") != draw("")).any(2)
    assert changed.any()
    assert not any(changed[y + 1 : y + 24, x + 1 : x + 24].any() for x, y in corners)
