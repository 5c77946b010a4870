"""How well a file of reduced precision agrees with its checkpoint."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from pycocotools import mask as coco_mask

from detkit.config.schema import Settings
from detkit.images.bands import LoadedImage
from detkit.inference.results import Prediction, make_prediction
from detkit.inference.runners import Runner
from detkit.ops.boxes import box_iou
from detkit.ops.pairing import mutual_best_matches
from detkit.structures import Category

log = logging.getLogger(__name__)

_MATCH_IOU, _MIN_AGREEMENT = 0.5, 0.9


def measure_agreement(
    reference: Runner,
    reduced: Runner,
    images: Iterable[LoadedImage],
    settings: Settings,
    classes: list[Category],
) -> dict[str, Any]:
    """Compare both runners on `images`, log the result, and return it for `model.json`.

    A detection of either above `predict.score_threshold` agrees if the other has it too, at any
    score: with its class, and a box IoU of 0.5.
    """
    threshold, count, shown, agreeing = settings.predict.score_threshold, 0, 0, 0
    pairs: dict[str, list[float]] = {"box_iou": [], "mask_iou": [], "score_difference": []}
    for image in images:
        size, count = (image.height, image.width), count + 1
        ours, theirs = (make_prediction(run(image), classes, size) for run in (reference, reduced))
        ious = box_iou(ours.boxes, theirs.boxes)
        allowed = (ious >= _MATCH_IOU) & (ours.labels[:, None] == theirs.labels)
        rows, others = mutual_best_matches(ious, allowed)
        is_shown = ours.scores[rows] > threshold, theirs.scores[others] > threshold
        shown += len(ours.above(threshold)) + len(theirs.above(threshold))
        agreeing += int(is_shown[0].sum() + is_shown[1].sum())
        for row, other in torch.stack([rows, others], 1)[is_shown[0] | is_shown[1]].tolist():
            pairs["box_iou"].append(float(ious[row, other]))
            pairs["score_difference"].append(abs(float(ours.scores[row] - theirs.scores[other])))
            pairs["mask_iou"] += _mask_iou(ours[row], theirs[other])
    means = {name: round(float(np.mean(values)), 4) for name, values in pairs.items() if values}
    share = round(agreeing / shown, 4) if shown else None
    result = {"images": count, "detections": (shown + 1) // 2, "agreement": share, **means}
    _report(result, means, settings)
    return result


def _mask_iou(first: Prediction, second: Prediction) -> list[float]:
    """Return the IoU of two detections' masks, if they have any pixels."""
    runs = [own.masks.runs(0) for own in (first, second) if own.masks is not None]
    if not any(own.area for own in runs):
        return []
    a, b = (own.to_rle(*first.size) for own in runs)
    return [float(coco_mask.iou([a], [b], [0])[0, 0])]


def _report(result: dict[str, Any], means: dict[str, float], settings: Settings) -> None:
    precision, share = settings.export.precision, result["agreement"]
    if share is None:
        log.warning(
            "Nothing scores above predict.score_threshold in these images, so what %s loses is "
            "unknown. Give images that show the model's objects: input=PATH.",
            precision,
        )
        return
    log.log(
        logging.INFO if share >= _MIN_AGREEMENT else logging.WARNING,
        "In %s, %.1f%% of %d detections in %d images agree with the checkpoint's, with a mean %s. "
        "For the AP that is lost, run `eval` on both files.",
        *(precision, 100 * share, result["detections"], result["images"]),
        ", ".join(
            f"{k.replace('_iou', ' IoU').replace('_', ' ')} of {v:.3f}" for k, v in means.items()
        ),
    )
