import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detkit.reports import pictures
from tests.coco_files import annotation, content, read

SIZE = 1500, 2000
WIRE = [[100, 200, 103, 200, 1900, 1300, 1897, 1300]]


def drawn_mask(monkeypatch, draw):
    """Return the one mask that `draw` puts on a report's picture."""
    masks = []
    monkeypatch.setattr(
        pictures, "draw_overlays", lambda image, own, *_: masks.extend(o.mask for o in own) or image
    )
    draw()
    (mask,) = masks
    return mask.to_full(480, 640)


@pytest.mark.parametrize("source", ["polygon", "rle", "result"])
def test_a_thin_wire_is_drawn_as_a_wire(tmp_path, monkeypatch, source):
    counts = coco_mask.frPyObjects(WIRE, *SIZE)[0]["counts"].decode()
    mask = WIRE if source == "polygon" else {"size": list(SIZE), "counts": counts}
    entry = annotation(box=(100, 200, 1800, 1100), segmentation=mask, score=0.9)
    canvas = pictures.Canvas(read(tmp_path, content([entry], 1, size=SIZE))[0], 0, None)
    is_result = source == "result"
    pixels = drawn_mask(
        monkeypatch,
        lambda: canvas.with_results([entry]) if is_result else canvas.with_ground_truth(),
    )
    thickness = pixels[:, 33:607].sum(0)
    assert thickness.min() >= 1 and thickness.max() <= 3
    y, x = np.nonzero(pixels) + np.array(0.5)
    assert np.abs(y - 64 - (x - 32.5) * 1100 / 1797).max() < 2
