"""Runs a model on images: resizing on the way in, and the original's pixels on the way out."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor

from detkit.config import schema
from detkit.config.schema import PreprocessSettings, Settings
from detkit.errors import InputError
from detkit.images.resizing import input_size, resize, to_tensor
from detkit.inference.onnx_runtime import GraphFunction
from detkit.inference.tiling import detect_in_tiles
from detkit.models.rcnn import RCNN
from detkit.models.roi_heads.postprocess import rescale_detections
from detkit.ops.masks import whole_pixel_frames
from detkit.structures import Images, Instances, Size, named_outputs
from detkit.utils.devices import autocast


class Runner(Protocol):
    def __call__(self, image: Image.Image, /) -> Instances:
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


class ModelRunner:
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

    def __call__(self, image: Image.Image) -> Instances:
        return self.detect_batch(resize_images([image], self._preprocess))[0]

    @torch.no_grad()
    def detect_batch(self, batch: Resized) -> list[Instances]:
        """Each image's detections. Only images of one `canvas` give what they would singly."""
        with autocast(self._device, self._dtype):
            found = self._model.predict(batch.images.to(self._device))
        found = rescale_detections(
            found, batch.factors.to(self._device), batch.originals.to(self._device)
        )
        outputs = {name: value.cpu() for name, value in named_outputs(found).items()}
        each = (
            Instances.from_outputs({name: value[at, valid] for name, value in outputs.items()})
            for at, valid in enumerate(outputs.pop("valid"))
        )
        return [_with_frames(objects, self._paste) for objects in each]

    @torch.no_grad()
    def region_features(self, image: Image.Image, boxes: Tensor) -> Tensor:
        batch = resize_images([image], self._preprocess)
        features = self._model.features(batch.images.to(self._device))
        resized = (boxes / batch.factors)[None].to(self._device)
        return self._model.roi_heads.box.embed(features, resized).cpu()


class ExportedRunner:
    """An exported file, which resizes by itself."""

    def __init__(
        self, run: GraphFunction, settings: Settings, fixed_size: Size | None, name: str
    ) -> None:
        self._run, self._fixed_size, self._name = run, fixed_size, name
        self._paste = settings.model.mask_head.paste

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> Instances:
        if self._fixed_size not in (None, size := (image.height, image.width)):
            raise InputError(
                f"{self._name} takes images of height and width {schema.show(self._fixed_size)} "
                f"only, not {schema.show(size)}. Export it without export.input_size."
            )
        outputs = dict(self._run(to_tensor(image).permute(1, 2, 0)))
        rows = torch.arange(int(outputs.pop("count")))
        return _with_frames(Instances.from_outputs(outputs).select(rows), self._paste)


def _with_frames(objects: Instances, paste: str) -> Instances:
    if objects.masks is None or paste == "exact":
        return objects
    return objects._replace(mask_frames=whole_pixel_frames(objects.boxes, objects.masks.shape[-1]))


def with_tiles(runner: Runner, settings: Settings) -> Runner:
    if (side := settings.predict.tile_size) is None:
        return runner
    overlap, nms_iou = settings.predict.tile_overlap, settings.model.detections.nms_iou

    def in_tile(tile: Image.Image) -> Instances:
        return runner(tile)._replace(mask_frames=None)  # pieces are joined by their boxes

    return lambda image: detect_in_tiles(in_tile, image, side, overlap, nms_iou)
