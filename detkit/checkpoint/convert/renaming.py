"""What the converters share: renaming a state dict by a table of rules."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

BODY, BOX, MASK = "backbone.body", "roi_heads.box", "roi_heads.branches.mask"
KEYPOINT = "roi_heads.branches.keypoint"


class Rule(NamedTuple):
    """Renames a layer. The group `n` is a layer's number, which counts from `first`."""

    pattern: str
    template: str
    first: int = 0
    step: int = 1


class Converted(NamedTuple):
    """Another framework's model, with detkit's names and the background's logit last."""

    weights: dict[str, Tensor]
    settings: dict[str, Any]  # that framework's defaults, which the shapes cannot confirm


class StateDictMismatch(Exception):
    """What is wrong with a state dict, key by key."""


def rename(state: Mapping[str, Tensor], rules: Sequence[Rule]) -> dict[str, Tensor]:
    renamed, unknown = {}, []
    for key, value in state.items():
        layer, _, part = key.rpartition(".")
        for pattern, template, first, step in rules:
            if match := re.fullmatch(pattern, layer):
                groups: dict[str, Any] = match.groupdict(default="")
                groups["n"] = (int(groups.get("n") or first) - first) // step
                renamed[f"{template.format(**groups)}.{part}"] = value
                break
        else:
            unknown.append(f"{key} is unknown")
    if unknown:
        raise StateDictMismatch(*unknown)
    # The mask head's output is a 1x1 convolution there and a linear layer here.
    if (key := f"{MASK}.classes.weight") in renamed:
        renamed[key] = renamed[key].flatten(1)
    return renamed
