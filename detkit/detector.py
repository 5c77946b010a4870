"""Runs a model on one image: resizing on the way in, and the original's pixels on the way out."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor

from detkit import schema
from detkit.checkpoint.reading import read_checkpoint
from detkit.devices import choose_device
from detkit.models.rcnn import RCNN
from detkit.ops.boxes import clip_boxes, sides_above
from detkit.ops.masks import whole_pixel_frames
from detkit.preprocess import resize
from detkit.restore import prediction_settings, restore_model
from detkit.settings import Settings
from detkit.structures import Category, Images, Objects
from detkit.tiling import detect_in_tiles


class Detector(Protocol):
    def __call__(self, image: Image.Image, /) -> Objects:
        """All detections in an RGB image."""


class ModelDetector:
    """Takes images singly, because shared padding would make a result depend on its companions."""

    def __init__(self, model: RCNN, settings: Settings, device: torch.device) -> None:
        self._model, self._preprocess, self._device = model, settings.preprocess, device
        self._paste = settings.model.mask_head.paste

    def _prepare(self, image: Image.Image) -> tuple[Images, Tensor]:
        """A batch of one, and the factors [4] that take its boxes back to `image`."""
        pixels = resize(image, self._preprocess)
        height, width = pixels.shape[1:]
        sizes = torch.tensor([[height, width]], device=self._device)
        back = torch.tensor([image.width / width, image.height / height] * 2)
        return Images(pixels[None].to(self._device), sizes), back

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> Objects:
        images, back = self._prepare(image)
        found = self._model.predict(images)._asdict()
        valid = found.pop("valid")[0].cpu()
        objects = Objects(**{k: v[0].cpu() for k, v in found.items() if v is not None})
        size = torch.tensor([[image.height, image.width]])
        boxes = clip_boxes((objects.boxes * back)[None], size)[0]
        if objects.masks is not None and self._paste == "whole_pixels":
            frames = whole_pixel_frames(boxes, objects.masks.shape[-1])
            objects = objects._replace(mask_frames=frames)
        return objects._replace(boxes=boxes).select(valid & sides_above(boxes, 0))

    @torch.no_grad()
    def region_features(self, image: Image.Image, boxes: Tensor) -> Tensor:
        images, back = self._prepare(image)
        resized = (boxes / back)[None].to(self._device)
        return self._model.roi_heads.box.embed(self._model.features(images), resized).cpu()


def with_tiles(detector: Detector, settings: Settings) -> Detector:
    if (side := settings.predict.tile_size) is None:
        return detector
    overlap, nms_iou = settings.predict.tile_overlap, settings.model.detections.nms_iou

    def in_tile(tile: Image.Image) -> Objects:
        return detector(tile)._replace(mask_frames=None)  # pieces are joined by their boxes

    return lambda image: detect_in_tiles(in_tile, image, side, overlap, nms_iou)


class Loaded(NamedTuple):
    detector: Detector
    settings: Settings
    classes: list[Category]
    held_out: list[str] | None


def load_detector(
    name: str,
    wanted: Mapping[str, Any],
    sources: Mapping[str, str] | None = None,
    follow_display_threshold: bool = False,
) -> Loaded:
    """The model in the file `name`, with the config keys in `wanted` changed.

    With `follow_display_threshold`, a very low `predict.score_threshold` lowers the model's own.
    """
    checkpoint = read_checkpoint(name)
    settings = prediction_settings(checkpoint, name, wanted, sources)
    if follow_display_threshold:
        lowest = min(settings.predict.score_threshold, settings.model.detections.score_threshold)
        settings = schema.update(settings, {"model.detections.score_threshold": lowest})
    device = choose_device(settings.device)
    model = restore_model(checkpoint, settings, name).to(device)
    detector = ModelDetector(model, settings, device)
    return Loaded(detector, settings, checkpoint.classes, checkpoint.held_out)
