"""The label formats other than COCO, and which of them a folder holds."""

import logging

from detkit.data.formats import cvat, geojson, label_images, label_studio, labelme, via, voc, yolo
from detkit.data.formats.base import Format, Listing, Tree
from detkit.errors import InputError

log = logging.getLogger(__name__)

FORMATS: dict[str, Format] = {
    "yolo": yolo.FORMAT,
    "voc": voc.FORMAT,
    "labelme": labelme.FORMAT,
    "via": via.FORMAT,
    "cvat": cvat.FORMAT,
    "label_studio": label_studio.FORMAT,
    "geojson": geojson.FORMAT,
    "label_images": label_images.FORMAT,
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
