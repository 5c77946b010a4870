import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from detkit.images.decoding import read_image
from detkit.images.orientation import StoredSize, read_orientation
from tests.coco_files import orientation, write_image


@pytest.mark.parametrize("value", range(1, 9))
def test_each_orientation_is_applied_once_or_not_at_all(tmp_path, value):
    path = write_image(tmp_path / "a.png", (8, 8), exif=orientation(value))
    with Image.open(path) as stored:
        upright = read_image(path, None)
        assert np.array_equal(upright, ImageOps.exif_transpose(stored))
        assert read_orientation(upright) == 1
        assert np.array_equal(read_image(path, None, StoredSize((8, 8))), stored)


def test_a_gps_tag_of_the_wrong_type_does_not_stop_the_rotation(tmp_path):
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHII", 34853, 4, 1, 38)
    altitude_as_text = struct.pack("<HHHI", 1, 5, 2, 2) + b"0\0\0\0" + bytes(4)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4) + altitude_as_text
    assert read_image(write_image(tmp_path / "a.jpg", (40, 64), exif=exif), None).size == (40, 64)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_unreadable_exif_does_not_cost_the_image(tmp_path, suffix):
    path = write_image(tmp_path / f"a.{suffix}", (40, 64), exif=b"Exif\0\0not a TIFF header")
    assert read_image(path, None).size == (64, 40)
