"""The label formats other than COCO, and which of them a folder holds."""

import importlib
import importlib.util
import logging

from detkit.data.formats.base import Format, Listing, Tree
from detkit.errors import InputError

log = logging.getLogger(__name__)

_NAMES = ("yolo", "voc", "labelme", "via", "cvat", "label_studio", "geojson", "label_images")
FORMATS: dict[str, Format] = {
    name: importlib.import_module(f"detkit.data.formats.{name}").FORMAT
    for name in _NAMES
    if importlib.util.find_spec(f"detkit.data.formats.{name}")
}


def detect_format(tree: Tree, asked: str, key: str) -> tuple[str, list[Listing]] | None:
    """Return the one format of `tree` with its listings, or None if it holds none.

    `asked` is `data.format`, and `key` the config key that names the tree.
    """
    names = list(FORMATS) if asked == "auto" else [asked]
    found = {name: listings for name in names if (listings := FORMATS[name].find(tree))}
    # Sets of other formats often come with pictures of their masks, and VOC's reader uses its own.
    if len(found) > 1 and (masks := found.pop("label_images", None)) and "voc" not in found:
        log.info("%s is not read; data.format=label_images would read it.", masks[0].path)
    if len(found) > 1:
        ways = ", or as ".join(f"{name} ({listings[0].path})" for name, listings in found.items())
        choices = " or ".join(f"data.format={name}" for name in found)
        raise InputError(f"{key}={tree.root} can be read as {ways}. Choose with {choices}.")
    return next(iter(found.items()), None)
