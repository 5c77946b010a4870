import numpy as np
import pytest
from PIL import Image

from detkit.images.decoding import DamagedImage, read_header, read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 64, 3), np.uint8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("guard", [100, 2000], ids=["would raise", "would warn"])
@pytest.mark.parametrize(
    ("suffix", "mode", "options"),
    [(suffix, "RGB", {}) for suffix in ("jpg", "png", "bmp", "webp", "gif", "ppm", "jp2")]
    + [
        ("tif", mode, {"compression": compression})
        for mode in ("RGB", "P", "L", "1", "CMYK")
        for compression in ("raw", "tiff_lzw")
    ],
)
def test_pillows_guard_neither_applies_nor_changes(
    tmp_path, monkeypatch, guard, suffix, mode, options
):
    Image.fromarray(PIXELS).convert(mode).save(path := tmp_path / f"a.{suffix}", **options)
    with Image.open(path) as image:
        expected = np.array(image.convert("RGB"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", guard)
    assert read_header(path).size == (40, 64)
    assert np.array_equal(read_image(path, None), expected)
    assert guard == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("content", [b"", b"text", b"\x89PNG\r\n\x1a\nshort"])
def test_a_file_that_is_no_image_is_named(tmp_path, content):
    (path := tmp_path / "a.png").write_bytes(content)
    with pytest.raises(DamagedImage, match=r"a\.png cannot be read as an image"):
        read_image(path, None)
