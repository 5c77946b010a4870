"""Holds out a strip of each raster, where there are too few rasters to hold out whole ones.

The strip and the rest are windows that stand as images, so no crop of one can reach the other.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.data.masks import Segmentations, SegmentationsBuilder
from detkit.data.rasterizing import clip_ring, run_rectangles
from detkit.data.split import Split, string_array
from detkit.images.decoding import read_header, window_of
from detkit.images.parts import ImagePart, Window
from detkit.ops.masks import MaskRuns, decode_rle
from detkit.structures import Size

log = logging.getLogger(__name__)

_RASTER_FORMATS = {"geojson", "label_images"}
_MAX_PHOTO_PIXELS = 1 << 27  # more than cameras take
_MIN_ALONE, _MIN_AMONG_FEW = 256**2, 2048**2  # pixels of a raster that is cut
_MAX_OBJECT_SHARE = 1 / 8  # of a side; few images of larger objects are held out whole
_MIN_STRIP = 32
_CUTS = 256  # that are tried along each side


def holds_rasters(split: Split) -> bool:
    """Return whether the images are scenes or slides, and not photos that are seen whole."""
    suffixes = {ImagePart.parse(name).path.suffix.lower() for name in split.names[:100].tolist()}
    is_huge = np.median(split.sizes.prod(1)) > _MAX_PHOTO_PIXELS
    has_format = _RASTER_FORMATS.issuperset(split.format.split("+"))
    return bool(has_format or suffixes <= {".tif", ".tiff"} or is_huge)


def is_too_few_rasters(split: Split, fraction: float) -> bool:
    """Return whether `fraction` of the images is less than one, and they are rasters to cut."""
    if len(split) * fraction >= 1 or len(split.non_crowd) < 2 or not holds_rasters(split):
        return False
    if len(split) == 1:
        return bool(split.sizes.prod() >= _MIN_ALONE)
    objects = split.non_crowd
    shares = objects["bbox"][:, 2:].max(1) / split.sizes[objects["image"]].min(1).clip(1)
    return bool(
        split.sizes.prod(1).max() >= _MIN_AMONG_FEW and np.median(shares) < _MAX_OBJECT_SHARE
    )


def is_cut(split: Split) -> bool:
    """Return whether `split` is one side of a split by area."""
    return any(ImagePart.parse(name).window for name in split.names[:100].tolist())


def split_by_area(
    split: Split, fraction: float, held_out: Sequence[str] | None
) -> tuple[Split, Split] | None:
    """Return the training and the validation windows, or None if `split` is not divided by area.

    `held_out` names what an earlier run held out. Without it, about `fraction` is chosen.
    """
    strips = _choose(split, fraction) if held_out is None else _recall(split, held_out)
    if not strips:
        return None
    rests = {}
    for image, (_, _, right, bottom) in strips.items():
        height, width = split.size_of(image)
        rests[image] = (0, bottom, width, height) if right == width else (right, 0, width, height)
    train = _windows(split, rests)
    val = _windows(split, strips).subset(np.isin(np.arange(len(split)), list(strips)))
    log.info(
        "There is no validation split, so an area is held out as one: %s, with %s of %s objects. "
        "Objects that its edge cuts (%d) are neither learnt nor scored.",
        ", ".join(val.names.tolist()),
        *(f"{len(own.non_crowd):,}" for own in (val, split)),
        len(split.non_crowd) - len(train.non_crowd) - len(val.non_crowd),
    )
    return train, val


def _recall(split: Split, held_out: Sequence[str]) -> dict[int, Window]:
    """Return the strips that `held_out` names, if they are strips of the split's images."""
    parts = [ImagePart.parse(name) for name in held_out if "#" in name]
    windows = {part._replace(window=None): part.window for part in parts}
    strips: dict[int, Window] = {}
    for image, name in enumerate(split.names.tolist() if parts else ()):
        if window := windows.get(ImagePart.parse(name)):
            spare = np.subtract(split.size_of(image)[::-1], window[2:])
            strips |= {image: window} if spare.min() == 0 < spare.max() else {}
    return strips


def _choose(split: Split, fraction: float) -> dict[int, Window]:
    """Return each raster's strip. Those of one size may show one place, so they share theirs."""
    if not is_too_few_rasters(split, fraction) or is_cut(split):
        return {}
    for image, path in enumerate(split.paths.tolist()):
        header = read_header(Path(path))
        if header.size != split.size_of(image) or header.orientation != 1:
            return {}  # its labels do not count the file's pixels, as a window must
    objects = split.non_crowd
    strips: dict[int, Window] = {}
    for size in np.unique(split.sizes, axis=0):
        has_size = (split.sizes == size).all(1)
        own = objects[has_size[objects["image"]]]
        if strip := _best_strip(split.corners(own), own["label"], tuple(size.tolist()), fraction):
            strips |= dict.fromkeys(np.flatnonzero(has_size).tolist(), strip)
    return strips


def _best_strip(
    boxes: np.ndarray, labels: np.ndarray, size: Size, fraction: float
) -> Window | None:
    """Return the strip along the left or top edge that holds about `fraction` of the objects.

    It should also cut few of them, and leave each class on both sides. As it starts at the
    raster's corner, its detections are in the raster's own pixels.
    """
    options = []
    for axis, length in enumerate(size[::-1]):
        if length < 2 * _MIN_STRIP or len(boxes) == 0:
            continue
        starts, ends = boxes[:, axis], boxes[:, axis + 2]
        places = np.quantile(ends, np.linspace(0, 1, _CUTS), method="nearest")
        places = np.ceil(np.append(places, np.linspace(0, length, _CUTS)))
        cuts = np.unique(places.clip(_MIN_STRIP, length - _MIN_STRIP)).astype(int)
        inside = np.sort(ends).searchsorted(cuts, side="right") / len(boxes)
        outside = 1 - np.sort(starts).searchsorted(cuts) / len(boxes)
        missing = [
            (cuts < ends[labels == own].min()) / 4 + (cuts > starts[labels == own].max())
            for own in np.unique(labels)
        ]  # a class that training lacks is worse than one that validation lacks
        costs = np.abs(inside - fraction) + np.abs(cuts / length - fraction) / 10
        costs += 1 - inside - outside + np.mean(missing, 0)
        for at in np.flatnonzero((inside > 0) & (outside > 0)):
            corner = (size[1], int(cuts[at])) if axis else (int(cuts[at]), size[0])
            options.append((costs[at], (0, 0, *corner)))
    return min(options)[1] if options else None


def _windows(split: Split, windows: Mapping[int, Window]) -> Split:
    """Replace images with their `windows`. An object that a window cuts becomes a crowd."""
    names, paths, sizes = split.names.tolist(), split.paths.tolist(), split.sizes.copy()
    frames = np.hstack([0 * sizes, sizes[:, ::-1]])
    for image, window in windows.items():
        names[image] = str(ImagePart.parse(names[image])._replace(window=window))
        paths[image] = paths[image] and str(window_of(Path(paths[image]), window))
        frames[image], sizes[image] = window, (window[3] - window[1], window[2] - window[0])

    objects, boxes = split.objects.copy(), split.corners(split.objects)
    low, high = np.hsplit(frames[objects["image"]], 2)
    seen = boxes.clip(np.tile(low, 2), np.tile(high, 2))
    is_cut_off = (np.abs(seen - boxes) > 1e-6).any(1)
    objects["crowd"] |= is_cut_off
    objects["area"][is_cut_off] = np.nan
    objects["bbox"][is_cut_off] = np.hstack([seen[:, :2], seen[:, 2:] - seen[:, :2]])[is_cut_off]
    objects["bbox"][:, :2] -= low
    objects = objects[(seen[:, 2:] > seen[:, :2]).all(1)]

    shapes = _cropped_masks(split, objects[objects["has_mask"]], frames)
    objects["has_mask"] &= np.isfinite(shapes.extents()[objects["row"], 0])
    if keypoints := split.keypoints:
        points, rows = keypoints.points.copy(), objects["row"]
        points[rows, :, :2] -= frames[objects["image"], None, :2] * (points[rows, :, 2:] > 0)
        keypoints = keypoints._replace(points=points)
    split = dataclasses.replace(split, names=string_array(names), paths=string_array(paths))
    return dataclasses.replace(
        split, sizes=sizes, objects=objects, shapes=shapes, keypoints=keypoints
    )


def _cropped_masks(split: Split, objects: np.ndarray, frames: np.ndarray) -> Segmentations:
    """Return the masks of `objects`, in their own rows, inside their images' `frames` [N, 4]."""
    builder = SegmentationsBuilder()
    images = dict(zip(objects["row"].tolist(), objects["image"].tolist(), strict=True))
    for row in range(len(split.shapes.rle_sizes)):
        mask = None
        if (image := images.get(row)) is not None:
            mask = _crop(split.shapes.segmentation(row, *split.size_of(image)), frames[image])
        builder.add(mask, lambda kind: None)  # it has been checked
    return builder.finish()


def _crop(mask: Any, window: np.ndarray) -> Any:
    """Return the part of a COCO polygon or RLE inside `window`, in that window's pixels."""
    corner, extent = window[:2], window[2:] - window[:2]
    if isinstance(mask, list):
        rings = (np.reshape(ring, (-1, 2)) - corner for ring in mask)
        frame = np.concatenate([[0, 0], extent])
        cut = (r if ((r >= 0) & (r <= extent)).all() else clip_ring(r, frame) for r in rings)
        return [ring.ravel().tolist() for ring in cut if len(ring) > 2]
    boxes = run_rectangles(decode_rle(mask["counts"]), mask["size"][0]) - np.tile(corner, 2)
    boxes = boxes.clip(0, np.tile(extent, 2))
    x1, y1, x2, y2 = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)].T
    if len(x1) == 0:
        return None
    (width, height), counts = extent.tolist(), x2 - x1
    tops = ((x1 - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())) * height
    runs = MaskRuns(tops + y1.repeat(counts), tops + y2.repeat(counts))
    return MaskRuns.union([runs]).to_rle(height, width)
