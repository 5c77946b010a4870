import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from detkit.images.decoding import read_image
from detkit.images.png_metadata import without_large_metadata
from tests.coco_files import orientation, write_image


@pytest.mark.parametrize("kind", ["profile", "text", "international text"])
def test_oversized_metadata_goes_and_the_pixels_and_orientation_stay(tmp_path, kind):
    pixels, text = np.asarray(Image.open(write_image(tmp_path / "a.png"))), PngImagePlugin.PngInfo()
    if kind != "profile":
        (text.add_text if kind == "text" else text.add_itxt)("note", "x" * 2_000_000, zip=True)
    profile = bytes(2_000_000) if kind == "profile" else None
    write_image(tmp_path / "a.png", icc_profile=profile, pnginfo=text, exif=orientation(6))
    with pytest.raises(ValueError, match="too large"):
        Image.open(tmp_path / "a.png")
    with (tmp_path / "a.png").open("rb") as file:
        image = Image.open(without_large_metadata(file))
    assert np.array_equal(image, pixels) and image.getexif()[0x0112] == 6
    assert np.array_equal(read_image(tmp_path / "a.png", None), np.rot90(pixels, -1))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_other_files_are_not_copied(tmp_path, suffix):
    path = write_image(tmp_path / f"a.{suffix}", icc_profile=np.random.default_rng(0).bytes(3000))
    with path.open("rb") as file:
        assert without_large_metadata(file) is file and file.tell() == 0
