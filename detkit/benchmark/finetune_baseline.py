"""The `finetune` suite's baseline: torchvision's model, at the size of `finetune_lite`."""

import math
import time
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from torch.nn import functional as F
from torchvision.models import detection, resnet18
from torchvision.models.detection import faster_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d

from detkit.config.schema import PreprocessSettings
from detkit.data.loading import TrainingData
from detkit.data.pipeline.dataset import load_example
from detkit.data.pipeline.transforms import resize_and_crop
from detkit.data.rasterizing import encode as encode
from detkit.data.split import Split
from detkit.data.statistics import resized_boxes, sqrt_areas
from detkit.evaluation.evaluator import read_labelled_image
from detkit.evaluation.metrics import find_tasks, score
from detkit.images.resizing import resized_size, to_tensor
from detkit.ops.masks import MaskPatch

_LR, _WARMUP_STEPS = 1e-3, 50


def _baseline_sizes(split: Split) -> tuple[PreprocessSettings, int]:
    """Return a fair image size (no upscaling) and smallest anchor size for the baseline."""
    side = int(min(320, np.median(split.sizes.min(1))))
    preprocess = PreprocessSettings(short_side=side, max_long_side=2 * side)
    small = np.percentile(sqrt_areas(resized_boxes(split, preprocess)), 5)
    return preprocess, int(np.clip(2 ** math.floor(math.log2(small)), 8, 32))


def _slim_model(split: Split, preprocess: PreprocessSettings, anchor: int) -> Any:
    body = resnet18(norm_layer=FrozenBatchNorm2d)
    body.load_state_dict(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
    for part in (body.conv1, body.layer1):
        part.requires_grad_(False)
    layers = {f"layer{n + 1}": str(n) for n in range(4)}
    classes = len(split.classes) + 1
    options = {
        "backbone": BackboneWithFPN(body, layers, [64, 128, 256, 512], 64),
        "min_size": preprocess.short_side,
        "max_size": preprocess.max_long_side,
        "rpn_anchor_generator": AnchorGenerator(
            [[anchor << n] for n in range(5)], [[0.5, 1, 2]] * 5
        ),
        **{
            f"rpn_{when}_nms_top_n_{mode}": 500
            for when in ("pre", "post")
            for mode in ("train", "test")
        },
        "box_head": faster_rcnn.TwoMLPHead(64 * 49, 256),
        "box_predictor": faster_rcnn.FastRCNNPredictor(256, classes),
        "box_batch_size_per_image": 128,
    }
    if not split.has_masks:
        return detection.FasterRCNN(**options)
    return detection.MaskRCNN(
        **options,
        mask_head=mask_rcnn.MaskRCNNHeads(64, (64, 64, 64), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(64, 64, classes),
    )


def _resized_example(split: Split, index: int, preprocess: PreprocessSettings) -> dict[str, Any]:
    """Return an image with its targets. The masks are the labels' own, and not detkit's grids."""
    size = resized_size(split.size_of(index), preprocess)
    example = resize_and_crop(load_example(split, index, None, False), size, (0, 0), size)
    boxes = torch.from_numpy(example.boxes)
    item = {"image": to_tensor(example.image).contiguous(), "boxes": boxes}
    item["labels"] = torch.from_numpy(example.labels) + 1
    if split.has_masks:
        assert example.outlines is not None
        item["masks"] = torch.zeros(len(boxes), *size, dtype=torch.uint8)
        frame = split.size_of(index)
        for row in np.flatnonzero(example.has_mask).tolist():
            shape = split.shapes.segmentation(example.outlines.rows[row], *frame)
            mask = torch.from_numpy(coco_mask.decode(encode(shape, *frame)))[None, None].float()
            item["masks"][row] = F.interpolate(mask, size, mode="area")[0, 0] >= 0.5
    return item


def _flipped(item: dict[str, Any]) -> dict[str, Any]:
    boxes = item["boxes"].clone()
    boxes[:, [0, 2]] = item["image"].shape[2] - boxes[:, [2, 0]]
    return (
        item
        | {"boxes": boxes}
        | {key: item[key].flip(2) for key in ("image", "masks") if key in item}
    )


def train_baseline(
    data: TrainingData, seconds: float, device: torch.device
) -> tuple[Any, dict[str, Any]]:
    """Train the torchvision baseline for `seconds`, not counting loading and validation."""
    preprocess, anchor = _baseline_sizes(data.train)
    model = _slim_model(data.train, preprocess, anchor).to(device).train()
    items = [_resized_example(data.train, index, preprocess) for index in range(len(data.train))]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, _LR, weight_decay=0.05)
    order: list[int] = []
    start, steps = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / seconds) < 1:
        steps += 1
        lr = _LR * min(1, steps / _WARMUP_STEPS) * (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = lr
        while len(order) < 2:
            order += torch.randperm(len(items)).tolist()
        batch = [items[order.pop(0)] for _ in range(2)]
        batch = [_flipped(item) if torch.rand(()) < 0.5 else item for item in batch]
        targets = [{key: value.to(device) for key, value in item.items()} for item in batch]
        losses = model([target.pop("image") / 255 for target in targets], targets)
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
    details = {
        "peer_steps": steps,
        "peer_short_side": preprocess.short_side,
        "peer_smallest_anchor": anchor,
    }
    return model.eval(), details


@torch.no_grad()
def score_baseline(
    model: Any, split: Split, has_masks: bool, device: torch.device
) -> dict[str, Any]:
    results = []
    for index in range(len(split)):
        image = read_labelled_image(split, index, None)
        # Resized as in training; the model's own resizing would not antialias.
        preprocess = PreprocessSettings(
            short_side=model.transform.min_size[0], max_long_side=model.transform.max_size
        )
        size = resized_size(split.size_of(index), preprocess)
        pixels = to_tensor(image.resize(size[::-1], Image.Resampling.BILINEAR)).to(device) / 255
        batch, _ = model.transform([pixels])
        features = model.backbone(batch.tensors)
        found, _ = model.roi_heads(features, model.rpn(batch, features)[0], batch.image_sizes)
        (found,) = model.transform.postprocess(found, batch.image_sizes, [split.size_of(index)])
        for row, (x1, y1, x2, y2) in enumerate(found["boxes"].tolist()):
            entry: dict[str, Any] = {
                "image_id": index + 1,
                "category_id": int(found["labels"][row]),
            }
            entry |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": float(found["scores"][row])}
            if has_masks:
                mask = MaskPatch((found["masks"][row, 0] >= 0.5).cpu().numpy(), 0, 0)
                entry["segmentation"] = mask.to_rle(*split.size_of(index))
            results.append(entry)
    truth = split.to_coco()
    return {
        task: score(truth, results, task).metrics for task in find_tasks(truth, results, has_masks)
    }
