"""The whole detector."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detkit.models.backbones.backbone import Backbone
from detkit.models.layers.normalize import Normalize
from detkit.models.layers.sealed import Sealed
from detkit.models.necks.neck import Neck
from detkit.models.roi_heads.heads import RoIHeads
from detkit.models.rpn.rpn import RPN
from detkit.ops import fast_paths
from detkit.ops.pyramid import share_gradient
from detkit.structures import Detections, Images, Targets


class RCNN(Sealed):
    """Faster R-CNN, which its RoI heads can make a Mask, Cascade or Keypoint R-CNN.

    Train and eval mode affect live BatchNorm and the backbone's dropout, and nothing else.
    """

    def __init__(
        self, normalize: Normalize, backbone: Backbone, neck: Neck, rpn: RPN, roi_heads: RoIHeads
    ) -> None:
        super().__init__()
        self.normalize = normalize
        self.backbone = backbone
        self.neck = neck
        self.rpn = rpn
        self.roi_heads = roi_heads

    def features(self, images: Images) -> list[Tensor]:
        """[B, C, H / stride, W / stride] for each pyramid level, finest first."""
        return self.neck(self.backbone(self.normalize(images)))

    def losses(
        self, images: Images, targets: Targets, slots: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Scalars by name, to be summed. The names are the same for every batch.

        `slots` is the trainer's row budget, as `arange(R)`. With it the mask and keypoint heads
        run on R rows: all foreground RoIs if they fit, and a random R of them if not. The result
        then also holds their number as `foreground_rois`, which is not a loss.
        """
        features: Sequence[Tensor] = self.features(images)
        if fast_paths.are_on(features[0].device) or torch.compiler.is_compiling():
            features = share_gradient(features)
        anchors = self.rpn.anchor_generator(features)
        proposals = self.rpn.train_proposals(features, images.sizes, anchors)
        return self.rpn.losses(features, targets, anchors) | self.roi_heads.losses(
            features, proposals, targets, images.sizes, slots
        )

    def predict(self, images: Images) -> Detections:
        features = self.features(images)
        proposals = self.rpn.test_proposals(features, images.sizes)
        return self.roi_heads.predict(features, proposals, images.sizes)

    def forward(self, images: Images, targets: Targets, *slots: Tensor) -> dict[str, Tensor]:
        """`losses`, under the name that DistributedDataParallel and `compile` wrap."""
        return self.losses(images, targets, *slots)
