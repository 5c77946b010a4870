"""The `auto` rule for `preprocess.bands` and `preprocess.levels`."""

import numpy as np
import pytest
import tifffile

from detkit.errors import InputError
from detkit.images.decoding import read_image
from tests.band_files import no_data_tag, resolved, scene, write_set

BOX = [(8, 8, 16, 16)]


def noise(seed, low, high, bands=1, dtype=np.uint16, side=64):
    return np.random.default_rng(seed).integers(low, high, (side, side, bands)).astype(dtype)


def as_modelled(root, name, settings):
    return np.asarray(read_image(root / "images" / name, settings.preprocess))


def test_colour_of_8_bits_is_left_alone(shapes, tmp_path):
    write_set(tmp_path, [(noise(n, 0, 90, 3, np.uint8), BOX) for n in range(3)], photometric="rgb")
    for root in (shapes, tmp_path):
        _, settings, reasons = resolved(root)
        assert settings.preprocess.levels is settings.preprocess.bands is None
        assert "levels" not in str(reasons)


def test_frames_whose_maximum_crosses_255_do_not_flicker(tmp_path):
    frames = [noise(n, 50, 250) for n in range(4)]
    frames[1][0, 0] = 256
    _, settings, reasons = resolved(write_set(tmp_path, [(frame, BOX) for frame in frames]))
    means = [as_modelled(tmp_path, f"{n}.tif", settings).mean() for n in range(4)]
    assert means == pytest.approx([0.5] * 4, abs=0.02)
    (black, white), *_ = settings.preprocess.levels
    assert f"preprocess.levels=[[{black:g},{white:g}]]" in str(reasons)


def test_a_few_bright_pixels_do_not_darken_a_scene(tmp_path):
    scenes = [noise(n, 200, 800) for n in range(3)]
    for values in scenes:
        values[40:43, 40:44] = 30_000
    _, settings, _ = resolved(write_set(tmp_path, [(values, BOX) for values in scenes]))
    assert np.median(as_modelled(tmp_path, "0.tif", settings)) == pytest.approx(0.5, abs=0.03)


def test_rare_bright_objects_do_not_saturate(tmp_path):
    scenes = [noise(n, 100, 120, side=200) for n in range(3)]
    for values in scenes:
        values[8:14, 8:14, 0] = np.linspace(1000, 2000, 6)
    _, settings, _ = resolved(write_set(tmp_path, [(v, [(8, 8, 6, 6)]) for v in scenes]))
    assert settings.preprocess.levels == [[100, 2000]]


@pytest.mark.parametrize(("dtype", "missing"), [("u2", 65535), ("i2", -9999), ("f4", np.nan)])
def test_no_data_sets_no_level(tmp_path, dtype, missing):
    scenes = [noise(n, 200, 800, 2, dtype) for n in range(3)]
    for values in scenes:
        values[32:] = missing
    write_set(tmp_path, [(values, BOX) for values in scenes], extratags=no_data_tag(missing))
    _, settings, reasons = resolved(tmp_path)
    assert np.abs(np.subtract(settings.preprocess.levels, [200, 800])).max() < 10
    assert "50% is no-data" in str(reasons)


@pytest.mark.parametrize(("dtype", "top", "bands"), [("u1", 256, 4), ("u2", 4096, 3)])
def test_infrared_as_alpha_and_12_bit_colour_keep_their_bands(tmp_path, dtype, top, bands):
    scenes = [noise(n, 0, top, bands, dtype) for n in range(3)]
    write_set(tmp_path, [(values, BOX) for values in scenes], photometric="rgb")
    _, settings, _ = resolved(tmp_path)
    assert np.abs(as_modelled(tmp_path, "0.tif", settings) - scenes[0] / top).max() < 0.02


def test_real_alpha_is_not_a_band(tmp_path):
    scenes = [noise(n, 0, 4096, 4) for n in range(3)]
    for values in scenes:
        values[..., 3] = 65535
    write_set(tmp_path, [(values, BOX) for values in scenes], photometric="rgb")
    _, settings, _ = resolved(tmp_path)
    assert as_modelled(tmp_path, "0.tif", settings).shape == (64, 64, 3)


def test_the_channels_of_a_stack_are_bands(tmp_path):
    write_set(tmp_path, [scene(n) for n in range(3)])
    stack = np.moveaxis(noise(0, 0, 256, 2, np.uint8), 2, 0)
    for n, path in enumerate(sorted((tmp_path / "images").iterdir())):
        tifffile.imwrite(path, np.roll(stack, n, 1), imagej=True)
    assert resolved(tmp_path)[1].preprocess.bands == [1, 2]


def test_given_keys_are_kept(tmp_path):
    write_set(tmp_path, [scene(n) for n in range(3)])
    chosen = resolved(tmp_path, preprocess__bands=[5, 1])[1].preprocess
    assert [white > 2000 for _, white in chosen.levels] == [True, False]
    fixed = resolved(tmp_path, preprocess__levels=[0, 4095])[1]
    assert np.allclose(as_modelled(tmp_path, "0.tif", fixed), scene(0)[0] / 4095)
    with pytest.raises(InputError, match=r"bands=\[6\], but .*0\.tif has only 5"):
        resolved(tmp_path, preprocess__bands=[6])


def test_a_white_level_keeps_its_meaning(tmp_path):
    write_set(tmp_path, [scene(n, 1) for n in range(3)])
    settings = resolved(tmp_path, preprocess__white_level=2550)[1]
    assert np.abs(as_modelled(tmp_path, "0.tif", settings) - scene(0, 1)[0] / 10).max() < 0.51


def test_images_that_differ_in_their_bands_are_named(tmp_path):
    write_set(tmp_path, [scene(0, 5), scene(1, 4), scene(2, 5)])
    with pytest.raises(InputError, match=r"0\.tif has 5 .*1\.tif has 4"):
        resolved(tmp_path)


def test_an_adapted_stem_is_not_frozen(tmp_path):
    write_set(tmp_path, [scene(n) for n in range(3)])
    pretrained = {"model__backbone__pretrained": True}
    assert resolved(tmp_path, **pretrained)[1].model.backbone.frozen_stages == 0
    three = resolved(tmp_path, preprocess__bands=[1, 2, 5], **pretrained)[1]
    assert three.model.backbone.frozen_stages == 2
