"""The problems found in a data set, counted by kind, with what detkit does about each."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from detkit.errors import InputError

log = logging.getLogger(__name__)

_MAX_EXAMPLES = 20

# Each kind's severity and message. A repair loses nothing. A warning drops something, or rests on
# a guess. An error stops a run.
KINDS = {
    "ids_renumbered": ("repair", "annotations have a missing, duplicate or zero id; renumbered"),
    "numbers_as_text": ("repair", "entries hold numbers as text; read as numbers"),
    "image_id_missing": ("repair", "images have no id; they are numbered by position"),
    "image_listed_twice": ("repair", "images are listed twice; read once"),
    "size_missing": ("repair", "images have no size; taken from the image or its masks"),
    "area_missing": ("repair", "annotations have no area; computed"),
    "iscrowd_missing": ("repair", "annotations have no iscrowd; read as ordinary objects"),
    "all_crowds": ("repair", "masks are flagged as crowds, as some tools do; read as objects"),
    "polygon_layout": ("repair", "polygons are not lists of x, y, x, y rings; rearranged"),
    "keypoints_layout": ("repair", "keypoints are not lists of x, y, v numbers; rearranged"),
    "box_from_keypoints": ("repair", "objects have no usable box; taken from the keypoints"),
    "box_from_mask": ("repair", "objects have no usable box; taken from the mask"),
    "box_inverted": ("repair", "boxes have a negative width or height; corners swapped"),
    "box_past_edge": ("repair", "boxes reach past the image's edge; clipped for training"),
    "category_repeated": ("repair", "categories duplicate an earlier name; merged with it"),
    "category_placeholder": ("repair", "categories are unused parents or backgrounds; dropped"),
    "category_respelt": ("repair", "class names differ in case or spacing only; matched"),
    "path_repaired": ("repair", "images are not at their listed path; found by search"),
    "category_ids_replaced": ("repair", "categories have a word as their id; numbered"),
    "category_missing": ("repair", "annotations name no category; read as the only class"),
    "keypoints_unnamed": ("repair", "classes do not name their keypoints; numbered"),
    "skeleton_from_zero": ("repair", "skeletons count their points from 0; read that way"),
    "keypoints_attached": ("repair", "annotations hold keypoints alone; given to their object"),
    "keypoints_unread": ("repair", "annotations hold keypoints alone; not read as objects"),
    "image_ids_merged": ("warning", "image ids repeat an earlier file name; merged with it"),
    "object_merged": ("warning", "objects repeat one under another id of their image; dropped"),
    "image_shared": ("warning", "listed images differ, but share a file; each has its own labels"),
    "image_copies": ("warning", "images are copies of another; they are held out together"),
    "images_of_other_split": (
        "warning",
        "images have the names of another split's, but no file of their own; counted as missing",
    ),
    "exif_ignored": (
        "warning",
        "photos seem to be labelled without their EXIF rotation; not rotated. If the labels miss "
        "their objects in the report of check_data, set data.exif_rotation=apply",
    ),
    "exif_applied": (
        "warning",
        "photos list their stored size, but seem to be labelled upright; rotated. If the labels "
        "miss their objects in the report of check_data, set data.exif_rotation=ignore",
    ),
    "polygons_stretched": ("warning", "polygons of upright photos fit the stored size; rescaled"),
    "polygons_as_fractions": ("warning", "polygons are fractions of the image; scaled to pixels"),
    "format_outlier": ("warning", "entries differ from the file's usual format; read as written"),
    "crowd_outlier": ("warning", "annotations differ in how the file flags crowds; flag kept"),
    "ignore_unread": ("warning", "annotations have 'ignore' set; read as objects, as in COCO"),
    "category_stray": ("warning", "categories look like placeholders, but have an object; kept"),
    "category_by_id": ("warning", "classes have no name in the model; matched by id"),
    "keypoints_by_position": ("warning", "keypoints are unnamed on one side; matched by position"),
    "keypoints_unlearnt": (
        "warning",
        "classes have keypoints, which are learnt only with model.keypoint_head.enabled=true",
    ),
    "keypoints_unattached": ("warning", "annotations hold keypoints that fit no object; dropped"),
    "keypoints_ambiguous": ("warning", "sets of keypoints fit several objects; given to one"),
    "skeleton_invalid": ("warning", "skeleton edges do not join two listed points; dropped"),
    "nothing_to_score": ("warning", "validation images have no usable object, so there is no AP"),
    "task_unscored": ("warning", "validation images lack labels that training has; no AP for them"),
    "held_out_missing": ("warning", "images that training held out are gone; the rest are scored"),
    "results_by_name": ("repair", "results name their image by its file, not its id; matched"),
    "results_by_stem": ("warning", "results fit only if image_id is the file's name; read so"),
    "results_by_index": ("warning", "results fit only if category_id is a position; read so"),
    "results_shifted": ("warning", "results fit better if category_id is a position; read as ids"),
    "results_inverted": ("warning", "results have a negative width or height; they match nothing"),
    "results_maskless": ("warning", "results have no mask while others do; not in the mask AP"),
    "results_unlisted": ("warning", "results are of images or classes without labels; not scored"),
    "results_unread": ("warning", "results hold keypoints that the labels lack; not scored"),
    "results_far_off": (
        "warning",
        "of the best results hardly ever meet an object. Unless the model is that poor, check "
        "their image_id, and that bbox is x, y, width, height in pixels of the original image",
    ),
    "boxes_as_centres": ("warning", "boxes fit only as centre, width and height; read that way"),
    "boxes_as_yx": ("warning", "boxes fit only as y1, x1, y2, x2; read that way"),
    "category_unnamed": ("warning", "categories are not listed or have no name; named by detkit"),
    "category_unused": ("warning", "classes have no training objects, so they cannot be learnt"),
    "boxes_as_corners": ("warning", "boxes fit only as x1, y1, x2, y2; read that way"),
    "boxes_as_fractions": ("warning", "boxes are fractions of the image; scaled to pixels"),
    "box_mask_mismatch": ("warning", "boxes do not fit their polygon; the box is used"),
    "box_unusable": ("warning", "annotations have neither a usable box nor a mask; dropped"),
    "box_outside": ("warning", "boxes lie wholly outside their image; dropped"),
    "image_unknown": ("warning", "annotations refer to an unknown image; dropped"),
    "category_unknown": ("warning", "annotations refer to an unknown category; dropped"),
    "object_repeated": ("warning", "objects duplicate another's class and box; both are kept"),
    "ring_short": ("warning", "polygon rings have under three points; dropped"),
    "ring_odd": ("warning", "polygon rings hold an odd count of numbers; the last is dropped"),
    "mask_invalid": (
        "warning",
        "masks are damaged, of another size, or too large to draw; the box alone is used",
    ),
    "mask_missing": ("warning", "objects have no mask while others do; the box alone is used"),
    "keypoints_invalid": ("warning", "objects have damaged or miscounted keypoints; dropped"),
    "keypoints_outside": ("warning", "objects have keypoints outside their box; not learnt"),
    "keypoints_as_fractions": ("warning", "objects have keypoints as fractions; scaled to pixels"),
    "attribute_invalid": ("warning", "objects have attributes that are not plain values; not read"),
    "attribute_unknown": ("warning", "attribute values do not fit model.attributes; not learnt"),
    "size_scaled": ("warning", "images are not of their listed size; the labels are scaled"),
    "size_wrong": ("warning", "images are not of their listed size; the labels fit the image"),
    "exif_unsure": (
        "warning",
        "images have an EXIF rotation that the labels may not follow; rotated. Look at the report "
        "of check_data, and set data.exif_rotation=apply or ignore",
    ),
    "image_skipped": ("warning", "images are missing or damaged; training skips them"),
    "images_absent": ("warning", "images were not found, so the labels alone were checked"),
    "file_unused": ("warning", "label files have no split in their name; not read"),
    "root_unvalidated": (
        "warning",
        "roots have no validation split while others do; all their images are for training",
    ),
    "many_crowds": ("warning", "annotations are crowds, which are neither learnt nor scored"),
    "box_rotated": ("warning", "boxes are rotated; the enclosing axis-aligned box is used"),
    "image_in_both": ("warning", "validation images are training images too, which inflates AP"),
    "image_unusable": (
        "error",
        "images are missing or damaged. Restore them, or remove them from the file",
    ),
    "class_unknown": ("error", "classes are not among the model's. Spell them as in training"),
    "keypoint_unknown": ("error", "keypoints are not among the model's. Spell them as in training"),
    "attribute_absent": ("error", "attributes in model.attributes are not in the labels"),
    "no_keypoints": ("error", "file has no keypoints. Set model.keypoint_head.enabled=false"),
    "no_objects": ("error", "file has no usable object to train on"),
}


def declare(kind: str, severity: str, message: str) -> str:
    """Add a kind of problem that only one format has, and return `kind`."""
    KINDS[kind] = severity, message
    return kind


@dataclasses.dataclass
class Problem:
    """All cases of one kind of problem in one file."""

    kind: str
    severity: str
    file: str
    message: str
    count: int = 0
    examples: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        shown = "; ".join(self.examples[:3]) + ("; ..." if self.count > 3 else "")
        return f"{self.file}: {self.count:,} {self.message}" + (
            f" ({shown})." if self.examples else "."
        )


class Problems:
    """Collects problems by file and kind."""

    def __init__(self) -> None:
        self._found: dict[tuple[Path, str], Problem] = {}

    def add(self, file: Path, kind: str, examples: Iterable[str], count: int = 1) -> None:
        """Record `count` cases of `kind`. `examples` is consumed only as far as it is needed."""
        if count == 0:
            return
        if (problem := self._found.get((file, kind))) is None:
            severity, message = KINDS[kind]
            problem = self._found[file, kind] = Problem(kind, severity, str(file), message)
        problem.count += int(count)
        room = range(_MAX_EXAMPLES - len(problem.examples))
        problem.examples += [text[:300] for _, text in zip(room, examples, strict=False)]

    def __iter__(self) -> Iterator[Problem]:
        """Iterate over the problems, most severe first."""
        order = ["error", "warning", "repair"]
        return iter(sorted(self._found.values(), key=lambda found: order.index(found.severity)))

    def announce(self, without: str = "") -> None:
        """Log the repairs and warnings, but for the kind `without`, and raise on any error."""
        for problem in (own for own in self if own.kind != without):
            if problem.severity == "repair":
                log.info("Repaired in %s", problem)
            elif problem.severity == "warning":
                log.warning("%s", problem)
        if errors := [str(problem) for problem in self if problem.severity == "error"]:
            raise InputError("\n".join(errors))
