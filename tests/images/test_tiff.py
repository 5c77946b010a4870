import io
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from detkit.config.schema import PreprocessSettings
from detkit.errors import InputError
from detkit.images import tiff, tiff_codecs
from detkit.images.bands import NOTES
from detkit.images.decoding import DamagedImage, read_header, read_image, read_raster
from detkit.images.finding import with_frames

RNG = np.random.default_rng(0)
VALUES = RNG.integers(0, 4096, (50, 70, 5), np.uint16)
STACK = RNG.integers(0, 4096, (3, 2, 40, 60), np.uint16)
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}
COLOUR = PreprocessSettings(decoding="raw")


def written(folder, values, **options):
    tifffile.imwrite(path := folder / "a.tif", values, **options)
    return path


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">", "rowsperstrip": 7},
        {"tile": (16, 32), "bigtiff": True},
        {"tile": (32, 16), "compression": "zlib", "predictor": True},
        {"rowsperstrip": 7, "compression": "lzw", "byteorder": ">"},
        {"compression": "zstd"},
    ],
    ids=str,
)
def test_every_layout_gives_its_values_whole_and_in_windows(tmp_path, planar, dtype, options):
    values = VALUES.astype(dtype)
    layout = BANDS | ({"planarconfig": "separate"} if planar else {})
    path = written(tmp_path, np.moveaxis(values, 2, 0) if planar else values, **layout, **options)
    assert np.array_equal(read_raster(path).values, values)
    for x1, y1, x2, y2 in [(0, 0, 1, 1), (15, 6, 33, 36), (0, 10, 70, 20), (64, 48, 70, 50)]:
        part = Path(f"{path}#window={x1},{y1},{x2},{y2}")
        assert read_header(part).size == (y2 - y1, x2 - x1)
        assert np.array_equal(read_raster(part).values, values[y1:y2, x1:x2])


@pytest.mark.parametrize(("options", "reads"), [({"tile": (16, 16)}, 2), ({"rowsperstrip": 8}, 1)])
def test_a_window_reads_only_what_it_touches(tmp_path, monkeypatch, options, reads):
    path, offsets = written(tmp_path, VALUES, compression="zlib", **BANDS, **options), []
    read = tiff.Tiff._read
    monkeypatch.setattr(tiff.Tiff, "_read", lambda *given: offsets.append(given[1]) or read(*given))
    read_raster(Path(f"{path}#window=10,17,20,24"))
    assert len(offsets) == reads


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"imagej": True, "compression": "zlib"},
        {"ome": True, "tile": (16, 16)},
        {},
    ],
    ids=str,
)
def test_metadata_tells_channels_from_frames(tmp_path, options):
    path = written(tmp_path, STACK, metadata={"axes": "TCYX"}, **options)
    frames = list(with_frames([path], None))
    assert [frame.name for frame in frames] == [f"a.tif#frame={n}" for n in range(3)]
    for frame, expected in zip(frames, STACK, strict=True):
        assert np.array_equal(read_raster(frame).values, np.moveaxis(expected, 0, 2))
    with pytest.raises(DamagedImage, match="only 3 frames"):
        read_header(Path(f"{path}#frame=3"))


def test_channels_may_come_before_slices(tmp_path):
    path = written(tmp_path, STACK, ome=True, metadata={"axes": "CZYX"})
    assert np.array_equal(read_raster(Path(f"{path}#frame=1")).values, np.dstack(STACK[:, 1]))


@pytest.mark.parametrize("writer", ["pillow", "one array", "appended"])
def test_without_metadata_a_message_asks(tmp_path, writer):
    path, pages = tmp_path / "a.tif", STACK[0]
    if writer == "pillow":
        Image.fromarray(pages[0]).save(
            path, append_images=[Image.fromarray(pages[1])], save_all=True
        )
    for values in {"one array": [pages], "appended": pages}.get(writer, ()):
        tifffile.imwrite(path, values, append=True)
    with pytest.raises(InputError, match=r"a\.tif has 2 pages.*preprocess\.pages=channels"):
        read_image(path, COLOUR)
    assert np.array_equal(read_raster(path, "channels").values, np.dstack(pages))
    _, second = with_frames([path], "frames")
    assert np.array_equal(read_raster(second, "frames").values[..., 0], pages[1])


def test_overviews_are_not_frames(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(VALUES, metadata=None, **BANDS)
        file.write(VALUES[::2, ::2], metadata=None, subfiletype=1, **BANDS)
    assert read_header(path)[:3] == ((50, 70), 1, 1)


def test_an_array_saved_with_no_options_keeps_its_bands(tmp_path):
    assert np.array_equal(read_raster(written(tmp_path, VALUES)).values, VALUES)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_pillow_does(tmp_path, orientation):
    path = written(tmp_path, VALUES[..., 0], extratags=[(274, "H", 1, orientation)])
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes()))))
    assert np.array_equal(read_raster(path).values[..., 0], expected)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_a_window_of_a_photo_is_its_crop(tmp_path, suffix, mode):
    photo = Image.fromarray(VALUES[..., :3].astype(np.uint8)).convert(mode)
    photo.save(path := tmp_path / f"a.{suffix}")
    window = read_image(Path(f"{path}#window=5,6,30,20"), COLOUR)
    assert np.array_equal(window, photo.convert("RGB").crop((5, 6, 30, 20)))
    with pytest.raises(DamagedImage, match="70 x 50 pixels"):
        read_header(Path(f"{path}#window=5,6,71,20"))


def test_infrared_tagged_as_alpha_does_not_wash_out_the_colours(tmp_path):
    values = VALUES[..., :4].astype(np.uint8)
    path = written(tmp_path, values, photometric="rgb", extrasamples=["unassalpha"])
    assert np.array_equal(image := read_image(path, COLOUR), values[..., :3])
    assert "3 bands of 4" in str(image.info[NOTES])


@pytest.mark.parametrize("kind", ["unassalpha", "assocalpha"])
def test_real_transparency_is_as_pillow_reads_it(tmp_path, kind):
    values = VALUES[..., :4].astype(np.uint8) // 2
    values[..., 3] = RNG.choice([0, 128, 255, 255, 255], (50, 70))
    path = written(tmp_path, values, photometric="rgb", extrasamples=[kind])
    with Image.open(path) as image:
        expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    assert np.array_equal(read_image(path, COLOUR), expected.convert("RGB"))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_colour_of_12_bits_in_16_keeps_its_depth(tmp_path, suffix):
    import imagecodecs

    values = np.ascontiguousarray(VALUES[..., :3])
    imagecodecs.imwrite(path := tmp_path / f"a.{suffix}", values)
    assert np.array_equal(read_raster(path).values, values)
    assert np.abs(np.asarray(read_image(path, COLOUR)) - values / 4095 * 255).max() < 0.51


def test_a_colour_model_names_the_bands_that_it_cannot_take(tmp_path):
    path = written(tmp_path, values := VALUES.astype(np.uint8), **BANDS)
    with pytest.raises(DamagedImage, match=r"a\.tif has 5 bands.*preprocess\.bands"):
        read_image(path, COLOUR)
    assert np.array_equal(
        read_image(path, PreprocessSettings(bands=[5, 1, 2])), values[..., [4, 0, 1]]
    )


@pytest.fixture
def no_imagecodecs(monkeypatch):
    """Returns a function that takes away the codecs that only the `tiff` extra brings."""

    def remove():
        own = {code: tifffile.TIFF.DECOMPRESSORS[code] for code in tiff_codecs.IN_TIFFFILE}
        monkeypatch.setattr(tifffile.TIFF, "DECOMPRESSORS", own)
        monkeypatch.setattr(tiff_codecs, "has_imagecodecs", lambda: False)

    return remove


@pytest.mark.parametrize("compression", ["lzw", "packbits", "zlib"])
@pytest.mark.parametrize(
    "layout", [{"tile": (16, 32), "predictor": True}, {"rowsperstrip": 7, "byteorder": ">"}]
)
def test_everyday_compressions_need_no_extra(tmp_path, no_imagecodecs, compression, layout):
    path = written(tmp_path, VALUES, compression=compression, **BANDS, **layout)
    no_imagecodecs()
    assert np.array_equal(read_raster(path).values, VALUES)
    assert np.array_equal(read_raster(Path(f"{path}#window=9,45,40,50")).values, VALUES[45:, 9:40])


def test_other_codecs_fall_to_pillow_or_name_the_extra(tmp_path, no_imagecodecs):
    floats = VALUES.astype(np.float32)
    tifffile.imwrite(tmp_path / "grey.tif", floats[..., 0], compression="lzw", predictor=3)
    path = written(tmp_path, floats, compression="lzw", predictor=3, **BANDS)
    no_imagecodecs()
    assert np.array_equal(read_raster(tmp_path / "grey.tif").values, floats[..., :1])
    with pytest.raises(DamagedImage, match=r"predictor.*`tiff` extra"):
        read_raster(path)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_truncated_file_is_named(tmp_path, compression):
    path = written(tmp_path, VALUES, compression=compression, **BANDS)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(DamagedImage, match=r"a\.tif.*truncated"):
        read_image(path, None)


@pytest.mark.parametrize(
    ("dtype", "bands", "note"), [("u2", 3, "upper 8 bits"), ("u1", 4, "taken for transparency")]
)
def test_older_checkpoints_decode_as_pillow_does_with_a_warning(tmp_path, dtype, bands, note):
    path = written(tmp_path, VALUES[..., :bands].astype(dtype), photometric="rgb")
    with Image.open(path) as stored:
        expected = Image.new("RGBA", stored.size, "white")
        expected.alpha_composite(stored.convert("RGBA"))
    assert np.array_equal(image := read_image(path, PreprocessSettings()), expected.convert("RGB"))
    assert note in str(image.info[NOTES])


def test_a_colour_model_sees_every_channel_of_a_small_stack(tmp_path):
    path = written(tmp_path, stack := STACK[0].astype(np.uint8), imagej=True)
    assert np.array_equal(read_image(path, COLOUR), np.dstack(stack[[0, 1, 0]]))


@pytest.mark.parametrize("bands", [1, 3])
def test_one_pair_of_levels_serves_a_colour_model(tmp_path, bands):
    values = VALUES[..., :bands]
    image = read_image(written(tmp_path, values.squeeze()), PreprocessSettings(levels=[0, 4095]))
    assert image.pixels.shape[2] == 3 and np.allclose(image.pixels, values / 4095)
