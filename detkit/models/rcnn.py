"""The whole detector."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detkit.config.schema import Settings
from detkit.models.backbones.backbone import Backbone
from detkit.models.backbones.foundation import WarpedTokens
from detkit.models.layers.normalize import Normalize
from detkit.models.layers.sealed import Sealed
from detkit.models.necks.neck import Neck
from detkit.models.roi_heads.heads import RoIHeads
from detkit.models.rpn.rpn import RPN
from detkit.ops import fast_paths
from detkit.ops.cpu.buffers import shared_pool
from detkit.ops.layers import has_kernels
from detkit.ops.pyramid import share_gradient
from detkit.structures import Category, Detections, Images, MaskPoints, Targets


class Origin(NamedTuple):
    """How a new model was built, which is what `save` needs besides its weights."""

    settings: Settings
    classes: list[Category]
    shapes: dict[str, torch.Size]  # of its state dict, before anything was wrapped
    linear_layers: frozenset[str]
    behaviours: dict[str, str]  # by module: what it computes, apart from its weights
    licence: str | None  # of the weights that it started from
    held_out: list[str] | None = None  # the validation images, if detkit chose them


class RCNN(Sealed):
    """Faster R-CNN, which its RoI heads can make a Mask, Cascade or Keypoint R-CNN.

    `build_model` makes one. Train and eval mode affect live BatchNorm and dropout, and nothing
    else. A part may be wrapped, and a layer adapted, but a replacement that cannot fit the other
    parts raises AttributeError.
    """

    origin: Origin | None = None

    def __init__(
        self, normalize: Normalize, backbone: Backbone, neck: Neck, rpn: RPN, roi_heads: RoIHeads
    ) -> None:
        """Internal: the builder calls this."""
        super().__init__()
        self.normalize = normalize
        self.backbone = backbone
        self.neck = neck
        self.rpn = rpn
        self.roi_heads = roi_heads
        self._buffer_pool = shared_pool()

    def features(self, images: Images, warped: WarpedTokens | None = None) -> list[Tensor]:
        """Run the backbone and the neck.

        Args:
            images: The batch.
            warped: The trainer's cached tokens of the foundation model, which then does not run.

        Returns:
            [B, C, H / stride, W / stride] for each pyramid level, finest first.
        """
        x = self.normalize(images)
        return self.neck(self.backbone(x) if warped is None else self.backbone(x, warped))

    def losses(
        self,
        images: Images,
        targets: Targets,
        slots: Tensor | None = None,
        warped: WarpedTokens | None = None,
        mask_points: MaskPoints | None = None,
    ) -> dict[str, Tensor]:
        """Compute the training losses.

        Args:
            images: The batch.
            targets: Its ground truth.
            slots: The trainer's row budget, as `arange(R)`. The mask, keypoint and extra heads
                then run on R rows: all foreground RoIs if they fit, and a random R if not.
            warped: As for `features`.
            mask_points: The trainer's samples of the true outlines, for fine masks. Without them,
                those learn from `targets.masks`.

        Returns:
            Weighted scalars to be summed, under the same names for every batch. With `slots` there
            is also `foreground_rois`, a count that is not a loss.
        """
        features: Sequence[Tensor] = self.features(images, warped)
        is_fast = has_kernels(features[0]) or fast_paths.is_enabled(features[0].device)
        if is_fast or torch.compiler.is_compiling():
            features = share_gradient(features)
        anchors = self.rpn.anchor_generator(features)
        proposals = self.rpn.train_proposals(features, images.sizes, anchors)
        fine = (self.normalize(images), mask_points) if self.roi_heads.has_fine_masks else ()
        return self.rpn.losses(features, targets, anchors) | self.roi_heads.losses(
            features, proposals, targets, images.sizes, slots, *fine
        )

    def predict(self, images: Images) -> Detections:
        """Detect objects.

        Args:
            images: The batch.

        Returns:
            `model.detections.limit` rows for each image, in the pixels of the resized image.
        """
        features = self.features(images)
        proposals = self.rpn.test_proposals(features, images.sizes)
        fine = (self.normalize(images),) if self.roi_heads.has_fine_masks else ()
        return self.roi_heads.predict(features, proposals, images.sizes, *fine)

    def forward(
        self, images: Images, targets: Targets, *slots: Tensor, **further: Any
    ) -> dict[str, Tensor]:
        """Call `losses`, under the name that DistributedDataParallel and `torch.compile` wrap.

        Args:
            images: The batch.
            targets: Its ground truth.
            *slots: The row budget, if any.
            **further: The other arguments of `losses`.

        Returns:
            The losses by name.
        """
        return self.losses(images, targets, *slots, **further)  # type: ignore[arg-type]
