"""Prediction from Python, with no config files and no Hydra."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from detkit import schema
from detkit.console import start_logging
from detkit.detector import ModelDetector, load_detector, with_tiles
from detkit.errors import InputError
from detkit.ops.checks import check_corners, check_shape
from detkit.prediction import Prediction, make_prediction
from detkit.preprocess import read_image, to_bytes, to_rgb

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor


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
        wanted = {"device": str(device), "predict.score_threshold": score_threshold}
        if tile_size is not None:
            wanted["predict.tile_size"] = tile_size
        for key, value in schema.flatten(settings or {}).items():
            schema.check_key(key, "Predictor")
            wanted[key] = value
        loaded = load_detector(os.fspath(checkpoint), wanted, follow_display_threshold=True)
        self._detector, self._settings = loaded.detector, loaded.settings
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
        if not isinstance(self._detector, ModelDetector):
            raise InputError("An exported model has no region features. Use its checkpoint.")
        picture = self._as_image(image)
        if boxes is None:
            boxes = self._predict(picture).boxes
        boxes = torch.as_tensor(boxes, dtype=torch.float32, device="cpu")
        boxes = boxes.reshape(0, 4) if boxes.shape == (0,) else boxes
        check_shape(boxes, 4, "boxes")
        check_corners(boxes, "boxes")
        return self._detector.region_features(picture, boxes)

    def _predict(self, image: Image.Image) -> Prediction:
        found = with_tiles(self._detector, self._settings)(image)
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


def _from_array(image: np.ndarray | Tensor, white_level: float | None) -> Image.Image:
    if isinstance(image, Tensor):
        pixels = (image.float() if image.is_floating_point() else image).detach().cpu().numpy()
    else:
        pixels = image
    pixels = pixels[:, :, None] if pixels.ndim == 2 else pixels
    # Where both ends could be the channels, each kind is taken to follow its custom.
    axes = (0, 2) if isinstance(image, Tensor) and image.ndim == 3 else (2, 0)
    axis = next(
        (axis for axis in axes if pixels.ndim == 3 and pixels.shape[axis] in (1, 3, 4)), None
    )
    if axis is None or pixels.size == 0 or pixels.dtype.kind not in "biuf":
        raise InputError(
            f"An image is [H, W], [H, W, C] or [C, H, W] numbers with 1, 3 or 4 channels, not "
            f"{image.dtype} {list(image.shape)}."
        )
    pixels = np.moveaxis(pixels, axis, 2)
    pixels = pixels if pixels.dtype == np.uint8 else to_bytes(pixels, white_level)
    return Image.fromarray(
        np.ascontiguousarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    )
