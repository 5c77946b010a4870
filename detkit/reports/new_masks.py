"""The page of `add_masks`: the least certain masks, and the best of those that were left out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detkit.config.schema import Settings
from detkit.data.split import Split
from detkit.labelling.masking import NewMask
from detkit.reports.crops import Crop, image_reader
from detkit.reports.page import write_page

_KEPT, _LEFT_OUT = 120, 60  # pictures


def write_mask_report(
    path: Path,
    splits: Mapping[str, Split],
    masks: Sequence[NewMask],
    model: str,
    settings: Settings,
) -> None:
    """Write the page for the `masks` that `model` gave the objects of `splits`."""
    lowest, ranked = settings.add_masks.min_confidence, sorted(masks, key=lambda m: m.confidence)
    kept = [mask for mask in ranked if mask.confidence > lowest]
    left_out = [mask for mask in reversed(ranked) if mask.confidence <= lowest]
    read, figures = image_reader(settings.preprocess), dict[tuple[str, int], dict[str, Any]]()
    for role, index, rle, confidence in sorted(kept[:_KEPT] + left_out[:_LEFT_OUT]):
        split = splits[role]
        own = split.objects[index]
        image, box = int(own["image"]), split.corners(own[None])[0]
        figures[role, index] = {
            "picture": Crop(split, image, read(split, image), box, index).with_proposal(box, rle),
            "name": split.classes[own["label"]].name,
            "image": split.names[image],
            "confidence": confidence,
        }
    write_page(
        path,
        "new_masks.html",
        model=model,
        lowest=lowest,
        existing=sum(int(split.non_crowd["has_mask"].sum()) for split in splits.values()),
        kept_count=len(kept),
        left_out_count=len(left_out),
        kept=[figures[mask.role, mask.index] for mask in kept[:_KEPT]],
        left_out=[figures[mask.role, mask.index] for mask in left_out[:_LEFT_OUT]],
    )
