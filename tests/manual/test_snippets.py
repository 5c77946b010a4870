"""The manual's commands and Python, run as they stand on small files like those they name."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import detkit
from detkit.commands.sections import SECTIONS
from detkit.config.arguments import SOURCE, parse_arguments
from detkit.config.compose import Config
from detkit.export.formats import TRACES_ANY_SIZE
from detkit.labelling import sam
from tests import band_files, raster_files
from tests.inference.test_video import write_video
from tests.labelling.test_add_masks import Thresholder
from tests.manual import snippets
from tests.runs import ROOT

# These need a download or minutes of timing, and have tests of their own.
NOT_RUN = ("benchmark.py", "torchvision/", "detectron2/", "model_final.pth", "my_poses")
OWN_TESTS = ("api.md", "architecture.md", "extending.md", "guides.md")
WITH_CODE = [page for page in snippets.PAGES if snippets.blocks(page, "sh", "python")]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_every_command_has_one_style_and_valid_keys(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in snippets.commands("".join(snippets.blocks(page, "sh"))):
        assert words[0] != "detkit", "write it as python tools/COMMAND.py"
        name, *rest = snippets.as_arguments(words) or [None]
        if name and "-m" not in rest and not any(word.endswith(".yaml") for word in rest[:1]):
            config = Config(None, parse_arguments(rest), SOURCE)
            config.restrict(name, SECTIONS[name])
            config.settings()


@pytest.fixture
def folder(shapes, trained, tmp_path, monkeypatch):
    """The working directory, with what the pages take the reader to have."""
    if torch.__version__ < TRACES_ANY_SIZE:
        pytest.skip(f"the exports need torch {TRACES_ANY_SIZE}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sam, "_load", lambda name: Thresholder())
    for name in ("my_data", "my data (v2)", "my_boxes", "slides", "summer"):
        shutil.copytree(shapes, name)
    for name in ("photos", "new_photos", "tiles"):
        shutil.copytree(shapes / "images", name, ignore=shutil.ignore_patterns("train_*"))
    shutil.copy(shapes / "images/val_001.jpg", "photo.jpg")
    frame = np.asarray(Image.open("photo.jpg"))
    write_video(tmp_path / "road.mp4", np.stack([np.roll(frame, x, 1) for x in range(6)]), "mp4v")
    detkit.convert(shapes, {"convert.format": "yolo", "output_dir": "my_yolo"})
    for number in range(8):
        pixels, labels = blobs(number, 64, 5)
        raster_files.save(tmp_path / f"my_cells/images/{number}.tif", pixels)
        raster_files.save(tmp_path / f"my_cells/masks/{number}.tif", labels)
    return tmp_path


def blobs(seed, side, count):
    """A 16-bit image of bright squares that do not touch, and its label image."""
    rng, labels = np.random.default_rng(seed), np.zeros((side, side), np.uint16)
    for number, cell in enumerate(rng.permutation((side // 21) ** 2)[:count], 1):
        y, x = np.array(divmod(cell, side // 21)) * 21 + rng.integers(1, 5, 2)
        labels[y : y + 16, x : x + 16] = number
    return (rng.normal(900, 60, labels.shape) + 3000 * (labels > 0)).astype(np.uint16), labels


def table(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


CELLS, VIDEO, MAP = snippets.blocks(ROOT / "docs/guides.md", "sh")


@pytest.mark.slow
def test_the_guide_to_cells(folder, monkeypatch):
    for count in (2, 6):
        raster_files.save(folder / f"plate/{count}.tif", blobs(100, 64, count)[0])
    snippets.make_presets_tiny(monkeypatch, 200)
    snippets.run_commands(CELLS, monkeypatch)
    rows = table("measured/counts.csv")
    assert [(row["count"], row["unit"]) for row in rows] == [("2", "um"), ("6", "um")]
    assert float(rows[1]["area"]) == pytest.approx(6 * (16 * 0.65) ** 2, rel=0.15)


@pytest.mark.slow
def test_the_guide_to_video(folder, monkeypatch):
    snippets.make_presets_tiny(monkeypatch, 200)
    snippets.run_commands(VIDEO, monkeypatch)
    assert {row["frame"] for row in table("tracked/predictions.csv") if row["track"] == "1"} == set(
        "012345"
    )
    assert (folder / "tracked/videos/road.mp4").exists()
    assert json.loads((folder / "shipped/model.json").read_text())["precision"] == "int8"


@pytest.mark.slow
def test_the_guide_to_maps(folder, monkeypatch):
    pixels, labels = blobs(0, 512, 150)
    raster_files.geotiff(folder / "my_map/ortho.tif", pixels=pixels)
    corners = (np.argwhere(labels == number)[0] for number in range(1, 151))
    houses = [raster_files.building(x, y, x + 16, y + 16) for y, x in np.array([*corners]).tolist()]
    raster_files.geojson(folder / "my_map/houses.geojson", houses)
    raster_files.geotiff(folder / "town.tif", pixels=blobs(1, 512, 20)[0])
    snippets.make_presets_tiny(
        monkeypatch, 200, {"preprocess.short_side": "auto", "auto.short_sides": [64, 64]}
    )
    snippets.run_commands(MAP, monkeypatch)
    found = json.loads((folder / "mapped/geojson/town.geojson").read_text())["features"]
    # Rows are sorted by score. A model this small adds a few slivers at the tiles' edges.
    areas = [own["properties"]["physical_area"] for own in found[:20]]
    assert areas == pytest.approx([64] * 20, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in WITH_CODE if page.name not in OWN_TESTS], ids=lambda page: page.name
)
def test_a_page_runs(page, folder, trained, monkeypatch):
    snippets.make_presets_tiny(monkeypatch, 2)
    add_named_files(page, folder, trained)
    names = {"__name__": "__main__", "detkit": detkit} | operands()
    for block in snippets.blocks(page, "python") if page.name != "export.md" else []:
        exec(block, names)
    for line in "".join(snippets.blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if "max_minutes=5 output_dir=runs/first" in line:
            shutil.rmtree("runs/first")
        if not any(word in line for word in NOT_RUN):
            snippets.run_commands(line, monkeypatch)


def operands():
    """What kernels.md passes to the operators."""
    levels = {f"p{level}": torch.rand(1, 4, 256 >> level, 256 >> level) for level in range(2, 6)}
    rois = torch.tensor([[0.0, 8, 8, 90, 70], [0, 9, 8, 90, 72]])
    detections = {"boxes": rois[:, 1:], "scores": torch.rand(2), "labels": torch.zeros(2).long()}
    return levels | detections | {"features": levels["p2"], "rois": rois}


def add_named_files(page, folder, trained):
    for name in ("first", "c4"):
        shutil.copytree(trained.best_checkpoint.parent, f"runs/{name}")
    for name, text in snippets.files(page).items():
        (folder / name).write_text(text)
    if page.name == "configuration.md":
        (folder / "my_settings.yaml").write_text(snippets.blocks(page, "yaml")[0])
    for name in ("val.json", "my_data/test.json"):
        shutil.copy("my_data/val.json", name)
    (folder / "labels.json").write_text((folder / "val.json").read_text().replace("val_", "gone_"))
    labels = json.loads((folder / "val.json").read_text())["annotations"]
    (folder / "results.json").write_text(json.dumps([own | {"score": 1} for own in labels]))
    fix = {"split": "train", "image": "train_001.jpg", "label": None}
    fix["proposal"] = {"class": "star", "bbox": [5, 5, 20, 20]}
    (folder / "fixes.json").write_text(json.dumps([fix]))
    for name in ("export", "spring"):
        shutil.make_archive(name, "zip", "my_data")
    shutil.copytree("my_yolo", "old")
    band_files.write_set(folder / "scenes", [band_files.scene(seed) for seed in range(6)])
    (folder / "coco/annotations").mkdir(parents=True)
    for split in ("train", "val"):
        shutil.copy(f"my_data/{split}.json", f"coco/annotations/instances_{split}2017.json")
        shutil.copytree("my_data/images", f"coco/{split}2017")
