"""Writes a whole data set into an output folder, laid out so that it is a `data.root` itself."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from detkit.config.schema import ConvertSettings
from detkit.data.checks.problems import Problems
from detkit.data.split import Split
from detkit.data.writers import images as files
from detkit.data.writers.coco import coco_content
from detkit.data.writers.labelme import UNUSED_CLASSES, labelme_content
from detkit.data.writers.records import Vocabulary, labelled_images
from detkit.data.writers.yolo import yolo_description, yolo_labels
from detkit.errors import InputError
from detkit.utils.console import track
from detkit.utils.files import write_json, write_text
from detkit.utils.outputs import OutputFolder

_IMAGES = {"coco": "images/{}", "yolo": "images/{}", "labelme": "{}"}  # the folder, by role
_LABELS = {
    "coco": "{role}.json",
    "yolo": "labels/{role}/{stem}.txt",
    "labelme": "{role}/{stem}.json",
}
_DESCRIPTION = "data.yaml"


class DataSetWriter:
    """Writes `splits`, by role. Making one raises if they cannot go into `output`."""

    def __init__(
        self, splits: Mapping[str, Split], output: OutputFolder, settings: ConvertSettings
    ) -> None:
        self._splits, self._output, self._format = splits, output, settings.format
        self._problems = problems = Problems()
        self._writers = [_SplitWriter(*own, output, settings, problems) for own in splits.items()]
        _refuse_own_input(list(splits.values()), output)
        names = [name for own in self._writers for name in own.targets()]
        output.check(names + [_DESCRIPTION] * (settings.format == "yolo"))

    def write(self, prefers_poses: bool = False) -> None:
        """Write the files, and announce what the format cannot hold.

        YOLO has masks or keypoints, and `prefers_poses` decides if the set has both.
        """
        train, splits = self._splits["train"], list(self._splits.values())
        vocabulary = Vocabulary.of(train, splits)
        is_pose = bool(vocabulary.points) and (prefers_poses or not train.has_masks)
        for writer in self._writers:
            writer.copy_images()
        for writer in self._writers:
            writer.write_labels(vocabulary, is_pose)
        if self._format == "yolo":
            with self._output.replacing(_DESCRIPTION) as path:
                write_text(path, yolo_description(self._splits, vocabulary, is_pose))
        if self._format == "labelme":
            used = set(np.concatenate([split.objects["label"] for split in splits]).tolist())
            unused = [own.name for label, own in enumerate(train.classes) if label not in used]
            self._problems.add(self._output.path, UNUSED_CLASSES, unused, len(unused))
        self._problems.announce()


def _refuse_own_input(splits: Sequence[Split], output: OutputFolder) -> None:
    """Raise if the data is an earlier result in `output`, which the new one would remove."""
    places = {file.resolve() for split in splits for file in split.files}
    places |= {Path(path).resolve() for split in splits for path in split.paths.tolist() if path}
    for file in map(Path.resolve, output.earlier_files()):
        if not places.isdisjoint([file, file.parent]):
            raise InputError(f"The results would replace {file}. Choose another output_dir.")


class _SplitWriter:
    """Writes one split's images and labels."""

    def __init__(
        self,
        role: str,
        split: Split,
        output: OutputFolder,
        settings: ConvertSettings,
        problems: Problems,
    ) -> None:
        if not split.sizes.all():
            name = split.names[split.sizes[:, 0].argmin()]
            raise InputError(
                f"{split.file} does not give the size of {name}, and the image was not found. "
                f"Set its folder with data.{role}.images=FOLDER."
            )
        self._role, self._split, self._output, self._format = role, split, output, settings.format
        self._report = functools.partial(problems.add, output.path)
        self._copied = np.flatnonzero(split.paths != "").tolist() if settings.copy_images else []
        self._resaved = [""] * len(split)
        for image in self._copied:
            self._resaved[image] = files.resaved_suffix(split, image)
        self._names = split.names.tolist()
        if self._copied or self._format != "coco":
            self._names, changed = files.flat_names(split, self._resaved)
            resaved = [name for name, own in zip(self._names, self._resaved, strict=True) if own]
            self._report(files.RENAMED, changed, len(changed))
            self._report(files.RESAVED, resaved, len(resaved))

    def _image_file(self, image: int) -> str:
        return f"{_IMAGES[self._format].format(self._role)}/{self._names[image]}"

    def _label_file(self, name: str) -> str:
        return _LABELS[self._format].format(role=self._role, stem=Path(name).stem)

    def targets(self) -> set[str]:
        """Return the files that will be written."""
        return {*map(self._image_file, self._copied), *map(self._label_file, self._names)}

    def copy_images(self) -> None:
        for image in track(self._copied, f"Copying the {self._role} images"):
            with self._output.replacing(self._image_file(image)) as path:
                files.copy_image(self._split, image, self._resaved[image], path)

    def write_labels(self, vocabulary: Vocabulary, is_pose: bool) -> None:
        images = labelled_images(self._split, self._names)
        if self._format == "coco":
            with self._output.replacing(self._label_file("")) as path:
                write_json(path, coco_content(images, vocabulary))
            return

        def report(kind: str, name: str) -> None:
            self._report(kind, [name])

        for name, image in zip(track(self._names, "Writing labels"), images, strict=True):
            with self._output.replacing(self._label_file(name)) as path:
                if self._format == "yolo":
                    write_text(path, yolo_labels(image, is_pose * len(vocabulary.points), report))
                else:
                    write_json(path, labelme_content(image, vocabulary, report), indent=2)
