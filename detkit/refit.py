"""Fits trained weights to other kinds of head: a cascade, shared outputs, or another skeleton."""

import logging
import re

from torch import Tensor

from detkit.checkpoint.format import Checkpoint
from detkit.checkpoint.renaming import BOX, KEYPOINT, MASK
from detkit.data.classes import fold
from detkit.models.rcnn import RCNN
from detkit.settings import KeypointHeadSettings

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]


def refit_heads(model: RCNN, checkpoint: Checkpoint) -> Weights:
    """The checkpoint's weights under `model`'s names. Rows by class are left as they are."""
    own, weights, stored = model.state_dict(), dict(checkpoint.weights), checkpoint.settings
    heads = _box_heads(own)
    _spread_box_heads(weights, heads)
    shared_boxes = stored.get("model.box_head.class_agnostic") or stored.get(
        "model.cascade.enabled"
    )
    outputs = [(head, "deltas", shared_boxes) for head in heads]
    if f"{MASK}.classes.bias" in own.keys() & weights.keys():
        outputs.append((MASK, "classes", stored.get("model.mask_head.class_agnostic")))
    for head, layer, was_shared in outputs:
        if bool(was_shared) == (layer in model.get_submodule(head).rows_per_class):  # type: ignore[operator]
            log.info("%s.%s starts at random, as only one model has it by class.", head, layer)
            weights |= {k: v for k, v in own.items() if k.startswith(f"{head}.{layer}.")}
    if f"{KEYPOINT}.points.bias" in own.keys() & weights.keys():
        before = KeypointHeadSettings(names=stored.get("model.keypoint_head.names")).points
        _carry_points(weights, own, before, model.get_submodule(KEYPOINT).names)  # type: ignore[arg-type]
    return weights


def _box_heads(weights: Weights) -> list[str]:
    pattern = re.compile(rf"({re.escape(BOX)}(\.stages\.\d+)?)\.classes\.weight")
    return sorted(match[1] for key in weights if (match := pattern.fullmatch(key)))


def _spread_box_heads(weights: Weights, heads: list[str]) -> None:
    """Each of `heads` starts from the trained head in its place, or else from the last one."""
    sources = _box_heads(weights)
    if not sources or sources == heads:
        return
    log.info("%d box heads start from the file's %d.", len(heads), len(sources))
    trained = {key: weights.pop(key) for key in list(weights) if key.startswith(f"{BOX}.")}
    for place, head in enumerate(heads):
        source = sources[min(place, len(sources) - 1)]
        for key, value in trained.items():
            if key.startswith(f"{source}."):
                weights[head + key.removeprefix(source)] = value


def _carry_points(weights: Weights, own: Weights, before: list[str], names: list[str]) -> None:
    rows = {fold(name): row for row, name in enumerate(before)}
    carried = {row: rows[fold(name)] for row, name in enumerate(names) if fold(name) in rows}
    for key, axis in ((f"{KEYPOINT}.points.weight", 1), (f"{KEYPOINT}.points.bias", 0)):
        old, new = weights.get(key), own[key].clone()
        expected = (*new.shape[:axis], len(before), *new.shape[axis + 1 :])
        if old is not None and old.shape == expected:  # or else loading reports it
            for to, source in carried.items():
                new.select(axis, to).copy_(old.select(axis, source))
            weights[key] = new
    log.info("%d of %d keypoints carry over.", len(carried), len(names))
