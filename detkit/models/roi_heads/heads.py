"""The RoI heads: the box head, and the branches that add masks or other outputs to its boxes."""

from collections.abc import Mapping, Sequence
from typing import Protocol, cast

from torch import Tensor, nn

from detkit.config.schema import DetectionSettings
from detkit.errors import InputError
from detkit.models.layers.sealed import Sealed, SealedDict
from detkit.models.roi_heads.box_head import BoxHead
from detkit.models.roi_heads.cascade import CascadeBoxHead
from detkit.models.roi_heads.fine_mask_head import FineMaskHead
from detkit.models.roi_heads.postprocess import select_detections
from detkit.ops.padded import sample_rows
from detkit.structures import Detections, Foreground, MaskPoints, Proposals, Targets

FOREGROUND_COUNT = "foreground_rois"


class Branch(Protocol):
    """The interface of a head that follows the box head, such as the mask head.

    A branch runs even on a batch without objects, so that the graph never changes.
    """

    def losses(
        self, features: Sequence[Tensor], foreground: Foreground, targets: Targets
    ) -> dict[str, Tensor]:
        """Return the branch's losses on the foreground RoIs, by name."""

    def extend(self, features: Sequence[Tensor], detections: Detections) -> Detections:
        """Return `detections` with the branch's output added."""


class RoIHeads(Sealed):
    """The second stage: runs the box head on the proposals, then each branch on its boxes."""

    def __init__(
        self,
        box: BoxHead | CascadeBoxHead,
        branches: Mapping[str, nn.Module],
        settings: DetectionSettings,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.box = box
        self.branches = SealedDict(branches)
        self.has_fine_masks = isinstance(branches.get("mask"), FineMaskHead)

    def losses(
        self,
        features: Sequence[Tensor],
        proposals: Proposals,
        targets: Targets,
        sizes: Tensor,
        slots: Tensor | None = None,
        *mask_inputs: Tensor | MaskPoints | None,
    ) -> dict[str, Tensor]:
        """Return the losses of all heads by name. `RCNN.losses` describes `slots`.

        `mask_inputs` are the further arguments of a `FineMaskHead`.
        """
        losses, foreground = self.box.losses(features, proposals, targets, sizes)
        if slots is not None:
            foreground = foreground._replace(budgeted=sample_rows(foreground.valid, slots))
            losses[FOREGROUND_COUNT] = foreground.valid.sum()
        for name, branch in self.branches.items():
            further = mask_inputs if name == "mask" else ()
            own = cast(Branch, branch).losses(features, foreground, targets, *further)
            if taken := [name for name in own if name in losses]:  # eval mode may have hidden it
                raise InputError(f"model.extra_heads: two heads give '{taken[0]}'. Rename one.")
            losses.update(own)
        return losses

    def predict(
        self,
        features: Sequence[Tensor],
        proposals: Proposals,
        sizes: Tensor,
        pixels: Tensor | None = None,
    ) -> Detections:
        """Return the detections, with each branch's output, in images of `sizes` [B, 2].

        `pixels` are the normalised images, for a `FineMaskHead`.
        """
        probabilities, deltas, boxes = self.box.predict(features, proposals.boxes, sizes)
        references = proposals._replace(boxes=boxes)
        detections = select_detections(
            probabilities, deltas, references, sizes, self.box.coder, self.settings
        )
        mask_inputs = (pixels, self.settings.score_threshold) if self.has_fine_masks else ()
        for name, branch in self.branches.items():  # the mask head first, as it may reorder them
            further = mask_inputs if name == "mask" else ()
            detections = cast(Branch, branch).extend(features, detections, *further)
        return detections
