import pytest
import torch
from torchvision.ops import box_iou

from detkit.config.schema import DetectionSettings
from detkit.models.roi_heads.postprocess import suppress


def one_by_one(boxes, scores, labels, settings):
    """Soft-NMS as its paper states it."""
    left, kept, ious = dict(enumerate(scores.tolist())), {}, box_iou(boxes, boxes)
    while left and len(kept) < settings.limit:
        best = max(left, key=left.get)
        kept[best] = left.pop(best)
        for row in left:
            is_rival = settings.class_agnostic_nms or labels[row] == labels[best]
            if is_rival and ious[best, row] > settings.nms_iou:
                left[row] *= (1 - float(ious[best, row])) * settings.soft_nms
    return {row: score for row, score in kept.items() if score > settings.score_threshold}


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize(("limit", "threshold"), [(10, 0.05), (100, 0.05), (100, 0.6)])
def test_suppression_agrees_with_the_plain_loop(soft, across, limit, threshold):
    torch.manual_seed(0)
    corners = 20 * torch.rand(2, 60, 2)
    boxes = torch.cat([corners, corners + 20 + 10 * torch.rand(2, 60, 2)], dim=2)
    scores, labels = torch.rand(2, 60), torch.randint(3, (2, 60))
    settings = DetectionSettings(
        score_threshold=threshold, soft_nms=soft, class_agnostic_nms=across, limit=limit
    )
    rows, lowered, valid = suppress(boxes, scores, labels, settings)
    for n in range(2):
        expected = one_by_one(boxes[n], scores[n], labels[n], settings)
        assert rows[n, valid[n]].tolist() == list(expected)
        assert lowered[n, valid[n]].tolist() == pytest.approx(list(expected.values()), abs=1e-6)
