"""Transfer learning: adapts a checkpoint's weights to a model with other classes, heads or neck."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

from torch import Tensor

from detkit.checkpoint.convert.renaming import BOX, KEYPOINT, MASK
from detkit.checkpoint.format import Checkpoint
from detkit.checkpoint.restore import OBJECTNESS, load_weights
from detkit.config import schema
from detkit.config.schema import FoundationSettings, KeypointHeadSettings, Trait
from detkit.data.classes import match_classes, normalize_name
from detkit.errors import abridge
from detkit.models.backbones.stem import adapt_kernel
from detkit.models.necks.custom import CustomNeck
from detkit.models.rcnn import RCNN
from detkit.models.roi_heads.extra_head import ExtraHead
from detkit.structures import EXTRA_PREFIX, Category

log = logging.getLogger(__name__)

Weights = dict[str, Tensor]

_BRANCHES = "roi_heads.branches"
_FOUNDATION = "backbone.foundation"


def inherited_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings that a new run inherits with these weights.

    Its preset and its data decide all others, including the rules for resizing and mask pasting,
    which must be those that it is trained with.
    """
    stored = checkpoint.settings
    inherited = schema.with_trait(stored, Trait.INHERITED)
    for key, value in schema.with_trait(stored, Trait.INHERITED_IF_ON).items():
        if value if isinstance(value, bool) else stored.get(f"{key.rpartition('.')[0]}.enabled"):
            inherited[key] = value
    return inherited


def has_foundation(checkpoint: Checkpoint, settings: FoundationSettings) -> bool:
    """Return whether the checkpoint holds the foundation model that `settings` describe."""
    keys = ("enabled", "name", "pretrained", "blocks", "replaces_stages")
    return all(
        checkpoint.settings.get(f"model.foundation.{key}") == getattr(settings, key) for key in keys
    )


def lacks_stages(checkpoint: Checkpoint, settings: FoundationSettings) -> bool:
    """Return whether a foundation model replaced backbone stages that `settings` keep."""
    stored = checkpoint.settings
    was_replaced = all(stored.get(f"model.foundation.{k}") for k in ("enabled", "replaces_stages"))
    return was_replaced and not (settings.enabled and settings.replaces_stages)


def adapt_heads(model: RCNN, checkpoint: Checkpoint) -> Weights:
    """Return the checkpoint's weights adapted to `model`'s box, mask and keypoint heads.

    Per-class rows are left in the checkpoint's class order.
    """
    initial, weights, stored = model.state_dict(), dict(checkpoint.weights), checkpoint.settings
    heads = _box_heads(initial)
    _map_box_heads(weights, heads)
    shared_boxes = stored.get("model.box_head.class_agnostic") or stored.get(
        "model.cascade.enabled"
    )
    outputs = [(head, "deltas", shared_boxes) for head in heads]
    if f"{MASK}.classes.bias" in initial.keys() & weights.keys():
        outputs.append((MASK, "classes", stored.get("model.mask_head.class_agnostic")))
    for head, layer, was_shared in outputs:
        if bool(was_shared) == (layer in model.get_submodule(head).rows_per_class):  # type: ignore[operator]
            log.info(
                "%s.%s is initialised at random, as only one model has it per class.", head, layer
            )
            weights |= {k: v for k, v in initial.items() if k.startswith(f"{head}.{layer}.")}
    if f"{KEYPOINT}.points.bias" in initial.keys() & weights.keys():
        old_names = KeypointHeadSettings(names=stored.get("model.keypoint_head.names")).points
        _transfer_keypoints(weights, initial, old_names, model.get_submodule(KEYPOINT).names)  # type: ignore[arg-type]
    return weights


def _box_heads(weights: Weights) -> list[str]:
    """Return the module names of the box head, or of each cascade stage, in `weights`."""
    pattern = re.compile(rf"({re.escape(BOX)}(\.stages\.\d+)?)\.classes\.weight")
    return sorted(match[1] for key in weights if (match := pattern.fullmatch(key)))


def _map_box_heads(weights: Weights, heads: list[str]) -> None:
    """Give each of `heads` the weights of the trained head at its index, or else of the last."""
    sources = _box_heads(weights)
    if not sources or sources == heads:
        return
    log.info("%d box heads are initialised from the file's %d.", len(heads), len(sources))
    trained = {key: weights.pop(key) for key in list(weights) if key.startswith(f"{BOX}.")}
    for index, head in enumerate(heads):
        source = sources[min(index, len(sources) - 1)]
        for key, value in trained.items():
            if key.startswith(f"{source}."):
                weights[head + key.removeprefix(source)] = value


def _transfer_keypoints(
    weights: Weights, initial: Weights, old_names: list[str], names: list[str]
) -> None:
    """Keep the output channels of the keypoints that both models name; initialise the others."""
    rows = {normalize_name(name): row for row, name in enumerate(old_names)}
    carried = {
        row: rows[normalize_name(name)]
        for row, name in enumerate(names)
        if normalize_name(name) in rows
    }
    for key, axis in ((f"{KEYPOINT}.points.weight", 1), (f"{KEYPOINT}.points.bias", 0)):
        old, new = weights.get(key), initial[key].clone()
        expected = (*new.shape[:axis], len(old_names), *new.shape[axis + 1 :])
        if old is not None and old.shape == expected:  # or else loading reports it
            for to, source in carried.items():
                new.select(axis, to).copy_(old.select(axis, source))
            weights[key] = new
    log.info("%d of %d keypoints carry over.", len(carried), len(names))


def transfer_weights(
    model: RCNN, classes: Sequence[Category], checkpoint: Checkpoint, name: str
) -> None:
    """Initialise `model`, whose class table is `classes`, from the checkpoint called `name`."""
    initial, weights = model.state_dict(), adapt_heads(model, checkpoint)
    _transfer_classes(model, weights, classes, checkpoint, name)
    _transfer_stem(weights, initial, checkpoint, len(model.normalize.mean))
    for section in _mismatched_modules(model, weights, checkpoint):
        for key in schema.select(weights, [section]):
            del weights[key]
        weights.update(schema.select(initial, [section]))
    load_weights(model, weights, name)


def _transfer_stem(
    weights: Weights, initial: Weights, checkpoint: Checkpoint, channels: int
) -> None:
    """Adapt the backbone's first convolutions to a model of `channels` input channels."""
    stored = schema.to_settings(schema.select(checkpoint.settings, ["preprocess"])).preprocess
    if stored.channels == channels:
        return
    for key, new in schema.select(initial, ["backbone"]).items():
        old = weights.get(key, new)
        if new.ndim == 4 and old.shape[1:2] == (stored.channels,) and new.shape[1] == channels:
            weights[key] = adapt_kernel(old, channels)
    log.info("The first layer is adapted from %d input channels to %d.", stored.channels, channels)


def _transfer_classes(
    model: RCNN, weights: Weights, classes: Sequence[Category], checkpoint: Checkpoint, name: str
) -> None:
    """Keep the output rows of the classes that both models name, and initialise the others."""
    initial, carried = model.state_dict(), match_classes(classes, checkpoint.classes, by_id=False)
    for prefix, module in model.named_modules():
        for layer, rows in getattr(module, "rows_per_class", {}).items():
            for key in (f"{prefix}.{layer}.weight", f"{prefix}.{layer}.bias"):
                old, new = weights.get(key), initial[key].clone()
                background_rows = len(new) - rows * len(classes)  # 1 for class logits, or else 0
                expected = (rows * len(checkpoint.classes) + background_rows, *new.shape[1:])
                if old is None or old.shape != expected:
                    continue  # for `load_weights` to report
                for to, source in carried.items():
                    new[rows * to : rows * (to + 1)] = old[rows * source : rows * (source + 1)]
                # The background logit has a meaning only beside the classes it was trained with.
                if background_rows and carried:
                    new[-background_rows:] = old[-background_rows:]
                weights[key] = new
    kept = f": {abridge(classes[label].name for label in carried)}" if carried else ""
    log.info("%d of %d classes carry over from %s%s.", len(carried), len(classes), name, kept)


def _mismatched_modules(model: RCNN, weights: Weights, checkpoint: Checkpoint) -> Iterator[str]:
    """Yield the names of the modules that cannot take the checkpoint's weights, and log why."""
    initial = model.state_dict()

    def shapes(state: Weights, section: str) -> dict[str, Any]:
        return {k: getattr(v, "shape", None) for k, v in schema.select(state, [section]).items()}

    branches = {key.split(".")[2] for key in schema.select(initial | weights, [_BRANCHES])}
    for branch in sorted(branches):
        section, head = f"{_BRANCHES}.{branch}", branch.removeprefix(EXTRA_PREFIX)
        ours, theirs, is_extra = shapes(initial, section), shapes(weights, section), head != branch
        if not ours:
            cause = "model.extra_heads lacks it" if is_extra else f"model.{head}_head.enabled=false"
            log.warning("The %s head is not needed, as %s.", head, cause)
        elif not theirs:
            log.info("The %s head is initialised at random, as the file has none.", head)
        elif is_extra and ours != theirs:
            log.info(
                "The %s head is initialised at random, as its layers differ from the file's.", head
            )
        elif is_extra and (changed := _changed_attributes(model, section, checkpoint)):
            log.info(
                "The %s head is initialised at random, as the file has other values for %s.",
                *(head, abridge(changed)),
            )
        else:
            continue
        yield section
    for part, key in (("detail", "detail"), ("scorer", "scoring")):
        section = f"{MASK}.{part}"
        if shapes(initial, section) != shapes(weights, section):
            log.info("The layers of model.mask_head.%s are not taken from the file.", key)
            yield section
    foundation = model.backbone.foundation
    if foundation and not has_foundation(checkpoint, foundation.settings):
        log.info("The foundation model is new to these weights; what it adds starts as zero.")
        yield _FOUNDATION
    elif not foundation and shapes(weights, _FOUNDATION):
        log.warning("The foundation model is left out, although the other layers relied on it.")
        yield _FOUNDATION
    if lacks_stages(checkpoint, foundation.settings if foundation else FoundationSettings()):
        log.info("The backbone's later stages are not in the file, and start as in a new model.")
        for section in ("backbone.body", "neck.laterals"):
            ours, theirs = shapes(initial, section), shapes(weights, section)
            yield from (key for key in ours if theirs.get(key) != ours[key])
    is_custom = isinstance(model.neck, CustomNeck) or checkpoint.settings.get("model.fpn.custom")
    if is_custom and shapes(initial, "neck") != shapes(weights, "neck"):
        log.info("The neck is initialised at random, as its layers differ from the file's.")
        yield "neck"
    if OBJECTNESS in weights and shapes(initial, OBJECTNESS) != shapes(weights, OBJECTNESS):
        log.info("The RPN's output layers are initialised at random, as the anchor count differs.")
        yield from ("rpn.head.objectness", "rpn.head.deltas")


def _changed_attributes(model: RCNN, head: str, checkpoint: Checkpoint) -> list[str]:
    """Return the attributes whose indices mean other values to `head` than in the checkpoint."""
    table = cast(ExtraHead, model.get_submodule(head)).attributes
    stored = checkpoint.settings["model.attributes"] or {}
    return [name for name, values in table.items() if stored.get(name, values) != values]
