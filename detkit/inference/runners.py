"""Runners, which resize images, run a model, and map its detections back to the originals."""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from detkit.checkpoint.restore import PROPOSALS_PER_OBJECT
from detkit.config import schema
from detkit.config.schema import PreprocessSettings, Settings
from detkit.errors import InputError
from detkit.images import no_data
from detkit.images.bands import NO_DATA, NOTES
from detkit.images.rasters import undo_levels
from detkit.images.resizing import input_size, resize, to_tensor
from detkit.images.windowed import AnyImage, load
from detkit.inference.fine_masks import draw_fine_masks
from detkit.inference.onnx_runtime import GraphFunction
from detkit.inference.tiling import detect_in_tiles
from detkit.inference.tta import choose_flips, detect_in_views
from detkit.models.rcnn import RCNN
from detkit.models.roi_heads.postprocess import rescale_detections
from detkit.ops.masks import whole_pixel_frames
from detkit.structures import (
    FINE_MASK_OUTPUTS,
    Category,
    Detections,
    Images,
    Instances,
    Size,
    named_outputs,
)
from detkit.utils.devices import autocast
from detkit.utils.notices import Notices


class Runner(Protocol):
    """A callable that detects objects in one image: a model, an exported file, or either tiled."""

    def __call__(self, image: AnyImage, /) -> Instances:
        """Return all detections in an image, in that image's pixels."""


class Resized(NamedTuple):
    """A batch of resized and padded images on the CPU, with their original sizes."""

    images: Images
    original_sizes: Tensor  # int64 [B, 2]: height and width before resizing
    infos: Sequence[dict[str, Any]]  # each image's no-data and notes

    @property
    def factors(self) -> Tensor:
        """The scale factors [B, 4] that map each image's boxes back to its original size."""
        return (self.original_sizes.double() / self.images.sizes).flip(1).repeat(1, 2).float()


def resize_images(
    pictures: Sequence[AnyImage], settings: PreprocessSettings, scale: float = 1
) -> Resized:
    """Resize images, and pad them to the largest."""
    original_sizes = torch.tensor([picture.size[::-1] for picture in pictures])
    resized, infos = zip(*(resize(picture, settings, scale) for picture in pictures), strict=True)
    return Resized(_pad(resized), original_sizes, infos)


def join_batches(singles: Sequence[Resized]) -> Resized:
    """Return batches of one image each as one batch."""
    images = _pad([own.images.pixels[0] for own in singles])
    original_sizes = torch.cat([own.original_sizes for own in singles])
    return Resized(images, original_sizes, [own.infos[0] for own in singles])


def _pad(resized: Sequence[Tensor]) -> Images:
    sizes = torch.tensor([image.shape[1:] for image in resized])
    pixels = resized[0][None]
    if len(resized) > 1:
        shape = (len(resized), *sizes.amax(0).tolist(), pixels.shape[1])
        pixels = pixels.new_zeros(shape).permute(0, 3, 1, 2)
        for padded, image in zip(pixels, resized, strict=True):
            padded[:, : image.shape[1], : image.shape[2]] = image
    return Images(pixels, sizes)


class ModelRunner:
    """Runs an `RCNN` that is already on `device`, under autocast to `dtype`."""

    def __init__(
        self,
        model: RCNN,
        settings: Settings,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.model, self._preprocess, self.device = model, settings.preprocess, device
        self._dtype = dtype
        self._settings, self.notices = settings, Notices()

    def canvas(self, size: Size) -> Size:
        """Return the model's input size, after resizing and padding, for an image of `size`."""
        height, width = map(self.model.normalize.round_up, input_size(size, self._preprocess))
        return height, width

    def __call__(self, image: AnyImage, scale: float = 1) -> Instances:
        return self.detect_batch(resize_images([image], self._preprocess, scale))[0]

    @torch.no_grad()
    def detect_batch(self, batch: Resized) -> list[Instances]:
        """Return each image's detections.

        They equal the unbatched results only if all images have the same `canvas`.
        """
        with autocast(self.device, self._dtype):
            found = self.model.predict(batch.images.to(self.device))
        seen = (
            _on_data(objects, info, size, self.notices)
            for objects, info, size in zip(
                self.restore(found, batch), batch.infos, batch.original_sizes.tolist(), strict=True
            )
        )
        return [_finish(objects, self._settings, self.notices, "Raise {}.") for objects in seen]

    def restore(self, found: Detections, batch: Resized) -> list[Instances]:
        """Return the model's output for `batch` by image: on the CPU, in the originals' pixels."""
        found = rescale_detections(
            found, batch.factors.to(self.device), batch.original_sizes.to(self.device)
        )
        outputs = {name: value.cpu() for name, value in named_outputs(found).items()}
        per_image = [
            Instances.from_outputs({name: value[index, valid] for name, value in outputs.items()})
            for index, valid in enumerate(outputs.pop("valid"))
        ]
        if fine := found.fine_masks:
            box_only = self._settings.model.mask_head.box_only_labels
            per_image = [
                draw_fine_masks(objects, coefficients[valid], bases, factors[:2], box_only)
                for objects, coefficients, bases, valid, factors in zip(
                    per_image, *fine, found.valid, batch.factors, strict=True
                )
            ]
        return per_image

    @torch.no_grad()
    def region_features(self, image: AnyImage, boxes: Tensor) -> Tensor:
        """Return the box head's embeddings [N, C] of `boxes` [N, 4], in the image's pixels."""
        batch = resize_images([image], self._preprocess)
        features = self.model.features(batch.images.to(self.device))
        resized = (boxes / batch.factors)[None].to(self.device)
        return self.model.roi_heads.box.embed(features, resized).cpu()


class ExportedRunner:
    """Runs an exported graph, which does its own resizing."""

    def __init__(
        self, run: GraphFunction, settings: Settings, fixed_size: Size | None, name: str
    ) -> None:
        self._run, self._fixed_size, self._name = run, fixed_size, name
        self._settings, self.notices = settings, Notices()

    @torch.no_grad()
    def __call__(self, image: AnyImage) -> Instances:
        if self._fixed_size not in (None, size := (image.height, image.width)):
            raise InputError(
                f"{self._name} takes images of height and width {schema.show(self._fixed_size)} "
                f"only, not {schema.show(size)}. Export it without export.input_size."
            )
        outputs = dict(self._run(graph_input(image := load(image), self._settings.preprocess)))
        rows = torch.arange(int(outputs.pop("count")))
        fine = [outputs.pop(name) for name in FINE_MASK_OUTPUTS if name in outputs]
        objects = Instances.from_outputs(outputs).select(rows)
        if fine:
            box_only = self._settings.model.mask_head.box_only_labels
            objects = draw_fine_masks(objects, fine[0], fine[1], fine[2], box_only)
        objects = _on_data(objects, image.info, size, self.notices)
        return _finish(objects, self._settings, self.notices, "Export again with a higher {}.")


def graph_input(image: AnyImage, settings: PreprocessSettings) -> Tensor:
    """Return `image` as an exported graph takes it: [H, W, C], before any levels."""
    pixels = to_tensor(image).permute(1, 2, 0)
    return torch.from_numpy(undo_levels(pixels.numpy(), settings)) if settings.levels else pixels


def _on_data(objects: Instances, info: dict[Any, Any], size: Size, notices: Notices) -> Instances:
    """Count an image's notes, and drop what was found on its no-data, which no model has learnt."""
    for what, fix in info.get(NOTES, {}).items():
        notices.add(what, fix=fix)
    if NO_DATA not in info:
        return objects
    is_unseen = no_data.lies_on(info[NO_DATA], (size[1], size[0]), objects.boxes.float().numpy())
    notices.add("Detections that were left out, as they lie on no-data", int(is_unseen.sum()))
    return objects.select(torch.from_numpy(~is_unseen))


def note_caps(objects: Instances, settings: Settings, notices: Notices, fix: str) -> None:
    """Note if an image's `objects` reach a cap. `fix` is the advice, with a place for its key."""
    model = settings.model
    count = int((objects.scores > settings.predict.score_threshold).sum())
    where = "Tiles" if settings.predict.tile_size else "Images"
    limit, proposals = model.detections.limit, model.rpn.test_proposals
    if count >= limit:
        what = f"{where} that reached the limit of {limit:,} detections, and may hold more objects"
        notices.add(what, fix=fix.format("model.detections.limit"))
    elif count * PROPOSALS_PER_OBJECT > proposals:
        what = f"{where} with too many objects for {proposals:,} proposals, so that some are missed"
        notices.add(what, fix=fix.format("model.rpn.test_proposals"))


def _finish(objects: Instances, settings: Settings, notices: Notices, fix: str) -> Instances:
    """Call `note_caps`, and set the masks' frames if they differ from the boxes."""
    note_caps(objects, settings, notices, fix)
    if objects.masks is None or settings.model.mask_head.paste == "exact":
        return objects
    return objects._replace(mask_frames=whole_pixel_frames(objects.boxes, objects.masks.shape[-1]))


def with_views(
    runner: ModelRunner | ExportedRunner, settings: Settings, classes: Sequence[Category]
) -> Runner:
    """Return `runner` with the test-time augmentation that `predict` asks for, if any."""
    if not settings.predict.tta:
        return runner
    quiet = copy.copy(runner)
    quiet.notices = Notices()  # or an image would be counted for each view
    scales = settings.predict.tta_scales if isinstance(runner, ModelRunner) else [1]
    views = list(itertools.product(scales, [None, *choose_flips(settings, classes)]))
    runners = [
        (own if scale == 1 else functools.partial(own, scale=scale), flip)  # type: ignore[call-arg]
        for own, (scale, flip) in zip([runner, *[quiet] * len(views)], views, strict=False)
    ]
    return functools.partial(detect_in_views, runners, settings, classes)


def full_runner(
    runner: ModelRunner | ExportedRunner, settings: Settings, classes: Sequence[Category]
) -> Runner:
    """Return `runner` with the test-time augmentation and the tiles that `predict` asks for."""
    detect = with_views(runner, settings, classes)
    if (side := settings.predict.tile_size) is None:
        return detect
    overlap, nms = settings.predict.tile_overlap, settings.model.detections

    def detect_tile(tile: AnyImage) -> Instances:
        return detect(tile)._replace(mask_frames=None)  # fragments are merged by their boxes

    return lambda image: detect_in_tiles(
        detect_tile, image, side, overlap, nms.nms_iou, nms.class_agnostic_nms
    )
