"""Prediction from Python, with no config files and no Hydra."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, overload

import torch
from torch import Tensor

from detkit.config import schema
from detkit.errors import InputError
from detkit.images.arrays import ImageLike, as_image
from detkit.images.windowed import AnyImage
from detkit.inference.detecting import detect
from detkit.inference.loading import load_runner
from detkit.inference.results import Prediction
from detkit.inference.runners import ModelRunner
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
        loaded = load_runner(os.fspath(checkpoint), overrides, follow_display_threshold=True)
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
        is_file = isinstance(images, str | bytes | os.PathLike) or hasattr(images, "read")
        is_single = is_file or not isinstance(images, Iterable)
        if is_single or getattr(images, "ndim", 4) != 4:
            return self._predict(self._as_image(images))
        return [self._predict(self._as_image(image)) for image in images]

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
        picture = self._as_image(image)
        if boxes is None:
            boxes = self._predict(picture).boxes
        boxes = torch.as_tensor(boxes, dtype=torch.float32, device="cpu")
        boxes = boxes.reshape(0, 4) if boxes.shape == (0,) else boxes
        check_shape(boxes, 4, "boxes")
        check_corners(boxes, "boxes")
        return self._runner.region_features(picture, boxes)

    def _predict(self, image: AnyImage) -> Prediction:
        found = detect(self._model, image)
        self._runner.notices.report(growth=10)  # and not for each frame of a video
        return found

    def _as_image(self, image: ImageLike) -> AnyImage:
        return as_image(image, self._settings.preprocess)
