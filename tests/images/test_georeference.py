from pathlib import Path

import numpy as np
import pytest

from detkit.errors import InputError
from detkit.images.georeference import crs_name, read_georeference
from tests.noise import noise
from tests.raster_files import EAST, NORTH, geotiff, save

PIXELS = np.array([[0, 0], [10.5, 20], [200, 100]])


def test_pixels_go_to_the_map_and_back(tmp_path):
    found = read_georeference(geotiff(tmp_path / "a.tif", corner=(500_000, 0)))
    assert found.crs == "EPSG:32616"
    assert found.to_map(PIXELS).tolist() == [[500_000, 0], [500_005.25, -10], [500_100, -50]]
    degrees = found.to_map(PIXELS, "EPSG:4326")
    assert degrees[0] == pytest.approx([-87, 0])  # where zone 16's meridian meets the equator
    assert found.to_pixels(degrees, "EPSG:4326") == pytest.approx(PIXELS, abs=1e-4)


def test_point_pixels_windows_and_rotation(tmp_path):
    corner = PIXELS[:1]
    point = read_georeference(geotiff(tmp_path / "a.tif", is_point=True))
    assert point.to_map(corner).tolist() == [[EAST - 0.25, NORTH + 0.25]]
    window = read_georeference(Path(f"{geotiff(tmp_path / 'b.tif')}#window=10,20,30,40"))
    assert window.to_map(corner).tolist() == [[EAST + 5, NORTH - 10]]
    matrix = [[3, 4, 0, 100], [4, -3, 0, 200], [0] * 4, [0, 0, 0, 1]]
    turned = read_georeference(geotiff(tmp_path / "c.tif", matrix=matrix))
    assert turned.to_map(np.array([[1, 2]])).tolist() == [[111, 198]]
    assert turned.to_pixels(turned.to_map(PIXELS)) == pytest.approx(PIXELS)


def test_world_files_and_their_absence(tmp_path):
    image = save(tmp_path / "a.jpg", noise(0))
    assert read_georeference(image) is read_georeference(save(tmp_path / "b.tif", noise(0))) is None
    (tmp_path / "a.JGW").write_text("\ufeff2,0\n1\n0\n-2\n101\n199.5\n\n")
    (tmp_path / "a.prj").write_text("EPSG:2056\n")
    found = read_georeference(image)
    assert (found.transform.tolist(), found.crs) == ([[2, 0, 100], [1, -2, 200]], "EPSG:2056")
    for text, cause in {"1 2 3": "six numbers", "0 0 0 0 1 1": "no size"}.items():
        (tmp_path / "a.JGW").write_text(text)
        with pytest.raises(InputError, match=cause):
            read_georeference(image)


@pytest.mark.parametrize(
    "text",
    [
        "epsg:4326",
        "4326",
        "+init=epsg:4326",
        "urn:ogc:def:crs:EPSG::4326",
        "urn:ogc:def:crs:EPSG:6.6:4326",
        "http://www.opengis.net/def/crs/EPSG/0/4326",
        "urn:ogc:def:crs:OGC:1.3:CRS84",
    ],
)
def test_the_spellings_of_a_system(text):
    assert crs_name(text) == "EPSG:4326"
