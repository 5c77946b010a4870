"""Runs a model on images: resizing on the way in, and the original's pixels on the way out."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor

from detkit import schema
from detkit.checkpoint.format import Checkpoint
from detkit.checkpoint.reading import read_checkpoint
from detkit.devices import autocast, choose_device, to_device
from detkit.errors import InputError
from detkit.export.description import exported_settings, from_metadata
from detkit.export.runtimes import Runner, open_onnx
from detkit.models.rcnn import RCNN
from detkit.models.roi_heads.detection import rescale_detections
from detkit.ops.masks import whole_pixel_frames
from detkit.preprocess import Size, input_size, resize, to_tensor
from detkit.restore import prediction_settings, restore_model
from detkit.settings import PreprocessSettings, Settings
from detkit.structures import Category, Images, Objects
from detkit.tiling import detect_in_tiles

log = logging.getLogger(__name__)


class Detector(Protocol):
    def __call__(self, image: Image.Image, /) -> Objects:
        """All detections in an RGB image."""


class Resized(NamedTuple):
    """Images that are ready for the model, on the CPU."""

    images: Images
    originals: Tensor  # int64 [B, 2]: height and width before resizing

    @property
    def factors(self) -> Tensor:
        """[B, 4]: what takes each image's boxes back to the original's pixels."""
        return (self.originals.double() / self.images.sizes).flip(1).repeat(1, 2).float()


def resize_images(pictures: Sequence[Image.Image], settings: PreprocessSettings) -> Resized:
    """Resize RGB images, and pad them to the largest."""
    resized = [resize(picture, settings) for picture in pictures]
    sizes = torch.tensor([own.shape[1:] for own in resized])
    pixels = resized[0][None]
    if len(resized) > 1:
        pixels = pixels.new_zeros((len(resized), *sizes.amax(0).tolist(), 3)).permute(0, 3, 1, 2)
        for slot, own in zip(pixels, resized, strict=True):
            slot[:, : own.shape[1], : own.shape[2]] = own
    originals = torch.tensor([picture.size[::-1] for picture in pictures])
    return Resized(Images(pixels, sizes), originals)


class ModelDetector:
    """A model on its device, computing in `dtype`."""

    def __init__(
        self,
        model: RCNN,
        settings: Settings,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._model, self._preprocess, self._device = model, settings.preprocess, device
        self._paste, self._dtype = settings.model.mask_head.paste, dtype

    def canvas(self, size: Size) -> Size:
        """What the model pads an image of that original size to."""
        height, width = map(self._model.normalize.round_up, input_size(size, self._preprocess))
        return height, width

    def __call__(self, image: Image.Image) -> Objects:
        return self.detect_batch(resize_images([image], self._preprocess))[0]

    @torch.no_grad()
    def detect_batch(self, batch: Resized) -> list[Objects]:
        """Each image's detections. Only images of one `canvas` give what they would singly."""
        with autocast(self._device, self._dtype):
            found = self._model.predict(to_device(batch.images, self._device))
        found = rescale_detections(
            found, batch.factors.to(self._device), batch.originals.to(self._device)
        )
        fields = {k: v.cpu() for k, v in found._asdict().items() if v is not None}
        return [
            _with_frames(Objects(**{k: v[at] for k, v in fields.items()}).select(own), self._paste)
            for at, own in enumerate(fields.pop("valid"))
        ]

    @torch.no_grad()
    def region_features(self, image: Image.Image, boxes: Tensor) -> Tensor:
        batch = resize_images([image], self._preprocess)
        features = self._model.features(to_device(batch.images, self._device))
        resized = (boxes / batch.factors)[None].to(self._device)
        return self._model.roi_heads.box.embed(features, resized).cpu()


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
