"""Imports another framework's file as a `Checkpoint`, and logs the settings that were assumed."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from detkit.checkpoint.convert import from_detectron2, from_torchvision
from detkit.checkpoint.convert.architecture import count_classes, read_architecture
from detkit.checkpoint.convert.coco_classes import COCO_CLASSES, LAST_ID
from detkit.checkpoint.convert.renaming import StateDictMismatch
from detkit.checkpoint.format import Checkpoint, describe_model
from detkit.checkpoint.restore import OBJECTNESS
from detkit.checkpoint.unpickling import SAVE_HINT, as_tensor
from detkit.checkpoint.zoo.published import PublishedWeights, identify
from detkit.config import schema
from detkit.config.schema.keypoints import COCO_SIGMAS
from detkit.errors import InputError, abridge
from detkit.structures import Category

log = logging.getLogger(__name__)

_CONVERTERS = (from_torchvision, from_detectron2)
_WRAPPERS = ("model", "model_state_dict", "state_dict")
_PREFIXES = ("module.", "_orig_mod.", "model.")  # of DDP, `torch.compile` and Lightning
_WRAPPED_PART = r"\b(module|_orig_mod)\."

_LOGGED_KEYS = (
    "model.anchors.sizes",
    "model.anchors.aspect_ratios",
    "model.backbone.norm_eps",
    "model.backbone.stride_in_1x1",
    "preprocess.short_side",
    "preprocess.max_long_side",
    "preprocess.channel_order",
)


def import_content(content: Any, path: Path, class_names: Sequence[str] | None) -> Checkpoint:
    """Convert the loaded `content` of a torchvision or detectron2 file to a `Checkpoint`.

    `path` is used in messages, and hashed to recognise published weights. `class_names` are in the
    model's order, without the background.
    """
    state = _find_state_dict(content)
    if any(re.sub(_WRAPPED_PART, "", key).endswith(OBJECTNESS) for key in state):
        raise InputError(
            f"{path} is only the state_dict of a detkit model. {SAVE_HINT} To get that model, "
            "call detkit.build_model as before, and then load_state_dict."
        )
    converter = next((each for each in _CONVERTERS if each.recognises(state)), None)
    if converter is None:
        found = state or (content if isinstance(content, Mapping) else [type(content).__name__])
        raise InputError(
            f"{path} is neither a detkit checkpoint nor a torchvision or detectron2 R-CNN. It "
            f"holds: {abridge(found) or 'nothing'}. Pass backbone-only weights as "
            "model.backbone.pretrained."
        )
    try:
        weights, values = converter.convert(state)
        values |= read_architecture(weights)
        count = count_classes(weights)
    except (StateDictMismatch, IndexError, RuntimeError) as error:  # the last two: invalid shapes
        raise InputError(
            f"{path} is a {converter.NAME} model, but not a Faster, Mask, Cascade or Keypoint "
            f"R-CNN with a ResNet and an FPN: {abridge(error.args)}."
        ) from None

    is_person = count == 1 and values.get("model.keypoint_head.names") == list(COCO_SIGMAS)
    published = identify(path) if is_person or count in (len(COCO_CLASSES), LAST_ID) else None
    values |= {"model.backbone.norm_eps": 1e-5} | dict(published.settings if published else {})
    values["preprocess.decoding"] = "raw"
    typed = schema.to_settings(values, dict.fromkeys(values, str(path)))
    settings, classes = describe_model(typed), _class_table(count, class_names, path)
    if is_person and class_names is None:
        classes = [COCO_CLASSES[0]]
    _log_import(path, converter.NAME, typed.model.kind, settings, published)
    if class_names is None and published is None:
        guess = "COCO's classes" if classes[0] == COCO_CLASSES[0] else f"the ids 1 to {count}"
        log.info(
            "Its %d classes are assumed to be %s. Name them with class_names=[...].", count, guess
        )
    licence = published.licence if published else None
    return Checkpoint(settings, classes, weights, licence, is_imported=True)


def _find_state_dict(content: Any) -> dict[str, Tensor]:
    """Return the state dict inside `content`, without the key prefixes that wrappers add."""
    if not isinstance(content, Mapping):
        return {}
    inner = next((content[k] for k in _WRAPPERS if isinstance(content.get(k), Mapping)), content)
    state = {str(k): tensor for k, v in inner.items() if (tensor := as_tensor(v)) is not None}
    for prefix in _PREFIXES * 2:  # in either order
        if all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def _class_table(count: int, names: Sequence[str] | None, path: Path) -> list[Category]:
    """Return the classes of an imported model. Ids count from 1, as torchvision's labels do."""
    if names is None:
        if count == len(COCO_CLASSES):
            return list(COCO_CLASSES)
        # The unused ids keep their rows, which take part in the softmax.
        known = dict(COCO_CLASSES) if count == LAST_ID else {}
        return [Category(id, known.get(id, f"class {id}")) for id in range(1, count + 1)]
    if len(names) != count:
        raise InputError(
            f"class_names has {len(names)} names, but {path} has {count} classes, without the "
            "background."
        )
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(f"class_names repeats {abridge(repeated)}. Give each class its own name.")
    return [Category(id, name) for id, name in enumerate(names, start=1)]


def _log_import(
    path: Path,
    framework: str,
    kind: str,
    settings: Mapping[str, Any],
    published: PublishedWeights | None,
) -> None:
    if published:
        log.info("%s is %s, trained on COCO. Licence: %s.", path, published.name, published.licence)
        return
    log.info(
        "%s is %s's %s R-CNN with %s. The file does not store these keys, so unless you set them "
        "%s's defaults are assumed: %s",
        path,
        framework,
        kind,
        settings["model.backbone.name"],
        framework,
        " ".join(f"{key}={schema.show(settings[key])}" for key in _LOGGED_KEYS),
    )
