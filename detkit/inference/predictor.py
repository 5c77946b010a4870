"""Prediction from Python, with no config files and no Hydra."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from detkit.config import schema
from detkit.errors import InputError
from detkit.images.arrays import ImageLike, _from_array
from detkit.images.decoding import read_image
from detkit.images.levels import to_rgb
from detkit.inference.loading import load_runner
from detkit.inference.results import Prediction, make_prediction
from detkit.inference.runners import ModelRunner, with_tiles
from detkit.ops.checks import check_corners, check_shape
from detkit.utils.console import start_logging


class Predictor:
    """A trained model, ready for images.

    Args:
        checkpoint: A checkpoint file, or the folder of a run.
        score_threshold: Only detections that score above this are returned.
        device: `cpu`, `cuda` and so on; `auto` takes a GPU if there is one.
        tile_size: Predict on overlapping tiles of this side. By default the checkpoint decides.
        settings: Config keys to change, such as `{"model.detections.limit": 300}`.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        score_threshold: float = 0.5,
        *,
        device: str | torch.device = "auto",
        tile_size: int | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        start_logging()
        overrides = {"device": str(device), "predict.score_threshold": score_threshold}
        if tile_size is not None:
            overrides["predict.tile_size"] = tile_size
        for key, value in schema.flatten(settings or {}).items():
            schema.check_key(key, "Predictor")
            overrides[key] = value
        loaded = load_runner(os.fspath(checkpoint), overrides, follow_display_threshold=True)
        self._runner, self._settings = loaded.runner, loaded.settings
        self.classes = loaded.classes
        """The class table: `labels` index it, and each row has an `id` and a `name`."""
        head = loaded.settings.model.keypoint_head
        self.keypoint_names = head.points if head.enabled else []
        """The names of the points in a prediction's `keypoints`."""

    @overload
    def __call__(self, images: ImageLike) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, images: Iterable[ImageLike]) -> list[Prediction]: ...
    def __call__(self, images: Any) -> Prediction | list[Prediction]:
        """Detects objects in one image, or in each of several.

        An image is a path, a PIL image, an RGB array [H, W, 3] or a tensor [3, H, W]. Grey and
        alpha work too, and floats run from 0 to 1. Four dimensions make a batch.
        """
        is_single = isinstance(images, str | bytes | os.PathLike) or not isinstance(
            images, Iterable
        )
        if is_single or getattr(images, "ndim", 4) != 4:
            return self._predict(self._as_image(images))
        return [self._predict(self._as_image(image)) for image in images]

    def region_features(self, image: ImageLike, boxes: Any = None) -> Tensor:
        """[N, C]: the box head's last hidden layer for each of `boxes` [N, 4].

        Boxes are x1, y1, x2, y2 in the image's pixels. Without them, the rows are those of the
        image's detections.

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

    def _predict(self, image: Image.Image) -> Prediction:
        found = with_tiles(self._runner, self._settings)(image)
        prediction = make_prediction(found, self.classes, (image.height, image.width))
        return prediction.above(self._settings.predict.score_threshold)

    def _as_image(self, image: ImageLike) -> Image.Image:
        white_level = self._settings.preprocess.white_level
        if isinstance(image, str | os.PathLike):
            return read_image(Path(image).expanduser(), white_level)
        if isinstance(image, Image.Image):
            return to_rgb(ImageOps.exif_transpose(image), white_level)
        if not isinstance(image, np.ndarray | Tensor):
            kind = type(image).__name__
            raise InputError(f"An image is a path, a PIL image, an array or a tensor, not {kind}.")
        return to_rgb(_from_array(image, white_level), white_level)
