"""The state that the `auto` rules work on: the settings so far, and the reasons for them."""

import functools
from collections.abc import Mapping
from typing import Any

from detkit.config import schema
from detkit.config.compose import Config
from detkit.models.builder import pyramid_strides

ANCHOR_KEYS = ("model.anchors.sizes", "model.anchors.aspect_ratios")

_MAX_SHOWN = 400  # characters of a value in a reason


class Resolver:
    """Takes the rules' choices one by one. Each rule sees the earlier ones in `settings`."""

    def __init__(self, config: Config, inherited: Mapping[str, Any]) -> None:
        self.config, self.inherited = config, inherited
        self.settings = config.settings(inherited)
        values = config.values(inherited)
        self.auto_keys = {key for key, value in values.items() if schema.is_auto(key, value)}
        # Inherited anchors are only a starting point, which the data may override.
        self.auto_keys |= {
            key for key in ANCHOR_KEYS if key in inherited and key not in config.user
        }
        self.reasons: list[str] = []
        self.has_chosen_crops = False

    @functools.cached_property
    def strides(self) -> list[int]:
        return pyramid_strides(self.settings.model)

    def set_if_auto(self, key: str, value: Any, reason: str = "") -> None:
        if key in self.auto_keys:
            self.set(key, value, reason)

    def set(self, key: str, value: Any, reason: str = "") -> None:
        self.settings = schema.update(self.settings, {key: value})
        if reason:
            shown = schema.show(value)
            shown = shown if len(shown) <= _MAX_SHOWN else f"{shown[:_MAX_SHOWN]}..."
            self.reasons.append(f"{key}={shown}: {reason}")
