"""Prediction from Python, with no config files and no Hydra."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from detkit.config import schema
from detkit.errors import InputError
from detkit.images.arrays import ImageLike, as_image, snapshot
from detkit.images.origin import Origin
from detkit.images.video import is_video
from detkit.inference.loading import load_runner
from detkit.inference.results import Prediction, Provenance
from detkit.inference.runners import ModelRunner
from detkit.inference.sources import Frame, Source, find_files, frames_of, make_sources
from detkit.inference.streaming import count_threads, predict_frames
from detkit.ops.checks import check_corners, check_shape
from detkit.utils.console import default_logging


class Predictor:
    """Loads a trained model and runs it on images.

    Args:
        checkpoint: A checkpoint or ONNX file, a run's folder, or the name of published weights.
        score_threshold: Only detections that score above this are returned.
        device: `cpu`, `cuda` and so on; `auto` uses a GPU if there is one.
        tile_size: Predict on overlapping tiles of this side. By default the checkpoint decides.
        settings: Config keys to change, such as `{"model.detections.limit": 300}`. A model with
            custom modules needs their keys here, as a checkpoint alone imports no code.

    Attributes:
        classes: The class table, which `labels` index. Each row has an `id` and a `name`.
        keypoint_names: The names of the points in a prediction's `keypoints`.

    Raises:
        InputError: The file or a setting is invalid; the message says which.
    """

    @default_logging()
    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        score_threshold: float = 0.5,
        *,
        device: str | torch.device = "auto",
        tile_size: int | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        overrides = {"device": str(device), "predict.score_threshold": score_threshold}
        if tile_size is not None:
            overrides["predict.tile_size"] = tile_size
        if "config" in (settings or {}):
            raise InputError("Predictor reads no config file. Give its keys in `settings`.")
        for key, value in schema.flatten(settings or {}).items():
            schema.check_key(key, "Predictor")
            overrides[key] = value
        loaded = load_runner(os.fspath(checkpoint), overrides, is_for_users=True)
        self._runner, self._settings = loaded.runner, loaded.settings
        self._model = loaded
        self.classes = loaded.classes
        head = loaded.settings.model.keypoint_head
        self.keypoint_names = head.points if head.enabled else []

    @overload
    def __call__(self, images: ImageLike) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, images: Iterable[ImageLike]) -> list[Prediction]: ...
    @default_logging()
    def __call__(self, images: Any) -> Prediction | list[Prediction]:
        """Detect objects in one image, or in each of several.

        Args:
            images: A path, an open file or its bytes, a PIL image, an RGB array [H, W, 3] or a
                tensor [3, H, W]; or an iterable of those, or a 4-D array. Greyscale and RGBA work
                too, and floats range from 0 to 1. A model with `preprocess.levels` takes the raw
                values of as many bands as its training images had.

        Returns:
            A `Prediction`, or for several images a list of them.
        """
        if isinstance(images, str | os.PathLike) and is_video(Path(images)):
            raise InputError(f"{images} is a video. Loop over `predictor.stream(path)`.")
        is_single = _is_single(images)
        frames = _as_frames([images] if is_single else images, Source("image", Path(), (), 0))
        found = list(self._predict(frames, threads=0))
        return found[0] if is_single else found

    def stream(self, source: ImageLike | Iterable[ImageLike]) -> Iterator[Prediction]:
        """Detect objects in one image after another, in constant memory.

        With `settings={"predict.track": True}`, each prediction has `tracks`.

        Args:
            source: A video, a TIFF stack, a folder or a glob pattern; or an iterable of images. An
                iterator, such as a camera's, is not read ahead unless `predict.batch_size` is set.

        Yields:
            A `Prediction` for each image or frame.

        Raises:
            InputError: An image cannot be read. All before it have been yielded.
        """
        threads, is_live = count_threads(self._model), False
        with default_logging():
            if isinstance(source, str | os.PathLike):
                sources = make_sources(find_files(os.fspath(source))[1], self._settings)
                frames: Iterator[Frame] = itertools.chain.from_iterable(map(frames_of, sources))
            else:
                images: Any = [source] if _is_single(source) else source
                is_live = not (isinstance(images, Sequence) or hasattr(images, "ndim"))
                frames = _as_frames(images, Source("folder", Path(), (), 0))
        predictions = self._predict(frames, 0 if is_live else threads, is_live)
        while True:
            with default_logging():  # and not while the caller's code runs
                found = next(predictions, None)
            if found is None:
                return
            yield found

    @default_logging()
    def region_features(self, image: ImageLike, boxes: Any = None) -> Tensor:
        """Compute an embedding of each region: the box head's last hidden layer.

        Args:
            image: One image, of any type that calling the predictor accepts.
            boxes: [N, 4], as x1, y1, x2, y2 in the image's pixels. By default its detections.

        Returns:
            [N, C], on the CPU.

        Raises:
            ValueError: `boxes` has another shape, or a row has a corner that is not finite.
        """
        if not isinstance(self._runner, ModelRunner):
            raise InputError("An exported model has no region features. Use its checkpoint.")
        image = snapshot(image)  # a pipe can be read only once
        picture = as_image(image, self._settings.preprocess)
        if boxes is None:
            boxes = self(image).boxes
        boxes = torch.as_tensor(boxes, dtype=torch.float32, device="cpu")
        boxes = boxes.reshape(0, 4) if boxes.shape == (0,) else boxes
        check_shape(boxes, 4, "boxes")
        check_corners(boxes, "boxes")
        return self._runner.region_features(picture, boxes)

    def _predict(
        self, frames: Iterable[Frame], threads: int, is_live: bool = False
    ) -> Iterator[Prediction]:
        notices = self._runner.notices
        for frame, _, found, error, *_ in predict_frames(self._model, frames, threads, is_live):
            if found is None:
                raise error or AssertionError
            notices.report(growth=10)  # and not for each frame of a video
            name = str(frame.path) if frame.path.name else None
            context = Provenance(self._settings, self.classes, notices, Origin(frame.content), name)
            yield dataclasses.replace(found, _provenance=context)


def _is_single(images: Any) -> bool:
    is_file = isinstance(images, str | bytes | os.PathLike) or hasattr(images, "read")
    return is_file or not isinstance(images, Iterable) or getattr(images, "ndim", 4) != 4


def _as_frames(images: Iterable[ImageLike], source: Source) -> Iterator[Frame]:
    """Yield `images` as frames of `source`: as copies, since a caller may reuse its buffer."""
    for position, image in enumerate(images):
        path = Path(image) if isinstance(image, str | os.PathLike) else Path()
        yield Frame(source, position, path, image if path.name else snapshot(image))
