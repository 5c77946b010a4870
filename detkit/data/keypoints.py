"""Matches a split's keypoints to a model's by name."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from detkit.config.schema import KeypointHeadSettings
from detkit.config.schema.keypoints import COCO_SIGMAS, numbered_points
from detkit.data.checks.problems import Problems
from detkit.data.classes import normalize_name
from detkit.data.split import Keypoints, Split
from detkit.errors import InputError, abridge, suggest


def remap_keypoints(
    split: Split, head: KeypointHeadSettings, names: Sequence[str] | None, problems: Problems
) -> Split:
    """Return `split` with its keypoints in the order of `names`, and `head`'s OKS sigmas.

    If `names` is None, the split keeps its own keypoints.
    """
    if (source := split.keypoints) is None or not (names := names or source.names):
        return split
    rows = {normalize_name(name): row for row, name in enumerate(names)}
    rows |= {name: row for row, name in enumerate(names)}
    indices = [rows.get(name, rows.get(normalize_name(name), -1)) for name in source.names]
    if len(source.names) == len(names) and numbered_points(len(names)) in (
        source.names,
        list(names),
    ):
        indices = list(range(len(names)))
        pairs = [f"'{a}' is '{b}'" for a, b in zip(source.names, names, strict=True) if a != b]
        problems.add(split.file, "keypoints_by_position", pairs, len(pairs))
    renamed = {
        name: names[index] for name, index in zip(source.names, indices, strict=True) if index >= 0
    }
    points = np.zeros((len(source.points), len(names), 3))
    for column, (name, index) in enumerate(zip(source.names, indices, strict=True)):
        if index >= 0:
            points[:, index] = source.points[:, column]
        elif source.points[:, column, 2].any():
            problems.add(split.file, "keypoint_unknown", [f"'{name}'. {suggest(name, names)}"])

    if head.sigmas and len(head.sigmas) not in (1, len(names)):
        raise InputError(
            f"model.keypoint_head.sigmas has {len(head.sigmas)} values for the {len(names)} "
            f"keypoints of {split.file}: {abridge(names)}. Give one for each, or one for all."
        )
    is_like_coco = list(names) == numbered_points(len(COCO_SIGMAS))  # as pycocotools assumes
    scoring = KeypointHeadSettings(names=None if is_like_coco else list(names), sigmas=head.sigmas)
    remapped = Keypoints(
        list(names),
        points,
        [[renamed[a], renamed[b]] for a, b in source.edges if a in renamed and b in renamed],
        {c: [renamed[n] for n in listed if n in renamed] for c, listed in source.by_class.items()},
        indices or list(range(len(names))),
        scoring.point_sigmas,
        source.flip_pairs
        and [[renamed[a], renamed[b]] for a, b in source.flip_pairs if {a, b} <= renamed.keys()],
    )
    return dataclasses.replace(split, keypoints=remapped)
