"""The quick reading of sizes, against Pillow's."""

import pytest
from PIL import Image

from detkit.images.decoding import read_header
from detkit.images.plain_headers import plain_size
from tests.coco_files import orientation, write_image


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("options", [{}, {"progressive": True, "comment": "x" * 9000}])
def test_a_plain_image_has_pillows_size(tmp_path, name, options):
    path = write_image(tmp_path / name, (30, 50), **options)
    assert plain_size(str(path)) == read_header(path).size == (30, 50)


@pytest.mark.parametrize("endian", "<>")
@pytest.mark.parametrize("value", range(1, 9))
def test_a_turned_image_is_left_to_pillow(tmp_path, endian, value):
    exif = orientation(value)
    exif.endian = endian
    assert plain_size(str(write_image(tmp_path / "a.jpg", exif=exif))) == (
        (60, 80) if value == 1 else None
    )
    assert plain_size(str(write_image(tmp_path / "a.png", exif=exif))) is None


def test_what_is_unusual_or_damaged_is_left_to_pillow(tmp_path):
    Image.new("RGB", (8, 4)).save(path := tmp_path / "a.jpg", xmp=b'<x tiff:Orientation="6"/>')
    assert read_header(path).orientation == 6 and plain_size(str(path)) is None
    whole = write_image(path).read_bytes()
    for length in range(0, whole.index(b"\xff\xda"), 7):
        path.write_bytes(whole[:length])
        assert plain_size(str(path)) is None
    assert plain_size(str(write_image(tmp_path / "a.bmp"))) is None
