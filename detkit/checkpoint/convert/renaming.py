"""Renames the keys of a state dict by a table of rules. Shared by the converters."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

BODY, BOX, MASK = "backbone.body", "roi_heads.box", "roi_heads.branches.mask"
KEYPOINT = "roi_heads.branches.keypoint"


class Rule(NamedTuple):
    """Renames the layers whose name matches `pattern` to `template`.

    The regex group `n` is a layer index that starts at `first` and rises by `step`. It is
    renumbered from 0.
    """

    pattern: str
    template: str
    first: int = 0
    step: int = 1


class Converted(NamedTuple):
    """Another framework's model, with detkit's key names and the background logit last."""

    weights: dict[str, Tensor]
    settings: dict[str, Any]  # that framework's defaults, which the shapes cannot confirm


class StateDictMismatch(Exception):
    """A state dict does not fit the expected architecture. Each argument is one mismatch."""


def rename(state: Mapping[str, Tensor], rules: Sequence[Rule]) -> dict[str, Tensor]:
    """Return `state` with each key renamed by the first rule that matches its layer.

    Raises:
        StateDictMismatch: No rule matches some key.
    """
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
    # The mask head's output is a 1x1 convolution in both frameworks, and a linear layer here.
    if (key := f"{MASK}.classes.weight") in renamed:
        renamed[key] = renamed[key].flatten(1)
    return renamed
