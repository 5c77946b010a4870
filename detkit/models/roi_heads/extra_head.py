"""Runs a user's RoI head, from `model.extra_heads`, as one more branch beside the mask head."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import NonNegativeFloat, TypeAdapter, ValidationError
from torch import Tensor, nn

from detkit.config.schema import ModelSettings
from detkit.config.user_code import describe_failure, instantiate
from detkit.errors import InputError, abridge
from detkit.models.layers.sealed import Sealed
from detkit.models.layers.trial import trial_run
from detkit.models.roi_heads.pooler import replace_padding
from detkit.models.roi_heads.rois import RoIs, RoITargets
from detkit.models.targets.losses import weighted
from detkit.ops.padded import pack_rows
from detkit.structures import MASK_SIDE, Detections, FeatureSpec, Foreground, Targets

_LOSS_WEIGHTS: TypeAdapter[Any] = TypeAdapter(NonNegativeFloat | dict[str, NonNegativeFloat])
_MIN_TRAINING_ROWS = 2  # BatchNorm refuses fewer
_TRIAL_ROWS = 3
_SIZES = ("specs", "num_classes", "attributes")


class ExtraHead(Sealed):
    """Packs and pads rows for the user's module, so that it sees a plain list of RoIs.

    The module's `losses(rois, targets)` and `predict(rois)` each return a tensor, which takes the
    head's name, or a dict of them. Both are tried once here, so that a mistake shows at once.
    """

    def __init__(
        self, name: str, specs: Sequence[FeatureSpec], settings: ModelSettings, num_classes: int
    ) -> None:
        super().__init__()
        self.name, self.specs, self.roi_align = name, specs, settings.roi_align
        self.attributes = settings.attributes or {}
        key, entry = f"model.extra_heads.{name}", dict(settings.extra_heads[name])
        where = f"{key}: {entry['_target_']}"
        try:
            weights = _LOSS_WEIGHTS.validate_python(entry.pop("loss_weight", 1.0))
        except ValidationError:
            raise InputError(
                f"{key}: loss_weight is a number from 0 up, or one for each loss by name."
            ) from None
        self.head = self._build(entry, key, num_classes)
        if not isinstance(self.head, nn.Module):
            raise InputError(f"{where} gives a {type(self.head).__name__}, not a torch.nn.Module.")
        self.loss_weights: dict[str, float] = {}
        try:
            self.loss_names, self.output_names = self._try(settings)
        except Exception as error:  # the user's code may raise anything
            failure = describe_failure(error)
            raise InputError(f"{where} fails on {_TRIAL_ROWS} trial RoIs: {failure}") from error
        if not isinstance(weights, dict):
            weights = dict.fromkeys(self.loss_names, weights)
        self.loss_weights = {_loss_name(term): weight for term, weight in weights.items()}
        if unknown := self.loss_weights.keys() - set(self.loss_names):
            raise InputError(
                f"{key}: loss_weight names {abridge(unknown)}, but the head's losses are "
                f"{abridge(self.loss_names)}."
            )

    def losses(
        self, features: Sequence[Tensor], foreground: Foreground, targets: Targets
    ) -> dict[str, Tensor]:
        """Return the head's weighted losses, each named `loss_...`."""
        rows, valid = _training_rows(foreground)
        labels = torch.where(foreground.valid, targets.labels.gather(1, foreground.objects), 0)
        rois = RoIs(features, self.specs, self.roi_align, (foreground.boxes, labels), rows, valid)
        index = rows // foreground.valid.shape[1], foreground.objects.flatten()[rows]
        losses = self._by_name(
            self.head.losses(rois, RoITargets(targets, self.attributes, rois, index))
        )
        named = {_loss_name(term): loss.to(rois.boxes.dtype) for term, loss in losses.items()}
        return {
            term: weighted(loss, self.loss_weights.get(term, 1)) for term, loss in named.items()
        }

    def extend(self, features: Sequence[Tensor], detections: Detections) -> Detections:
        """Add the head's outputs, as floats or int64, to the detections' `extras`."""
        valid, extras = detections.valid.flatten(), dict(detections.extras)
        is_first = torch.arange(len(valid), device=valid.device) == 0  # so that there is a row
        rows = pack_rows((valid | is_first)[None])
        batch = (detections.boxes, detections.labels)
        rois = RoIs(features, self.specs, self.roi_align, batch, rows, valid[rows])
        for name, output in self._by_name(self.head.predict(rois)).items():
            if output.ndim == 0 or output.shape[0] != rows.shape[0]:
                raise ValueError(f"'{name}' is {list(output.shape)}, without a row for each RoI")
            output = output.to(rois.boxes.dtype if output.is_floating_point() else torch.int64)
            output = torch.where(rois.valid.reshape(-1, *[1] * (output.ndim - 1)), output, 0)
            padded = output.new_zeros((len(valid), *output.shape[1:])).index_copy(0, rows, output)
            extras[name] = padded.unflatten(0, detections.valid.shape)
        return detections._replace(extras=extras)

    def _build(self, entry: dict[str, Any], key: str, num_classes: int) -> Any:
        sizes = {"specs": list(self.specs), "num_classes": num_classes}
        try:
            return instantiate(entry, key, **sizes, attributes=copy.deepcopy(self.attributes))
        except InputError as error:
            if not (hint := self._hint(error.__cause__)):
                raise
            raise InputError(f"{error}. {hint}") from error.__cause__

    def _hint(self, error: BaseException | None) -> str:
        """Return the likely cause of an error in the head's constructor, or an empty string."""
        if isinstance(error, KeyError) and str(error).strip("'") in _SIZES:
            return f"The builder passes {error} only to a constructor that names it."
        if isinstance(error, KeyError):
            return f"model.attributes has: {abridge(self.attributes, 12) or 'none'}."
        numeric = [name for name, values in self.attributes.items() if values is None]
        if numeric and isinstance(error, TypeError) and "NoneType" in str(error):
            return (
                f"These attributes are numbers, and have no list of values: {abridge(numeric)}. "
                f"To classify one, list them, as in model.attributes={{{numeric[0]}:[1,2,3]}}."
            )
        return ""

    def _by_name(self, result: Any) -> Mapping[str, Tensor]:
        named = result if isinstance(result, Mapping) else {self.name: result}
        for name, value in named.items():
            if not (isinstance(name, str) and isinstance(value, Tensor)):
                raise TypeError(f"it must return a tensor or a dict of them, not {type(value)}")
        return named

    def _try(self, settings: ModelSettings) -> tuple[list[str], list[str]]:
        """Run both methods on blank features. Return the names of the losses and the outputs."""
        features = [torch.zeros(1, spec.channels, 4, 4) for spec in self.specs]
        boxes = torch.tensor([0.0, 0, 8, 8]).repeat(1, _TRIAL_ROWS, 1)
        valid = torch.ones(1, _TRIAL_ROWS, dtype=torch.bool)
        labels = torch.zeros_like(valid, dtype=torch.int64)
        targets = Targets(
            boxes, labels, valid, attributes=torch.zeros(*valid.shape, len(self.attributes))
        )
        if settings.mask_head.enabled:
            masks = torch.zeros(*valid.shape, MASK_SIDE, MASK_SIDE, dtype=torch.uint8)
            targets = targets._replace(masks=masks)
        if settings.keypoint_head.enabled:
            points = len(settings.keypoint_head.points)
            targets = targets._replace(keypoints=torch.ones(*valid.shape, points, 3))
        with trial_run(self):
            losses = self.losses(features, Foreground(boxes, labels, valid), targets)
            outputs = self.extend(features, Detections(boxes, valid.float(), labels, valid)).extras
        for name, loss in losses.items():
            if loss.ndim:
                raise ValueError(f"{name} is {list(loss.shape)}, not a scalar; see RoIs.mean")
        return list(losses), list(outputs)


def _loss_name(term: str) -> str:
    return f"loss_{term.removeprefix('loss_')}"


def _training_rows(foreground: Foreground) -> tuple[Tensor, Tensor]:
    """Return the flat rows [R] to train on, and which of them [R] are not padding.

    Padding repeats valid rows, if there are any, so that it corrupts no BatchNorm.
    """
    rows = pack_rows(foreground.valid) if foreground.budgeted is None else foreground.budgeted
    valid = foreground.valid.flatten()[rows]
    if (missing := _MIN_TRAINING_ROWS - len(rows)) > 0:
        rows, valid = (torch.cat([own, own.new_zeros(missing)]) for own in (rows, valid))
    return rows[replace_padding(valid)], valid
