"""Parses the lines of YOLO's label files: a class index, and then a box, a polygon or a pose."""

import array
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from detkit.data.checks.problems import Problems, declare
from detkit.data.formats.json_file import as_number
from detkit.data.formats.yolo_description import Pose
from detkit.errors import InputError
from detkit.utils.console import track
from detkit.utils.files import decode_text, read_bytes

MAX_LABEL_BYTES = 256 << 20
MAX_CLASSES = 100_000
_USUAL_BYTES = 1 << 16
_MAX_FRACTION = 2  # a box may reach past the edge, but this far out it is in pixels

_DAMAGED = declare("line_damaged", "warning", "lines are not YOLO's labels; dropped")
_COMMAS = declare("decimal_commas", "repair", "lines have decimal commas; read as points")
_SURPLUS = declare("number_unread", "warning", "lines end in a score or a track's id; not read")
_POSE_GUESSED = declare(
    "pose_guessed", "warning", "lines look like poses, but there is no kpt_shape; read as poses"
)


class Lines:
    """The valid lines of a split's label files.

    Args:
        files: Each image's label file, or "".
        names: The class names by index, if they are known.
        split: What stands for the split in `problems`.

    Raises:
        InputError: A file is not text, or most lines are damaged.
    """

    def __init__(
        self, files: Sequence[str], names: Mapping[int, str] | None, split: Path, problems: Problems
    ) -> None:
        self._classes = frozenset(range(MAX_CLASSES) if names is None else names)
        self._split, self._problems = split, problems
        self._rows: list[tuple[int, str, array.array[float]]] = []  # image id, place and numbers
        self._damaged: list[str] = []
        for image, file in enumerate(track(files, "Reading labels"), 1):
            if file:
                self._parse(file, image)
        if len(self._damaged) > len(self._rows):
            raise InputError(
                f"{split}: {len(self._damaged):,} lines, over half, are not YOLO's labels: "
                f"{self._damaged[0]}. A line is a class index from 0, and then x, y, width and "
                "height or a polygon, as fractions of the image."
            )
        problems.add(split, _DAMAGED, self._damaged, len(self._damaged))

    def _parse(self, file: str, image: int) -> None:
        name = file.rpartition(os.sep)[2]
        for number, line in enumerate(_read(file).splitlines(), 1):
            if not (fields := line.split()):
                continue
            where = f"{name}, line {number}"
            try:
                values = array.array("d", map(float, fields))
            except ValueError:
                if not (fields := line.partition("#")[0].split()):
                    continue
                values = array.array("d", [as_number(text.replace(",", ".")) for text in fields])
                if "," in "".join(fields) and math.isfinite(sum(values)):
                    self._problems.add(self._split, _COMMAS, [where])
            if fault := self._fault(values, fields):
                self._damaged.append(f"{where}: {fault}")
            else:
                self._rows.append((image, where, values))

    def _fault(self, values: "array.array[float]", fields: list[str]) -> str:
        """Say what is wrong with a line, if anything is."""
        if not math.isfinite(sum(values)):
            text = max(zip(values, fields, strict=True), key=lambda own: not math.isfinite(own[0]))
            return f"{text[1]!r:.40} is not a number"
        if len(values) < 5:
            return f"it has {len(values)} numbers, and a box has 5"
        if values[0] not in self._classes:
            return f"{fields[0]:.40} is not the index of one of the {len(self._classes):,} classes"
        if (largest := max(values[1:5])) > _MAX_FRACTION:
            return f"{largest:g} is not a fraction of the image"
        return ""

    def classes(self) -> list[int]:
        """Return the class indices that occur."""
        return sorted({int(values[0]) for _, _, values in self._rows})

    def guess_pose(self) -> Pose | None:
        """Recognise poses by their visibilities, where a polygon would have coordinates."""
        lengths = {len(values) for _, _, values in self._rows} - {5}
        points, rest = divmod(min(lengths, default=5) - 5, 3)
        if len(lengths) != 1 or rest:
            return None
        flags = {flag for _, _, values in self._rows for flag in values[7::3]}
        if not (flags <= {0, 1, 2} and (2 in flags or (points > 1 and len(self._rows) > 2))):
            return None
        places = (where for _, where, _ in self._rows)
        self._problems.add(self._split, _POSE_GUESSED, places, len(self._rows))
        return Pose(points, 3)

    def annotations(self, pose: Pose | None) -> Iterator[dict[str, Any]]:
        """Yield each line as a COCO annotation, with its place as the id."""
        full = 5 + pose.points * pose.values if pose else 0
        for image, where, values in self._rows:
            label, *numbers = values
            entry = {"id": where, "image_id": image, "category_id": int(label) + 1, "iscrowd": 0}
            if len(values) == full + 1 if pose else len(values) % 2 == 0:
                self._problems.add(self._split, _SURPLUS, [where])
                numbers.pop()
            if pose or len(numbers) == 4:
                x, y, width, height = numbers[:4]
                entry["bbox"] = [x - width / 2, y - height / 2, width, height]
            else:
                entry["segmentation"] = [numbers]
            if pose and len(numbers) + 1 == full:
                entry["keypoints"] = _keypoints(numbers[4:], pose)
            elif pose and len(numbers) > 4:
                self._problems.add(self._split, "keypoints_invalid", [where])
            yield entry


def _keypoints(numbers: list[float], pose: Pose) -> list[float]:
    """Return COCO's x, y and v. Without a v, a point at 0, 0 or before it is not labelled."""
    if pose.values == 3:
        return numbers
    pairs = zip(numbers[0::2], numbers[1::2], strict=True)
    return [own for x, y in pairs for own in (x, y, 2 * (min(x, y) >= 0 and x + y > 0))]


def _read(file: str) -> str:
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (pathlib is slow)
            data = stream.read(_USUAL_BYTES)
            if not stream.read(1):
                return decode_text(data, file)
    except OSError:
        pass  # `read_bytes` explains it
    return decode_text(read_bytes(Path(file), MAX_LABEL_BYTES), file)
