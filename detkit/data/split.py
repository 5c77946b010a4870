"""One split of a data set, in flat arrays: forked workers read them without copying pages."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detkit.data.attributes import Column
from detkit.data.masks import Segmentations, area_of
from detkit.images.orientation import StoredSize
from detkit.structures import Category

OBJECT = np.dtype(
    [
        ("image", np.int32),
        ("label", np.int32),
        ("bbox", np.float64, 4),  # x, y, width and height, as the file has them: not clipped
        ("area", np.float64),  # NaN if the file has none
        ("crowd", bool),
        ("has_mask", bool),
        ("row", np.int32),  # the index among the file's annotations, and so in `Segmentations`
    ]
)


def string_array(values: Sequence[str]) -> np.ndarray:
    """Return `values` as a NumPy array of variable-length strings."""
    return np.array(values, np.dtypes.StringDType())


class Keypoints(NamedTuple):
    """A split's keypoint names, skeleton and labels."""

    names: list[str]  # [K]: those of all classes together
    points: np.ndarray  # [A, K, 3], by an object's `row`: x, y and v as written, or zeros
    edges: list[list[str]]
    by_class: dict[str, list[str]]  # the points that the file lists for each class
    file_order: list[int]  # the index in `names` of each of the file's own points, or -1
    sigmas: Sequence[float] = ()  # [K], set once the keypoints are remapped to a model's
    flip_pairs: list[list[str]] | None = None  # the points that swap in a flip, if the data says

    @property
    def edge_indices(self) -> list[tuple[int, int]]:
        """The skeleton's edges, as pairs of indices into `names`."""
        return [(self.names.index(first), self.names.index(last)) for first, last in self.edges]


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """The N images and M objects of one split, with their masks, keypoints and attributes."""

    file: Path
    classes: list[Category]
    ids: np.ndarray  # text [N]: each image's id as JSON, so that results can name it as written
    names: np.ndarray  # text [N]: file names, as written
    aliases: np.ndarray  # text [N]: a second name to look for, or ""
    paths: np.ndarray  # text [N]: where each image was found, or ""
    sizes: np.ndarray  # int64 [N, 2]: the height and width that labels refer to; 0 if unknown
    objects: np.ndarray  # OBJECT [M], in the order of the images
    shapes: Segmentations
    image_folder: str  # where `predict` found the images, if it wrote this file
    keypoints: Keypoints | None = None  # read only for a model that needs them
    attributes: Mapping[str, Column] = dataclasses.field(default_factory=dict)  # also optional
    # Text [A] by `row`: each annotation's id in a COCO file, as JSON. Read with the attributes.
    annotation_ids: np.ndarray | None = None
    attribute_targets: np.ndarray | None = None  # float32 [A, T] by `row`, as `Targets` holds them
    # For a file that is listed under several image ids: each further id, and the one in `ids`.
    merged_ids: Mapping[Any, Any] = dataclasses.field(default_factory=dict)
    ignores_exif: bool = False  # whether all labels refer to the stored pixels
    format: str = "coco"  # as `data.format`; "coco+yolo" for a split that is joined from both
    has_class_ids: bool = True  # false if detkit numbered the classes, as it found them
    parts: tuple[Path, ...] = ()  # the label files of a joined split

    def __len__(self) -> int:
        return len(self.names)

    @property
    def files(self) -> tuple[Path, ...]:
        """The files or folders that the labels were read from."""
        return self.parts or (self.file,)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.searchsorted(self.objects["image"], np.arange(len(self) + 1))

    def indices_of(self, image: int) -> np.ndarray:
        """Return the indices of an image's `objects`, crowds included."""
        return np.arange(self._starts[image], self._starts[image + 1])

    def objects_of(self, image: int) -> np.ndarray:
        """Return an image's rows of `objects`, crowds included."""
        return self.objects[self._starts[image] : self._starts[image + 1]]

    def size_of(self, image: int) -> tuple[int, int]:
        """Return an image's height and width, or zeros if they are unknown."""
        size = int(self.sizes[image, 0]), int(self.sizes[image, 1])
        return StoredSize(size) if self.ignores_exif else size

    def frame_of(self, image: int) -> tuple[int, int]:
        """Return an image's size or, if that is unknown, a size that contains its labels."""
        if all(size := self.size_of(image)):
            return size
        corners = self.corners(self.objects_of(image))
        height, width = (corners[:, axis].max(initial=100) for axis in (3, 2))
        return int(min(1.1 * height, 1 << 15)), int(min(1.1 * width, 1 << 15))

    def id_of(self, image: int) -> int | str:
        """Return an image's id as the annotation file has it."""
        return json.loads(self.ids[image])

    def annotation_id(self, row: int) -> int | str | None:
        """Return an annotation's id as its COCO file has it, or else None."""
        return None if self.annotation_ids is None else json.loads(self.annotation_ids[row])

    @property
    def non_crowd(self) -> np.ndarray:
        """The objects that are not crowds."""
        return self.objects[~self.objects["crowd"]]

    @property
    def has_masks(self) -> bool:
        """Whether any non-crowd object has a mask."""
        return bool((self.objects["has_mask"] & ~self.objects["crowd"]).any())

    def with_keypoints(self) -> np.ndarray:
        """Return the non-crowd objects that have a labelled keypoint."""
        objects = self.non_crowd
        if self.keypoints is None:
            return objects[:0]
        return objects[self.keypoints.points[objects["row"], :, 2].any(1)]

    def objects_per_image(self) -> np.ndarray:
        """Return the number of non-crowd objects in each image, as [N]."""
        return np.bincount(self.non_crowd["image"], minlength=len(self))

    def fractions_in_crop(self, side: int) -> np.ndarray:
        """Estimate the fraction of each image's objects that one square crop contains, as [N]."""
        return np.minimum(4 * side**2 / self.sizes.prod(1), 1)  # objects cluster

    def objects_per_class(self) -> np.ndarray:
        """Return the number of non-crowd objects of each class."""
        return np.bincount(self.non_crowd["label"], minlength=len(self.classes))

    def classes_in_images(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels and images of all distinct (class, image) pairs, sorted by label."""
        objects = self.non_crowd
        return np.divmod(
            np.unique(objects["label"] * np.int64(len(self)) + objects["image"]), len(self)
        )

    def corners(self, objects: np.ndarray) -> np.ndarray:
        """Return the XYXY boxes [M, 4] of `objects`, clipped to the image if its size is known."""
        start, sizes = objects["bbox"][:, :2], self.sizes[objects["image"]]
        limits = np.tile(np.where(sizes > 0, sizes, np.inf)[:, ::-1], 2)
        return np.hstack([start, start + objects["bbox"][:, 2:]]).clip(0, limits)

    def subset(self, keep: np.ndarray) -> "Split":
        """Return a split of the images that the boolean mask `keep` [N] selects."""
        objects = self.objects[keep[self.objects["image"]]]
        objects["image"] = (np.cumsum(keep) - 1)[objects["image"]]
        by_image = ("ids", "names", "aliases", "paths", "sizes")
        picked = {name: getattr(self, name)[keep] for name in by_image}
        return dataclasses.replace(self, objects=objects, **picked)

    def to_coco(self) -> dict[str, Any]:
        """Return the repaired ground truth in COCO format, for evaluation. All ids count from 1."""
        annotations = []
        sizes = [self.frame_of(image) for image in range(len(self))]
        columns = zip(*(self.objects[name].tolist() for name in OBJECT.names or ()), strict=True)
        for number, (image, label, bbox, area, crowd, has_mask, row) in enumerate(columns, 1):
            entry = {"id": number, "image_id": image + 1, "category_id": label + 1}
            entry |= {"bbox": bbox, "area": area, "iscrowd": int(crowd)}
            if has_mask:
                entry["segmentation"] = self.shapes.segmentation(row, *sizes[image])
            if np.isnan(area):
                entry["area"] = area_of(bbox, entry.get("segmentation"), sizes[image])
            if self.keypoints:
                points = self.keypoints.points[row]
                entry["keypoints"] = points.ravel().tolist()
                entry["num_keypoints"] = int(np.count_nonzero(points[:, 2]))
            annotations.append(entry)
        return {
            "images": [{"id": n, "height": h, "width": w} for n, (h, w) in enumerate(sizes, 1)],
            "categories": [{"id": n, "name": c.name} for n, c in enumerate(self.classes, 1)],
            "annotations": annotations,
            **({"sigmas": list(self.keypoints.sigmas)} if self.keypoints else {}),
        }
