"""Measurements, against scikit-image and against shapes of known physical size."""

import math
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage import draw, measure

import detkit
from detkit.inference import measuring
from tests.predictions import blobs, find_colours, predict, prediction, table
from tests.raster_files import EAST, NORTH, geotiff


@pytest.mark.parametrize("strip", [1 << 22, 200], ids=["whole", "strips"])
def test_the_measures_are_scikit_images(strip, monkeypatch):
    monkeypatch.setattr(measuring, "_STRIP_PIXELS", strip)
    masks = list(blobs(24))
    image = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    for mask, record in zip(masks, prediction(masks).records(image), strict=True):
        (own,) = measure.regionprops(mask.astype(int), image)
        expected = {"area": own.area, "physical_area": own.area, "perimeter": own.perimeter}
        expected |= {"length": own.axis_major_length, "width": own.axis_minor_length}
        expected |= {f"mean_{n}": mean for n, mean in enumerate(own.intensity_mean, 1)}
        assert {key: record[key] for key in expected} == pytest.approx(expected, rel=1e-6)
        centroid = record["centroid_y"] - 0.5, record["centroid_x"] - 0.5
        assert centroid == pytest.approx(own.centroid, abs=1e-3)
        turn = record["orientation"] - (math.degrees(own.orientation) - 90)
        assert (turn + 90) % 180 == pytest.approx(90, abs=1e-3) and record["unit"] == "px"


def test_odd_masks_have_plain_measures():
    masks = np.zeros((5, 20, 20), bool)
    masks[1, 3, 4] = masks[2, 2:18, 5:8] = masks[3, 5:8, 2:18] = True
    masks[4] = np.eye(20)[::-1]
    empty, dot, *others = prediction(list(masks)).records(np.full((20, 20), 7, np.uint8))
    assert (empty["area"], empty["length"], empty["mean_1"]) == (0, None, None)
    assert (dot["centroid_x"], dot["length"], dot["mean_1"]) == (4.5, 0, 7) and "mean_2" not in dot
    assert [own["orientation"] for own in others] == [90, 0, 45]


def ellipse(size=(120, 200), radii=(20, 60)):
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[(*draw.ellipse(size[0] / 2 - 0.5, size[1] / 2 - 0.5, *radii), 0)] = 200
    return pixels


@pytest.fixture
def measured(trained, tmp_path, monkeypatch):
    """Return a function that gives the one row for a file, with its numbers as floats."""
    find_colours(monkeypatch)

    def run(path, **keys):
        assert predict(trained.best_checkpoint, path, tmp_path / "out", **keys) == 0
        (row,) = table(tmp_path / "out/predictions.csv")
        (counts,) = table(tmp_path / "out/counts.csv")
        assert (counts["area"], counts["unit"]) == (row["physical_area"], row["unit"])
        return {
            k: v if k in ("image", "class", "unit") or not v else float(v) for k, v in row.items()
        }

    return run


def assert_scale(row, unit, across, down):
    assert row["unit"] == unit and row["area"] == (ellipse()[..., 0] > 0).sum()
    assert row["physical_area"] == pytest.approx(row["area"] * across * down, rel=2e-3)
    sides = sorted([120 * across, 40 * down])
    assert [row["width"], row["length"]] == pytest.approx(sides, rel=0.01)
    a, b = np.divide(sides, 2)  # Ramanujan's formula
    outline = math.pi * (3 * (a + b) - math.sqrt((3 * a + b) * (a + 3 * b)))
    assert row["perimeter"] == pytest.approx(
        outline, rel=0.08
    )  # a chain of pixels is that much longer


def test_the_users_pixel_size_overrides_the_files(measured, tmp_path):
    path = geotiff(tmp_path / "a.tif", pixels=ellipse())
    row = measured(path)
    assert_scale(row, "m", 0.5, 0.5)
    assert (row["physical_x"], row["physical_y"], row["mean_1"]) == (EAST + 50, NORTH - 30, 200)
    assert_scale(measured(path, predict__pixel_size=2, predict__pixel_unit="ft"), "ft", 2, 2)


@pytest.mark.parametrize(
    ("epsg", "corner", "pixel", "metres"),
    [
        (4326, (10, 60), 1e-5, (0.558, 1.1141)),
        (3857, (0, 8_399_738), 1, (0.50126, 0.50042)),  # at 60 degrees north
        (2263, (1e6, 2e5), 1, (0.3048, 0.3048)),  # New York, in feet
    ],
)
def test_maps_are_measured_in_metres_on_the_ground(epsg, corner, pixel, metres, measured, tmp_path):
    path = geotiff(tmp_path / "a.tif", corner=corner, epsg=epsg, pixel=pixel, pixels=ellipse())
    assert_scale(measured(path), "m", *metres)


def test_without_pyproj_such_a_map_is_measured_in_pixels(measured, tmp_path, monkeypatch, messages):
    monkeypatch.setitem(sys.modules, "pyproj", None)
    path = geotiff(tmp_path / "a.tif", corner=(2e5, 7e5), epsg=27700, pixels=ellipse())
    assert_scale(measured(path), "px", 1, 1)
    assert "`geo` extra" in messages()


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({"imagej": True, "resolution": (4, 1), "metadata": {"unit": "micron"}}, ("um", 0.25, 1)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}}, ("um", 0.5, 0.5)),
        ({"resolution": (40000, 40000), "resolutionunit": "centimeter"}, ("um", 0.25, 0.25)),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, ("px", 1, 1)),
        ({"resolution": (28, 28), "resolutionunit": "centimeter"}, ("px", 1, 1)),
    ],
)
def test_a_microscopes_scale_is_used_and_a_printers_is_not(options, scale, measured, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", ellipse(), photometric="rgb", **options)
    assert_scale(measured(tmp_path / "a.tif"), *scale)


@pytest.mark.parametrize("is_windowed", [False, True])
def test_means_are_of_every_raw_band_without_no_data(is_windowed, measured, tmp_path, monkeypatch):
    values = np.zeros((120, 200, 5), np.uint16)
    values[..., :3], values[..., 3], values[..., 4] = ellipse() * np.uint16(200) + 1, 60000, 9
    values[:60, :, 4] = 0
    options = {"photometric": "minisblack", "planarconfig": "contig", "tile": (32, 32)}
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "0")], **options)
    monkeypatch.setattr("detkit.images.decoding.MAX_LOADED_VALUES", 99 if is_windowed else 10**7)
    keys = {"preprocess__bands": [1, 2, 3], "preprocess__levels": [0, 4095]}
    row = measured(tmp_path / "a.tif", **keys)
    assert [row[f"mean_{band}"] for band in range(1, 6)] == [40001, 1, 1, 60000, 9]


def test_counts_have_every_image_and_class(trained, tmp_path, monkeypatch):
    find_colours(monkeypatch)
    pixels = np.zeros((40, 40, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "empty.png")
    pixels[:4, :5, 0] = pixels[10:12, :3, 0] = pixels[20:30, 20:30, 2] = 255
    Image.fromarray(pixels).save(tmp_path / "full.png")
    assert predict(trained.best_checkpoint, tmp_path, tmp_path / "out", predict__pixel_size=2) == 0
    empty, full = table(tmp_path / "out/counts.csv")
    keys = ["count", "count_circle", "count_triangle", "count_star", "area", "area_circle"]
    assert empty["image"] == "empty.png" and not any(float(empty[key]) for key in keys)
    assert [float(full[key]) for key in keys] == [3, 2, 0, 1, 504, 104]


def test_records_are_the_rows_of_the_table(trained, shapes, tmp_path):
    photo, keys = shapes / "images/val_001.jpg", {"preprocess__short_side": 64}
    assert (
        predict(trained.best_checkpoint, photo, tmp_path, predict__score_threshold=0.1, **keys) == 0
    )
    records = detkit.Predictor(trained.best_checkpoint, 0.1)(photo).records()
    texts = [{k: "" if v is None else str(v) for k, v in own.items()} for own in records]
    rows = table(tmp_path / "predictions.csv")
    assert rows and rows == [own | {"image": photo.name} for own in texts]
