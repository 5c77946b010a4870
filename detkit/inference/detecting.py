"""From a runner's detections to the `Prediction` that users get: thresholded, no empty masks."""

import dataclasses

import torch
from torch.nn import functional as F

from detkit.inference.loading import LoadedModel
from detkit.inference.results import Prediction, make_prediction
from detkit.structures import Instances, Size


def to_prediction(model: LoadedModel, objects: Instances, size: Size) -> Prediction:
    """Return the objects of an image of `size`. The runner's notices count what is left out."""
    settings = model.settings
    objects = objects.select(objects.scores > settings.predict.score_threshold)
    box_only = torch.tensor(settings.model.mask_head.box_only_labels, dtype=torch.int64)
    if objects.masks is not None and settings.predict.empty_masks == "drop":
        keep = _has_pixels(objects, model, size) | torch.isin(objects.labels, box_only)
        model.runner.notices.add(
            "Detections that were left out, as their mask is empty",
            int((~keep).sum()),
            "The model needs more training, or the objects are too thin for its masks. "
            "predict.empty_masks=keep keeps their boxes.",
        )
        objects = objects.select(keep)
    found = make_prediction(objects, model.classes, size, settings.model.attributes)
    if found.masks is None:
        return found
    return dataclasses.replace(found, has_mask=~torch.isin(found.labels, box_only))


def _has_pixels(objects: Instances, model: LoadedModel, size: Size) -> torch.Tensor:
    """Return bool [N]: whether each mask covers a pixel. Only the doubtful ones are pasted."""
    assert objects.masks is not None
    grids, sides = objects.masks, objects.boxes[:, 2:] - objects.boxes[:, :2]
    # A block of cells that is over a pixel wide keeps a pixel when it is interpolated.
    side = min(3, grids.shape[-1])
    has_block = (-F.max_pool2d(-grids[:, None], side, 1) > 0.5).flatten(1).any(1)
    has_pixels = has_block & (sides >= grids.shape[-1]).all(1)
    has_pixels[list(objects.fragments)] = False  # their grids are only previews
    masks = make_prediction(objects, model.classes, size).masks
    for row in (~has_pixels).nonzero()[:, 0].tolist():
        has_pixels[row] = bool(masks and masks.patch(row).pixels.any())
    return has_pixels
