"""Large rasters, which are read in windows, and their no-data."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from detkit.config.schema import PreprocessSettings
from detkit.data.pipeline.dataset import BatchStyle, TrainingSet
from detkit.images import decoding, tiff
from detkit.images.bands import NO_DATA
from detkit.images.decoding import DamagedImage, open_image, read_image, verify
from detkit.images.windowed import WindowedImage
from detkit.inference import drawing
from detkit.reports.pictures import Canvas
from tests.band_files import GEOREFERENCE, no_data_tag, resolved, scene, write_set, write_tiff
from tests.runs import train

SIZE = (400, 480)
CROPS = {"data__crop_size": 64, "preprocess__short_side": None}


@pytest.fixture
def reads(monkeypatch):
    """Makes small rasters count as large, and lists the pixels of each read."""
    monkeypatch.setattr(decoding, "MAX_LOADED_VALUES", 1 << 16)
    monkeypatch.setattr(tiff, "_BLOCK_VALUES", 1 << 15)
    monkeypatch.setattr(drawing, "_MAX_SIDE", 200)
    monkeypatch.setattr(drawing, "_CLOSE_UP_SIDE", 64)
    monkeypatch.setattr("detkit.autoconfig.levels._WINDOW_SIDE", 64)
    counts, read = [], tiff.Tiff.read

    def counted(self, box):
        counts.append((box[2] - box[0]) * (box[3] - box[1]))
        return read(self, box)

    monkeypatch.setattr(tiff.Tiff, "read", counted)
    return counts


@pytest.mark.parametrize("layout", [{"tile": (32, 32)}, {"rowsperstrip": 3}])
@pytest.mark.parametrize(("size", "box"), [((97, 61), None), ((90, 50), (20.5, 30.2, 80, 70))])
def test_resizing_by_blocks_is_resizing_the_whole(tmp_path, reads, layout, size, box):
    path = write_tiff(tmp_path / "a.tif", scene(0, 2, SIZE)[0], compression="zlib", **layout)
    settings = PreprocessSettings(levels=[[1000, 1400], [1000, 2400]])
    image = open_image(path, settings)
    assert isinstance(image, WindowedImage)
    resized = image.resize(size, Image.Resampling.BILINEAR, box)
    assert max(reads) < 0.25 * np.prod(SIZE)
    whole = read_image(path, settings).resize(size, Image.Resampling.BILINEAR, box)
    assert np.abs(resized.pixels - whole.pixels).max() < 1e-4


def test_a_run_never_reads_much_of_a_raster_at_once(tmp_path, reads):
    data = write_set(tmp_path / "data", [scene(n, 2, (240, 300)) for n in range(2)], tile=(32, 32))
    train(data, tmp_path / "run", train__max_steps=2, **CROPS)
    assert len(reads) > 20 and max(reads) < 0.25 * 240 * 300


def test_damage_is_found_block_by_block(tmp_path, reads):
    path = write_tiff(tmp_path / "a.tif", scene(0, 2, SIZE)[0], compression="zlib", tile=(32, 32))
    verify(path)
    assert sum(reads) == np.prod(SIZE) and len(reads) > 9
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DamagedImage, match="truncated"):
        verify(path)


def test_a_report_shows_a_close_up_with_its_labels_in_place(tmp_path, reads, monkeypatch):
    values, boxes = scene(0, 1, SIZE)
    split, settings, _ = resolved(write_set(tmp_path, [(values, boxes), scene(1, 1)]), **CROPS)
    drawn = []
    monkeypatch.setattr(
        "detkit.reports.pictures.draw_overlays",
        lambda image, overlays, *_: drawn.extend([image, *overlays]) or image,
    )
    Canvas(split, 0, settings.preprocess, split.corners(split.objects)[0]).with_ground_truth()
    picture, overlay = drawn
    bright, mask = np.asarray(picture)[..., 0] > 127, overlay.mask.to_full(640, 640)
    assert bright.mean() > 0.05 and (bright == np.asarray(mask)).mean() > 0.995


@pytest.mark.parametrize("is_large", [False, True])
def test_no_data_is_neither_object_nor_background(tmp_path, request, is_large):
    if is_large:
        request.getfixturevalue("reads")
    values, boxes = scene(0, 1, SIZE)[0], [(20, 20, 20, 20), (300, 300, 20, 20)]
    values[:, 120:] = 0
    write_set(tmp_path, [(values, boxes), scene(1, 1)], extratags=no_data_tag(0))
    split, settings, _ = resolved(tmp_path, **CROPS)
    dataset, shares = TrainingSet(split, settings), []
    for seed in range(40):
        example = dataset.example(0, BatchStyle(), np.random.default_rng(seed))
        is_black = np.asarray(example.image).max((0, 2)) == 0  # by column
        is_ignored = np.zeros(64, bool)
        for x1, y1, x2, y2 in example.crowds.round().astype(int):
            is_ignored[x1:x2] |= y2 - y1 == 64
        assert (is_black != is_ignored).sum() <= 1
        assert not any(is_black[int(x1 + x2) // 2] for x1, _, x2, _ in example.boxes)
        shares.append(is_black.mean())
    assert np.mean(np.equal(shares, 1)) < 0.2 and any(0 < share < 1 for share in shares)


@pytest.mark.parametrize("kind", ["value", "alpha", "mask"])
def test_each_way_that_gdal_marks_no_data(tmp_path, kind):
    values, is_valid = np.full((40, 48, 3), 90, np.uint8), np.tri(40, 48, dtype=bool)
    values[~is_valid] = 0
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(
            np.dstack([values, is_valid * np.uint8(255)]) if kind == "alpha" else values,
            photometric="rgb",
            extratags=GEOREFERENCE + (no_data_tag(0) if kind == "value" else []),
            metadata=None,
        )
        if kind == "mask":
            file.write(is_valid, subfiletype=4, tile=(16, 16), compression="zlib", metadata=None)
    image = read_image(path, PreprocessSettings(decoding="raw"))
    assert np.array_equal(image.info[NO_DATA], ~is_valid)
