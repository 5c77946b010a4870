"""Transfer learning: fits a checkpoint's weights to a model with other classes, heads or neck."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from detkit.checkpoint.convert.renaming import BOX, KEYPOINT, MASK
from detkit.checkpoint.format import Checkpoint
from detkit.checkpoint.restore import OBJECTNESS, load_weights
from detkit.config import schema
from detkit.config.schema import KeypointHeadSettings, Trait
from detkit.data.classes import match_classes, normalize_name
from detkit.errors import abridge
from detkit.models.necks.custom import CustomNeck
from detkit.models.rcnn import RCNN
from detkit.structures import EXTRA_PREFIX, Category

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]

_BRANCHES = "roi_heads.branches"


def inherited_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings that a new run takes over with these weights.

    Its preset and its data decide the rest, among it the rules for resizing and pasting, which
    must be those that it is trained with.
    """
    stored = checkpoint.settings
    inherited = schema.with_trait(stored, Trait.INHERITED)
    for key, value in schema.with_trait(stored, Trait.INHERITED_IF_ON).items():
        if value if isinstance(value, bool) else stored.get(f"{key.rpartition('.')[0]}.enabled"):
            inherited[key] = value
    return inherited


def adapt_heads(model: RCNN, checkpoint: Checkpoint) -> Weights:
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
    rows = {normalize_name(name): row for row, name in enumerate(before)}
    carried = {
        row: rows[normalize_name(name)]
        for row, name in enumerate(names)
        if normalize_name(name) in rows
    }
    for key, axis in ((f"{KEYPOINT}.points.weight", 1), (f"{KEYPOINT}.points.bias", 0)):
        old, new = weights.get(key), own[key].clone()
        expected = (*new.shape[:axis], len(before), *new.shape[axis + 1 :])
        if old is not None and old.shape == expected:  # or else loading reports it
            for to, source in carried.items():
                new.select(axis, to).copy_(old.select(axis, source))
            weights[key] = new
    log.info("%d of %d keypoints carry over.", len(carried), len(names))


def transfer_weights(
    model: RCNN, classes: Sequence[Category], checkpoint: Checkpoint, name: str
) -> None:
    """Initialise `model`, whose class table is `classes`, from the checkpoint called `name`."""
    own, weights = model.state_dict(), adapt_heads(model, checkpoint)
    _carry_classes(model, weights, classes, checkpoint, name)
    for section in _parts_that_differ(model, weights, checkpoint):
        for key in schema.select(weights, [section]):
            del weights[key]
        weights.update(schema.select(own, [section]))
    load_weights(model, weights, name)


def _carry_classes(
    model: RCNN, weights: Weights, classes: Sequence[Category], checkpoint: Checkpoint, name: str
) -> None:
    """Keep the output rows of the classes that both models name, and initialise the others."""
    own, carried = model.state_dict(), match_classes(classes, checkpoint.classes, by_id=False)
    for prefix, module in model.named_modules():
        for layer, rows in getattr(module, "rows_per_class", {}).items():
            for key in (f"{prefix}.{layer}.weight", f"{prefix}.{layer}.bias"):
                old, new = weights.get(key), own[key].clone()
                rest = len(new) - rows * len(classes)  # the background's
                expected = (rows * len(checkpoint.classes) + rest, *new.shape[1:])
                if old is None or old.shape != expected:
                    continue  # for `load_weights` to report
                for to, source in carried.items():
                    new[rows * to : rows * (to + 1)] = old[rows * source : rows * (source + 1)]
                if rest and carried:  # its logit has a meaning only beside those it learnt with
                    new[-rest:] = old[-rest:]
                weights[key] = new
    kept = f": {abridge(classes[label].name for label in carried)}" if carried else ""
    log.info("%d of %d classes carry over from %s%s.", len(carried), len(classes), name, kept)


def _parts_that_differ(model: RCNN, weights: Weights, checkpoint: Checkpoint) -> Iterator[str]:
    """Yield, and announce, the modules that cannot take the checkpoint's weights."""
    own = model.state_dict()

    def shapes(state: Weights, section: str) -> dict[str, Any]:
        return {k: getattr(v, "shape", None) for k, v in schema.select(state, [section]).items()}

    branches = {key.split(".")[2] for key in schema.select(own | weights, [_BRANCHES])}
    for branch in sorted(branches):
        section, head = f"{_BRANCHES}.{branch}", branch.removeprefix(EXTRA_PREFIX)
        ours, theirs, is_extra = shapes(own, section), shapes(weights, section), head != branch
        if not ours:
            cause = "model.extra_heads lacks it" if is_extra else f"model.{head}_head.enabled=false"
            log.warning("The %s head is not needed, as %s.", head, cause)
        elif not theirs:
            log.info("The %s head starts at random, as the file has none.", head)
        elif is_extra and ours != theirs:
            log.info("The %s head starts at random, as the file's has other layers.", head)
        else:
            continue
        yield section
    is_custom = isinstance(model.neck, CustomNeck) or checkpoint.settings.get("model.fpn.custom")
    if is_custom and shapes(own, "neck") != shapes(weights, "neck"):
        log.info("The neck starts at random, as the file's has other layers.")
        yield "neck"
    if OBJECTNESS in weights and shapes(own, OBJECTNESS) != shapes(weights, OBJECTNESS):
        log.info("The RPN's output layers start at random, as the number of anchors differs.")
        yield from ("rpn.head.objectness", "rpn.head.deltas")
