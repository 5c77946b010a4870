"""Baseline models of other frameworks with seeded weights, and the matching of detections."""

import re
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import detkit
from detkit.benchmark.model_pair import seed_weights

MODELS = {
    "mask_v1": detection.maskrcnn_resnet50_fpn,
    "mask_v2": detection.maskrcnn_resnet50_fpn_v2,
    "faster_v1": detection.fasterrcnn_resnet50_fpn,
    "faster_v2": detection.fasterrcnn_resnet50_fpn_v2,
}


def torchvision_model(kind, num_classes=91, **options):
    options |= {"weights": None, "weights_backbone": None, "num_classes": num_classes}
    model = seed_weights(lambda: MODELS[kind](**options))
    if kind.endswith("v1"):  # without norms in its heads, its scores would saturate on a photo
        model.roi_heads.box_predictor.cls_score.weight.data *= 0.35
    return model


def small_torchvision_model(num_classes=4, **options):
    """Return torchvision's Mask R-CNN v1 on a ResNet-18, with frozen norms."""

    def make():
        backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
        return detection.MaskRCNN(backbone, num_classes, **options)

    return seed_weights(make)


def with_classes(state, count):
    """Return a torchvision state dict with its class-sized layers redrawn for `count` classes."""
    rows = {"cls_score": 1, "box_predictor.bbox_pred": 4, "mask_fcn_logits": 1}
    generator = torch.Generator().manual_seed(0)
    return state | {
        key: 0.01 * torch.randn(per_class * (count + 1), *value.shape[1:], generator=generator)
        for key, value in state.items()
        for part, per_class in rows.items()
        if part in key
    }


def to_detectron2(state):
    """Return a torchvision v1 state dict with detectron2's key names and class order."""
    steps = [
        (r"body\.conv1", "bottom_up.stem.conv1"),
        (r"body\.bn1", "bottom_up.stem.conv1.norm"),
        (r"body\.layer(\d)", lambda m: f"bottom_up.res{int(m[1]) + 1}"),
        (r"\.bn(\d)", r".conv\1.norm"),
        (r"downsample\.0", "shortcut"),
        (r"downsample\.1", "shortcut.norm"),
        (r"fpn\.inner_blocks\.(\d)\.0", lambda m: f"fpn_lateral{int(m[1]) + 2}"),
        (r"fpn\.layer_blocks\.(\d)\.0", lambda m: f"fpn_output{int(m[1]) + 2}"),
        (r"rpn\.head\.conv\.0\.0", "proposal_generator.rpn_head.conv"),
        (r"rpn\.head\.cls_logits", "proposal_generator.rpn_head.objectness_logits"),
        (r"rpn\.head\.bbox_pred", "proposal_generator.rpn_head.anchor_deltas"),
        (r"box_head\.fc(\d)", lambda m: f"box_head.fc{int(m[1]) - 5}"),
        (r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}"),
        (r"mask_predictor\.conv5_mask", "mask_head.deconv"),
        (r"mask_predictor\.mask_fcn_logits", "mask_head.predictor"),
    ]
    renamed = {}
    for key, value in state.items():
        for pattern, replacement in steps:
            key = re.sub(pattern, replacement, key)
        if "cls_score" in key:
            value = torch.cat([value[1:], value[:1]])
        elif "predictor" in key:
            value = value[4:] if "bbox_pred" in key else value[1:]
        renamed[key] = value
    return renamed


class Found(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    ids: np.ndarray
    masks: list | None
    keypoints: np.ndarray | None = None


def ours(checkpoint, image, settings=None):
    settings = {"predict.empty_masks": "keep", **(settings or {})}  # as the other frameworks do
    predictor = detkit.Predictor(checkpoint, 0.05, device="cpu", settings=settings)
    found = predictor(image)
    ids = np.array([predictor.classes[label].id for label in found.labels.tolist()])
    masks = None if found.masks is None else [mask.numpy() for mask in found.masks]
    points = None if found.keypoints is None else found.keypoints.numpy()
    return Found(found.boxes.numpy(), found.scores.numpy(), ids, masks, points)


@torch.no_grad()
def torchvisions(model, image):
    (found,) = model([torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255])
    masks = list(found["masks"][:, 0].numpy() >= 0.5) if "masks" in found else None
    points = found["keypoints"].numpy() if "keypoints" in found else None
    return Found(*(found[key].numpy() for key in ("boxes", "scores", "labels")), masks, points)


def matched_share(first, second):
    """Return the share of detections that match one to one, out of the longer list.

    A match has the same class, and agrees to 0.1 px, 1e-3 in score and a mask IoU of 0.98. All
    its keypoints agree to 0.5 px.
    """
    assert (first.masks is None) == (second.masks is None)
    taken = set()
    for row in range(len(first.scores)):
        near = np.abs(second.boxes - first.boxes[row]).max(1) <= 0.1
        near &= (np.abs(second.scores - first.scores[row]) <= 1e-3) & (second.ids == first.ids[row])
        if first.keypoints is not None:
            near &= np.abs(second.keypoints - first.keypoints[row])[..., :2].max((1, 2)) <= 0.5
        for other in set(np.flatnonzero(near)) - taken:
            if first.masks is not None:
                a, b = first.masks[row], second.masks[other]
                if (a & b).sum() < 0.98 * (a | b).sum():
                    continue
            taken.add(other)
            break
    return len(taken) / max(len(first.scores), len(second.scores))


def drawn_image(shapes):
    image = Image.open(min(shapes.rglob("*.[jp][pn]g"))).convert("RGB")
    return image.resize((173, 131))
