"""What a user's RoI head is given: its RoIs, and in training the object behind each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detkit.config.schema import AttributeTable, RoiAlignSettings
from detkit.errors import InputError, abridge
from detkit.models.roi_heads.pooler import RoIPooler
from detkit.ops.masks import reframe_masks
from detkit.structures import FeatureSpec, Targets


class RoIs:
    """The R regions that an extra head runs on: foreground RoIs in training, or else detections.

    R is at least 1, and in training at least 2, because some rows may be padding.

    Attributes:
        boxes: [R, 4], as x1, y1, x2, y2 in the resized image.
        labels: int64 [R], the true class in training and the predicted one otherwise.
        valid: bool [R], false for padding.
    """

    boxes: Tensor
    labels: Tensor
    valid: Tensor

    def __init__(
        self,
        features: Sequence[Tensor],
        specs: Sequence[FeatureSpec],
        roi_align: RoiAlignSettings,
        batch: tuple[Tensor, Tensor],  # boxes [B, N, 4] and labels [B, N]
        rows: Tensor,  # [R]: flat rows of the batch
        valid: Tensor,
    ) -> None:
        """Internal: `ExtraHead` calls this."""
        self._features, self._specs, self._roi_align = features, specs, roi_align
        self._batch_boxes, self._rows, self.valid = batch[0], rows, valid
        self.boxes, self.labels = (field.flatten(0, 1)[rows] for field in batch)

    def pool(self, size: int) -> Tensor:
        """Run RoIAlign, on the pyramid level that suits each RoI.

        Args:
            size: The side of the pooled features.

        Returns:
            [R, C, size, size], where C is the `channels` of the head's `specs`.
        """
        pooler = RoIPooler(self._specs, size, self._roi_align, channels_last=False)
        # A call without gradients would break the chain of a `SharedPyramid`.
        features = self._features if torch.is_grad_enabled() else list(self._features)
        return pooler(features, self._batch_boxes, self._rows)

    def mean(self, losses: Tensor, labelled: Tensor | None = None) -> Tensor:
        """Average a loss over the RoIs that count.

        Args:
            losses: [R, ...], not yet reduced.
            labelled: bool [R], the RoIs that have a target. Padding never counts.

        Returns:
            A scalar, which is 0 if no RoI counts.
        """
        if losses.ndim == 0:
            raise ValueError('RoIs.mean takes a loss for each RoI. Pass reduction="none" to it.')
        counts = self.valid if labelled is None else self.valid & labelled
        by_roi = losses.flatten(1).mean(1) if losses.ndim > 1 else losses
        return torch.where(counts, by_roi, 0).sum() / counts.sum().clamp(min=1)


class RoITargets:
    """The ground truth of the object that each of R training RoIs is matched to.

    Attributes:
        boxes: [R, 4], the object's box.
        keypoints: [R, K, 3], as in `Targets`. None without a keypoint head.
    """

    boxes: Tensor
    keypoints: Tensor | None

    def __init__(
        self, targets: Targets, table: AttributeTable, rois: RoIs, index: tuple[Tensor, Tensor]
    ) -> None:
        """Internal: `ExtraHead` calls this."""
        self._targets, self._table, self._rois = targets, table, rois
        self._index = index  # each RoI's image and object
        self.boxes = targets.boxes[index]
        self.keypoints = None if targets.keypoints is None else targets.keypoints[index]

    def attribute(self, name: str) -> tuple[Tensor, Tensor]:
        """Look up an attribute of each object.

        Args:
            name: A key of `model.attributes`.

        Returns:
            The values [R], and bool [R] for where they are labelled; the others hold 0. A number
            is a float, and any other value is its int64 index in the attribute's list.
        """
        if name not in self._table:
            raise InputError(
                f"There is no attribute '{name}'. model.attributes has: "
                f"{abridge(self._table, 12) or 'none'}."
            )
        if (given := self._targets.attributes) is None or given.shape[2] != len(self._table):
            raise ValueError(
                f"This model needs `targets.attributes` of [B, G, {len(self._table)}]."
            )
        values = given[:, :, list(self._table).index(name)][self._index]
        labelled = self._rois.valid & ~values.isnan()
        values = torch.where(labelled, values, 0)
        return values if self._table[name] is None else values.long(), labelled

    def masks(self, size: int) -> tuple[Tensor, Tensor]:
        """Crop each object's mask to its RoI. The model must have a mask head.

        Args:
            size: The side of the result.

        Returns:
            The coverage [R, size, size] from 0 to 1, and bool [R] for the objects with a mask.
        """
        masks, has_mask, valid = self._targets.masks, self._targets.has_mask, self._rois.valid
        if masks is None:
            raise InputError("Masks are loaded only with model.mask_head.enabled=true.")
        labelled = valid if has_mask is None else valid & has_mask[self._index]
        coverage = reframe_masks(masks[self._index], self.boxes, self._rois.boxes, size) / 255
        return torch.where(labelled[:, None, None], coverage, 0), labelled
