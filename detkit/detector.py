"""Runs a model on one image: resizing on the way in, and the original's pixels on the way out."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor

from detkit import schema
from detkit.checkpoint.format import Checkpoint
from detkit.checkpoint.reading import read_checkpoint
from detkit.devices import choose_device
from detkit.errors import InputError
from detkit.export.description import exported_settings, from_metadata
from detkit.export.runtimes import Runner, open_onnx
from detkit.models.rcnn import RCNN
from detkit.models.roi_heads.detection import rescale_detections
from detkit.ops.masks import whole_pixel_frames
from detkit.preprocess import Size, resize, to_tensor
from detkit.restore import prediction_settings, restore_model
from detkit.settings import Settings
from detkit.structures import Category, Images, Objects
from detkit.tiling import detect_in_tiles

log = logging.getLogger(__name__)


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
        size = torch.tensor([[image.height, image.width]], device=self._device)
        found = rescale_detections(self._model.predict(images), back[None].to(self._device), size)
        fields = {k: v[0].cpu() for k, v in found._asdict().items() if v is not None}
        valid = fields.pop("valid")
        return _with_frames(Objects(**fields).select(valid), self._paste)

    @torch.no_grad()
    def region_features(self, image: Image.Image, boxes: Tensor) -> Tensor:
        images, back = self._prepare(image)
        resized = (boxes / back)[None].to(self._device)
        return self._model.roi_heads.box.embed(self._model.features(images), resized).cpu()


class ExportedDetector:
    """An exported file, which resizes by itself."""

    def __init__(self, run: Runner, settings: Settings, fixed_size: Size | None, name: str) -> None:
        self._run, self._fixed_size, self._name = run, fixed_size, name
        self._paste = settings.model.mask_head.paste

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> Objects:
        if self._fixed_size not in (None, size := (image.height, image.width)):
            raise InputError(
                f"{self._name} takes images of height and width {schema.show(self._fixed_size)} "
                f"only, not {schema.show(size)}. Export it without export.input_size."
            )
        outputs = dict(self._run(to_tensor(image).permute(1, 2, 0)))
        rows = torch.arange(int(outputs.pop("count")))
        return _with_frames(Objects(**outputs).select(rows), self._paste)


def _with_frames(objects: Objects, paste: str) -> Objects:
    if objects.masks is None or paste == "exact":
        return objects
    return objects._replace(mask_frames=whole_pixel_frames(objects.boxes, objects.masks.shape[-1]))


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
    if Path(name).suffix.lower() == ".onnx":
        return _load_onnx(name, wanted, sources, follow_display_threshold)
    checkpoint, settings = read_for_prediction(name, wanted, sources)
    if follow_display_threshold:
        lowest = min(settings.predict.score_threshold, settings.model.detections.score_threshold)
        settings = schema.update(settings, {"model.detections.score_threshold": lowest})
    device = choose_device(settings.device)
    model = restore_model(checkpoint, settings, name).to(device)
    detector = ModelDetector(model, settings, device)
    return Loaded(detector, settings, checkpoint.classes, checkpoint.held_out)


def read_for_prediction(
    name: str, wanted: Mapping[str, Any], sources: Mapping[str, str] | None
) -> tuple[Checkpoint, Settings]:
    if Path(name).suffix.lower() in (".onnx", ".pt2"):
        raise InputError(
            f"{name} is an exported model. Give the checkpoint that it was made from. "
            "Of the exported formats, eval, predict and Predictor take ONNX."
        )
    class_names = schema.to_settings(schema.select(wanted, ["class_names"]), sources).class_names
    checkpoint = read_checkpoint(name, class_names)
    return checkpoint, prediction_settings(checkpoint, name, wanted, sources)


def _load_onnx(
    name: str, wanted: Mapping[str, Any], sources: Mapping[str, str] | None, for_display: bool
) -> Loaded:
    path = Path(name).expanduser()
    model = open_onnx(path)
    described = from_metadata(model.metadata, path)
    settings = exported_settings(described, name, wanted, sources)
    lowest = settings.model.detections.score_threshold
    if for_display and settings.predict.score_threshold < lowest:
        log.warning("%s holds no detections that score %g or less.", name, lowest)
    detector = ExportedDetector(model.run, settings, model.fixed_size, name)
    return Loaded(detector, settings, described.classes, described.held_out)
