"""The region proposal network (Ren et al., 2015)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from detkit.config.schema import AnchorSettings, RpnSettings
from detkit.models.layers.sealed import Sealed
from detkit.models.rpn.anchors import AnchorGenerator
from detkit.models.rpn.head import RPNHead
from detkit.models.targets.box_coder import BoxCoder
from detkit.models.targets.losses import weighted
from detkit.models.targets.matcher import Matcher
from detkit.models.targets.sampler import BalancedPositiveNegativeSampler
from detkit.ops.boxes import clip_boxes, sides_above
from detkit.ops.padded import at_most, gather_rows, stable_topk
from detkit.ops.suppression import padded_nms
from detkit.structures import FeatureSpec, Proposals, Targets


class RPN(Sealed):
    """Region proposal network: scores and regresses anchors, and keeps the best as proposals.

    It builds its own anchor generator and head, because the anchors decide the head's shape.
    """

    def __init__(
        self, specs: Sequence[FeatureSpec], anchors: AnchorSettings, settings: RpnSettings
    ) -> None:
        super().__init__()
        self.settings = settings
        self.anchor_generator = AnchorGenerator(anchors, [spec.stride for spec in specs])
        self.head = RPNHead(specs[0].channels, self.anchor_generator.counts, settings.convs)
        self.matcher = Matcher(
            settings.positive_iou, settings.negative_iou, allow_low_quality_matches=True
        )
        self.sampler = BalancedPositiveNegativeSampler(settings.samples, settings.positive_fraction)
        self.coder = BoxCoder(
            1.0, 1.0, settings.box_loss_beta, settings.box_loss, settings.box_loss_weight
        )

    def losses(
        self,
        features: Sequence[Tensor],
        targets: Targets,
        level_anchors: list[Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Return the objectness and box losses. `level_anchors` saves generating them again."""
        anchors = torch.cat(level_anchors or self.anchor_generator(features))  # [A, 4]
        matches = self.matcher(anchors[None], targets)
        sample = self.sampler(matches.positive, matches.negative)
        logits, deltas = self.head.at(features, self.anchor_generator.locate(sample.rows, features))

        objectness = F.binary_cross_entropy_with_logits(
            logits.to(anchors.dtype), sample.positive.to(anchors.dtype), reduction="none"
        )
        boxes = gather_rows(targets.boxes, matches.objects.gather(1, sample.rows))
        box_loss = self.coder.loss(deltas, anchors[sample.rows], boxes, sample.positive)
        count = sample.valid.sum().clamp(min=1)
        objectness = (objectness * sample.valid).sum() / count
        return {
            "loss_rpn_objectness": weighted(objectness, self.settings.objectness_loss_weight),
            "loss_rpn_box": box_loss / count,
        }

    def train_proposals(
        self, features: Sequence[Tensor], sizes: Tensor, level_anchors: list[Tensor] | None = None
    ) -> Proposals:
        """Return proposals for images of `sizes` [B, 2], at the training limits and detached."""
        candidates, limit = self.settings.train_candidates, self.settings.train_proposals
        with torch.no_grad():
            return self._propose(features, sizes, candidates, limit, level_anchors)

    def test_proposals(self, features: Sequence[Tensor], sizes: Tensor) -> Proposals:
        """Return proposals for images of `sizes` [B, 2], at the test-time limits."""
        return self._propose(
            features, sizes, self.settings.test_candidates, self.settings.test_proposals
        )

    def _propose(
        self,
        features: Sequence[Tensor],
        sizes: Tensor,
        candidates: int,
        limit: int,
        level_anchors: list[Tensor] | None = None,
    ) -> Proposals:
        """Return up to `limit` boxes per image, by NMS on each level's top `candidates` anchors."""
        parts = []
        outputs = zip(
            self.head(features), level_anchors or self.anchor_generator(features), strict=True
        )
        for level, ((logits, deltas), anchors) in enumerate(outputs):
            rows = stable_topk(logits, at_most(max(candidates, limit), logits.shape[1]))
            logits = logits.gather(1, rows)
            parts.append(
                (logits, gather_rows(deltas, rows), anchors[rows], torch.full_like(rows, level))
            )
        logits, deltas, anchors, levels = (
            torch.cat(part, dim=1) for part in zip(*parts, strict=True)
        )

        boxes = clip_boxes(self.coder.decode(deltas, anchors), sizes)
        levels = torch.where(sides_above(boxes, self.settings.min_size), levels, -1)
        rows, valid = padded_nms(boxes, logits, levels, self.settings.nms_iou, limit)
        return Proposals(torch.where(valid[:, :, None], gather_rows(boxes, rows), 0), valid)
