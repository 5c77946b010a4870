"""Knows each command's results by their content, in a folder that has no record of them.

Format version 1 kept no record, and a copy of a folder may lack its hidden files.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.JpegImagePlugin import get_sampling

from detkit.inference.writers.names import (
    COCO_FILE,
    COUNTS_FILE,
    CSV_FILE,
    DESCRIPTION,
    PICTURE,
    unique_stems,
)


def _start_matches(path: Path, pattern: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(pattern.encode(), file.read(1000), re.DOTALL) is not None


def read_description(path: Path) -> dict[str, Any]:
    """Return the content of an export's `model.json`, or nothing if it is no such file."""
    if not _start_matches(path, r'{\n  "format": "\w+",\n  "description_version"'):
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        return {}


def _report(folder: Path) -> Iterator[Path]:
    if _start_matches(
        folder / "report.html", r".*href=.data:,.>\n<title>(Evaluation|Data check) of"
    ):
        yield folder / "report.html"


def _predict(folder: Path) -> Iterator[Path]:
    if _start_matches(folder / CSV_FILE, "(\ufeff)?image,class,category_id,score,x1,"):
        yield folder / CSV_FILE
    if _start_matches(folder / COUNTS_FILE, "(\ufeff)?image,frame,seconds,count,area,unit,"):
        yield folder / COUNTS_FILE
    if not _start_matches(folder / COCO_FILE, f'{{"info": {{"description": "{DESCRIPTION}'):
        return
    try:
        content = json.loads((folder / COCO_FILE).read_bytes())
        names = [Path(image["file_name"]) for image in content["images"]]
    except (ValueError, KeyError, TypeError):
        return
    yield folder / COCO_FILE
    for name in map(PICTURE.format, unique_stems(names)):
        is_inside = (folder / name).resolve().is_relative_to((folder / PICTURE).parent.resolve())
        if is_inside and _is_drawing(folder / name):
            yield folder / name


def _is_drawing(path: Path) -> bool:
    """Whether a JPEG was saved as pictures are: without chroma subsampling or EXIF."""
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            return get_sampling(image) == 0 and "exif" not in image.info
    except (OSError, Image.DecompressionBombError):
        return False


def _eval(folder: Path) -> Iterator[Path]:
    yield from _report(folder)
    if _start_matches(folder / "metrics.json", r'{\n  "bbox": {\n    "AP": '):
        yield from (folder / "metrics.json", folder / "results.json")


def _export(folder: Path) -> Iterator[Path]:
    if description := read_description(folder / "model.json"):
        yield folder / "model.json"
        yield folder / ("model.onnx" if description["format"] == "onnx" else "model.pt2")


def _check_data(folder: Path) -> Iterator[Path]:
    yield from _report(folder)
    if _start_matches(folder / "summary.json", r'{\n  "val": .*"train": {|{\n  "val": {'):
        yield folder / "summary.json"


def _benchmark(folder: Path) -> Iterator[Path]:
    if _start_matches(folder / "benchmark.json", r'{\n  "cases": \['):
        yield folder / "benchmark.json"


RECOGNISERS: dict[str, Callable[[Path], Iterator[Path]]] = {
    "predict": _predict,
    "eval": _eval,
    "export": _export,
    "check_data": _check_data,
    "benchmark": _benchmark,
}
