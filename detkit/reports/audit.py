"""The page of `audit`: each suspect as a pair of crops, with a box to tick for its fix."""

import collections
import hashlib
import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detkit.config import schema
from detkit.config.compose import Config
from detkit.data.split import Split
from detkit.images.windowed import AnyImage
from detkit.labelling.fixes import Fix
from detkit.labelling.suspects import KINDS, Suspect
from detkit.reports.crops import Crop, image_reader
from detkit.reports.page import write_page
from detkit.utils.console import track

_ACTIONS = {
    "missing": "Add this {new}",
    "class": "Change {old} to {new}",
    "location": "Move or redraw this {old}",
    "spurious": "Remove this {old}",
}


def write_audit_report(
    path: Path,
    config: Config,
    settings: schema.Settings,
    splits: Mapping[str, Split],
    suspects: Sequence[Suspect],
    fixes: Sequence[Fix],
) -> None:
    """Write the page for the first `audit.shown` of `suspects`, each of which has a fix."""
    shown, read = suspects[: settings.audit.shown], image_reader(settings.preprocess)
    cards: list[dict[str, Any]] = [{}] * len(shown)
    by_image = sorted(range(len(shown)), key=lambda row: (shown[row].role, shown[row].image))
    for row in track(by_image, "Drawing the suspects"):
        split = splits[shown[row].role]
        cards[row] = _card(shown[row], fixes[row], split, read(split, shown[row].image))
    counts = collections.Counter(own.kind for own in shown)
    keys = [f"{k}={schema.show(v)}" for k, v in schema.select(config.user, ["data"]).items()]
    keys += ["model.keypoint_head.enabled=true"] * settings.model.keypoint_head.enabled
    write_page(
        path,
        "audit.html",
        script="audit.js",
        data=", ".join(dict.fromkeys(str(split.file) for split in splits.values())),
        model=settings.checkpoint,
        images=sum(map(len, splits.values())),
        objects=sum(len(split.non_crowd) for split in splits.values()),
        total=len(suspects),
        cards=cards,
        kinds=[("all", len(shown)), *((kind, counts[kind]) for kind in KINDS)],
        digest=hashlib.sha256(msgspec.json.encode(fixes)).hexdigest()[
            :16
        ],  # names the stored ticks
        command=shlex.join(
            ["detkit", "convert", *keys, "convert.fixes=fixes.json", "output_dir=corrected"]
        ),
    )


def _card(suspect: Suspect, fix: Fix, split: Split, image: AnyImage) -> dict[str, Any]:
    boxes = [] if suspect.box is None else [suspect.box]
    if suspect.subject is not None:
        boxes += list(split.corners(split.objects[[suspect.subject]]))
    both = np.r_[np.min(boxes, 0)[:2], np.max(boxes, 0)[2:]]
    crop = Crop(split, suspect.image, image, both, suspect.subject)
    old, new = (own.name if own else "nothing" for own in (fix.label, fix.proposal))
    id = "" if not fix.label or fix.label.annotation_id is None else fix.label.annotation_id
    return {
        "kind": suspect.kind,
        "score": suspect.score,
        "fix": json.dumps(msgspec.to_builtins(fix)),
        "action": _ACTIONS[suspect.kind].format(old=old, new=new),
        "label": old,
        "proposal": new,
        "before": crop.with_label() if fix.label else crop.plain(),
        "after": crop.with_proposal(boxes[0], suspect.mask) if fix.proposal else crop.plain(),
        "where": f"{fix.split}, {fix.image}" + (f", annotation {id}" if id != "" else ""),
    }
