import numpy as np
import pytest
from PIL import Image

from detkit.config.schema import PreprocessSettings
from detkit.images import decoding
from detkit.images.decoding import DamagedImage, read_header, read_image
from detkit.images.resizing import resized_size
from tests.coco_files import orientation, write_image

GREY = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (40, 1))
COLOUR = np.dstack([GREY, GREY[:, ::-1], GREY // 2])


def saved(path, image, white_level=None, **options):
    image.save(path, **options)
    return np.asarray(read_image(path, PreprocessSettings(white_level=white_level))).astype(int)


@pytest.mark.parametrize(
    ("pixels", "suffix"),
    [
        (GREY, "png"),
        (GREY.astype(np.uint16) * 257, "png"),
        (GREY.astype(np.uint16) * 257, "tif"),
        (GREY.astype(np.uint16) * 16, "tif"),
        (GREY.astype(np.int32) * 257, "tif"),
        (GREY.astype(np.float32) / 255, "tif"),
        (GREY.astype(np.float32), "tif"),
    ],
    ids=["8", "16", "16 tiff", "12 in 16", "32", "float to 1", "float to 255"],
)
def test_every_depth_gives_the_same_grey(tmp_path, pixels, suffix):
    assert (
        np.abs(saved(tmp_path / f"a.{suffix}", Image.fromarray(pixels)) - GREY[..., None]).max()
        <= 1
    )


def test_a_white_level_fixes_the_scale(tmp_path):
    image = Image.fromarray(np.full((4, 4), 1000, np.uint16))
    assert saved(tmp_path / "a.png", image, white_level=2000).max() == 128


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGBA", "png"), ("CMYK", "tif"), ("RGB", "bmp"), ("RGB", "webp"), ("P", "png")],
)
def test_every_mode_gives_the_same_colours(tmp_path, mode, suffix):
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert np.abs(saved(tmp_path / f"a.{suffix}", image, lossless=True) - COLOUR).max() <= 1


def test_what_is_transparent_is_white(tmp_path):
    pixels = np.zeros((2, 2, 4), np.uint8)
    pixels[0, 0, 3] = 255
    assert saved(tmp_path / "a.png", Image.fromarray(pixels))[..., 0].tolist() == [
        [0, 255],
        [255, 255],
    ]


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
def test_exif_rotation_is_applied_once(tmp_path, suffix):
    path, stored = tmp_path / f"a.{suffix}", Image.fromarray(np.rot90(COLOUR))
    options = {"quality": 100, "subsampling": 0} if suffix == "jpg" else {"lossless": True}
    assert np.abs(saved(path, stored, exif=orientation(6), **options) - COLOUR).max() <= 4
    assert read_header(path).size == (40, 64)


def test_labels_of_the_stored_shape_switch_the_rotation_off(tmp_path):
    path = write_image(tmp_path / "a.jpg", (40, 64), exif=orientation(6))
    assert read_image(path, None, frame=(40, 64)).size == (64, 40)
    assert read_image(path, None, frame=(64, 40)).size == (40, 64)


def test_a_large_jpeg_is_decoded_small_only_if_asked(tmp_path):
    path = write_image(tmp_path / "a.jpg", (800, 1600))
    assert read_image(path, None, min_size=(150, 300)).size == (400, 200)
    assert read_image(path, None).size == (1600, 800)


def test_damaged_and_oversized_images_are_named(tmp_path, monkeypatch):
    path = write_image(tmp_path / "a.jpg")
    with monkeypatch.context() as patch, pytest.raises(DamagedImage, match=r"a\.jpg.*limit"):
        patch.setattr(decoding, "MAX_PIXELS", 100)
        read_header(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(DamagedImage, match=r"a\.jpg.*truncated"):
        read_image(path, None)


@pytest.mark.parametrize(
    ("size", "short_side", "expected"),
    [
        ((480, 640), 800, (800, 1067)),
        ((640, 480), 800, (1067, 800)),
        ((100, 1000), 800, (133, 1333)),
        ((1, 9000), 800, (1, 1333)),
        ((3000, 4000), None, (3000, 4000)),
    ],
)
def test_resized_size(size, short_side, expected):
    assert resized_size(size, PreprocessSettings(short_side=short_side)) == expected
