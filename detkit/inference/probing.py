"""`Probe`: a model's feature maps of one image, to ask what it makes of any box."""

from typing import NamedTuple

import torch
from torch import Tensor

from detkit.config.schema import Settings
from detkit.images.windowed import AnyImage
from detkit.inference.runners import ModelRunner, resize_images
from detkit.inference.tta import flip_image, reflect_boxes
from detkit.models.roi_heads.postprocess import select_detections
from detkit.ops import roi_align
from detkit.ops.boxes import box_iou, clip_boxes
from detkit.ops.masks import whole_pixel_frames
from detkit.structures import Detections, Instances

_BOXES_AT_ONCE = 1024


class Opinions(NamedTuple):
    """What the box head makes of N boxes."""

    probabilities: Tensor  # [N, K]
    boxes: Tensor  # [N, K, 4]: where it would put each, as each class


class Probe:
    """One view of `image`: resized by `scale`, and flipped along `axis` (0 for x) if that is given.

    All boxes and classes are those of the image itself, and all results are on the CPU. `mirror`
    [K] is the class that each becomes in a flip. Use it without gradients.
    """

    def __init__(
        self,
        runner: ModelRunner,
        settings: Settings,
        image: AnyImage,
        scale: float = 1,
        axis: int | None = None,
        mirror: Tensor | None = None,
    ) -> None:
        self._mirror = slice(None) if axis is None or mirror is None else mirror
        self._runner, self._settings, self._axis, self._size = runner, settings, axis, image.size
        view = image if axis is None else flip_image(image, axis)
        self._batch = resize_images([view], settings.preprocess, scale)
        self._images, model = self._batch.images.to(runner.device), runner.model
        self._heads, tokens = model.roi_heads, list[Tensor]()
        foundation = model.backbone.foundation
        hook = foundation and foundation.mix.register_forward_pre_hook(
            lambda _, inputs: tokens.append(inputs[0].permute(0, 3, 1, 2))
        )
        try:
            self._features = model.features(self._images)
        finally:
            if hook:
                hook.remove()
        self._tokens = tokens[0] if tokens else None

    def _into_view(self, boxes: Tensor) -> Tensor:
        return (self._reflected(boxes) / self._batch.factors)[None].to(self._runner.device)

    def _reflected(self, boxes: Tensor) -> Tensor:
        axis = self._axis
        return boxes if axis is None else reflect_boxes(boxes, axis, self._size[axis])

    def _into_image(self, boxes: Tensor) -> Tensor:
        return self._reflected(boxes.cpu() * self._batch.factors[0])

    def _opinions(self, probabilities: Tensor, deltas: Tensor, references: Tensor) -> Opinions:
        boxes = self._heads.box.coder.decode(deltas, references[:, :, None])  # [1, N, K, 4]
        boxes = clip_boxes(boxes.flatten(1, 2), self._images.sizes).reshape(deltas.shape[1:])
        return Opinions(
            probabilities[0].cpu()[:, self._mirror], self._into_image(boxes)[:, self._mirror]
        )

    def detect(self) -> tuple[Instances, Opinions]:
        """Return the detections without masks, and all the proposals that they were chosen from."""
        sizes, head = self._images.sizes, self._heads.box
        proposals = self._runner.model.rpn.test_proposals(self._features, sizes)
        probabilities, deltas, boxes = head.predict(self._features, proposals.boxes, sizes)
        references, settings = proposals._replace(boxes=boxes), self._heads.settings
        found = select_detections(probabilities, deltas, references, sizes, head.coder, settings)
        boxes_found, scores, labels = (field[found.valid].cpu() for field in found[:3])
        labels = torch.arange(probabilities.shape[2])[self._mirror][labels]
        valid = proposals.valid[0]
        return (
            Instances(self._into_image(boxes_found), scores, labels),
            self._opinions(probabilities[:, valid], deltas[:, valid], boxes[:, valid]),
        )

    def judge(self, boxes: Tensor) -> tuple[Tensor, Opinions]:
        """Return the probabilities [N, K] of `boxes` as they are, and the opinions of them.

        The two differ in a cascade, whose later stages see boxes that are corrected already.
        """
        head, sizes, parts = self._heads.box, self._images.sizes, []
        for own in self._into_view(boxes).split(_BOXES_AT_ONCE, 1):
            final = head.predict(self._features, own, sizes)
            stages = getattr(head, "stages", None)
            first = stages[0].predict(self._features, own, sizes) if stages else final
            parts.append((first[0][0].cpu()[:, self._mirror], *self._opinions(*final)))
        as_they_are, *opinions = map(torch.cat, zip(*parts, strict=True))
        return as_they_are, Opinions(*opinions)

    def embed(self, boxes: Tensor) -> list[Tensor]:
        """Return features [N, C] of `boxes`: the box head's, and any foundation model's."""
        head, rois = (
            getattr(self._heads.box, "stages", [self._heads.box])[0],
            self._into_view(boxes),
        )
        parts = [head.embed(self._features, own) for own in rois.split(_BOXES_AT_ONCE, 1)]
        embeddings = [torch.cat(parts).cpu()]
        if (tokens := self._tokens) is not None:
            height, width = map(
                self._runner.model.normalize.round_up, self._images.pixels.shape[2:]
            )
            scale = rois.new_tensor([tokens.shape[3] / width, tokens.shape[2] / height] * 2)
            pooled = roi_align(tokens, [rois[0] * scale], 2, aligned=True)
            embeddings.append(pooled.mean((2, 3)).cpu())
        return embeddings

    def segment(self, boxes: Tensor, labels: Tensor) -> Instances:
        """Return `boxes` with the masks of their `labels`, from a view that is not flipped."""
        head, device = self._heads.branches["mask"], self._runner.device
        scores = torch.ones((1, len(boxes)), device=device)
        given = Detections(self._into_view(boxes), scores, labels[None].to(device), scores > 0)
        pixels = self._runner.model.normalize(self._images)
        found = head.extend(self._features, given, *(pixels, -1) * self._heads.has_fine_masks)  # type: ignore[operator]
        objects = self._runner.restore(found, self._batch)[0]
        fits = box_iou(boxes, objects.boxes) + (labels[:, None] == objects.labels)
        objects = objects.select(fits.argmax(1))  # mask scoring has reordered them
        if objects.masks is None or self._settings.model.mask_head.paste == "exact":
            return objects
        frames = whole_pixel_frames(objects.boxes, objects.masks.shape[-1])
        return objects._replace(mask_frames=frames)
