"""Composes a preset, users' files and overrides, and records where each value came from.

From weakest to strongest: the defaults, the preset, a checkpoint's settings, the user's files,
and the overrides. Interpolations are resolved last.
"""

import datetime
import logging
import os
from collections.abc import Mapping
from typing import Any

from detkit.config import dict_keys, interpolation, presets, schema, timm_names
from detkit.config.defaults_list import DefaultsList, Layer
from detkit.config.interpolation import Missing
from detkit.config.schema import Settings, Trait
from detkit.config.user_code import refuse_stored_code
from detkit.errors import InputError
from detkit.utils.timm_sources import is_source

log = logging.getLogger(__name__)

LENGTH_KEYS = schema.keys_with(Trait.RUN_LENGTH)


class ResolvedValues(dict[str, Any]):
    """The type of `Config.user`: values that are final.

    As the overrides of another `Config`, they are not interpolated again, and a dict among them
    replaces the file's instead of merging with it. That file then counts as stored: it may name
    no code that they do not.
    """


class Config:
    """A composed config, in which the user's values are kept apart from the preset's.

    Args:
        name: A preset or a YAML file.
        overrides: Values by dotted or nested key; `config` among them replaces `name`.
        source: Where `overrides` came from, for messages.
        now: The time that `${now:...}` formats; by default the present.

    Attributes:
        user: The values from the user's files and overrides, by dotted key.
        sources: The file, or `source`, that each key of `user` came from.
        preset: The preset's values.
        base: The name of the preset, if one was named.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, Any] | None = None,
        source: str = "Overrides",
        now: datetime.datetime | None = None,
    ) -> None:
        is_resolved = isinstance(overrides, ResolvedValues)
        overrides = schema.flatten(overrides or {})
        name = overrides.pop("config", name)
        defaults = DefaultsList(None if name is None else os.fspath(name), source)
        self.base, self.source = defaults.preset, source
        self.preset = presets.compose(self.base or presets.DEFAULT)
        self.user: dict[str, Any] = ResolvedValues()
        self.sources: dict[str, str] = {}
        self._is_named = name is not None
        self._options: dict[str, Any] = {}  # the option that the user chose for each group
        self._referrers: dict[str, str] = {}  # by each key outside `user` that is interpolated

        for layer in defaults.layers:
            self._add(layer)
        if is_resolved:
            for key in overrides:
                self.user.pop(key, None)
        else:
            overrides = {key: _read_override(key, v, source) for key, v in overrides.items()}
        self._add(Layer(overrides, source))
        self._check_complete()
        for group in self._options:
            for key in presets.keys_from(group, self.preset) - self.user.keys():
                del self.preset[key]
        self._interpolate(now or datetime.datetime.now())
        if is_source(self.user.get(timm_names.NAME)):
            keys = timm_names.expand_source(self.values())
            self.user.update(keys)
            self.sources |= dict.fromkeys(keys, self.sources[timm_names.NAME])
        if is_resolved:  # an interpolation may have turned into code, given these overrides
            refuse_stored_code(self.user, overrides, str(name))

    def restrict(self, command: str, sections: tuple[str, ...]) -> None:
        """Drop the keys outside `sections`: silently if a file set them, else with an error."""
        for key in list(self.user):
            if not schema.is_under(key, sections):
                if self.sources[key] == self.source:
                    raise InputError(f"{self.source}: {command} has no use for {key}. See --help.")
                del self.user[key]

    def values(self, inherited: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return every value that is not at its default, by dotted key; some may be `auto`.

        `inherited` are the settings of starting weights, which override the preset's.
        """
        values = dict.fromkeys(schema.keys_with(Trait.AUTO), schema.AUTO) | self.preset
        if self.user.keys() & LENGTH_KEYS:
            values |= dict.fromkeys(LENGTH_KEYS)
        for key, value in (inherited or {}).items():
            referrer = self._referrers.get(key)
            if referrer in self.user and value != values.get(key, schema.keys()[key].default):
                raise InputError(
                    f"{self.sources[referrer]}: {referrer} refers to {key}, which the starting "
                    f"weights change. Add {key}={schema.show(value)}."
                )
        return values | dict(inherited or {}) | self.user

    def settings(self, inherited: Mapping[str, Any] | None = None) -> Settings:
        """Return the checked settings, with the plain default for each key that is `auto`."""
        return schema.to_settings(schema.without_auto(self.values(inherited)), self.sources)

    def _add(self, layer: Layer) -> None:
        source, groups = layer.source, presets.groups()
        chosen: dict[str, Any] = {}
        for group, option in layer.values.items():
            if group in groups and isinstance(option, Missing):
                self._options.setdefault(group, option)
            elif group in groups:
                presets.check_option(group, option, source)
                self._options[group] = option
                chosen |= presets.compose(f"{group}/{option}")
        for dotted, value in layer.values.items():
            if dotted in groups:
                continue
            key, path = dict_keys.split(dotted)
            if isinstance(value, Missing) and _is_section(key):
                self._options.setdefault(key, value)
                continue
            schema.check_key(key, source, also=["config", *groups])
            if layer.below_preset and key in self.preset:
                continue
            old = chosen.get(key, self.user.get(key))
            if path and key not in chosen and key not in self.user:
                old = self.preset.get(key, schema.keys()[key].default)
            old = None if path and schema.is_auto(key, old) else old
            chosen[key] = dict_keys.merge(old, value, path, f"{source}: {dotted}")
        # One limit on the run's length replaces the others, and an explicit lr is not scaled.
        if chosen.keys() & LENGTH_KEYS and source != self.source:
            chosen = dict.fromkeys(LENGTH_KEYS) | chosen
        if "optim.lr" in chosen:
            chosen.setdefault("optim.lr_batch_size", None)
        self.user.update(chosen)
        self.sources |= dict.fromkeys(chosen, source)

    def _check_complete(self) -> None:
        """Refuse each `???` that is left, and arguments for code that nothing names."""
        for name, option in list(self._options.items()):
            if isinstance(option, Missing):
                if not schema.select(self.user, [name]):
                    fix = f"{name}=OPTION" if name in presets.groups() else "one of its keys"
                    raise InputError(f"{option.source}: {name} is ???. Set {fix}.")
                del self._options[name]
        for key, value in self.user.items():
            found = list(interpolation.leaves(value))
            for path, leaf in found:
                if isinstance(leaf, Missing):
                    dotted = ".".join(map(str, (key, *path)))
                    raise InputError(f"{leaf.source}: {dotted} is ???. Set it: {dotted}=VALUE.")
            is_code = isinstance(value, dict) and schema.has_trait(key, Trait.CODE) and found
            if is_code and not any(
                "_target_" in path or isinstance(leaf, interpolation.Interpolation)
                for path, leaf in found
            ):
                raise InputError(
                    f"{self.sources[key]}: {key} needs a _target_, which is never taken from a "
                    "checkpoint. Give the whole entry, or a config= file that holds it."
                )

    def _interpolate(self, now: datetime.datetime) -> None:
        others = {key: known.default for key, known in schema.keys().items()} | self.values()
        others |= {name: option for name, option in self._options.items() if not _is_section(name)}
        others["config"] = self.base or presets.DEFAULT
        user = dict(self.user)
        if user.get("optim.lr_batch_size") and isinstance(user.get("optim.lr"), float):
            del user["optim.lr"]  # it may be scaled like a preset's, so note references to it
        self.user.update(interpolation.resolve(user, others, self._note_reference, now))
        values = others | self.user
        batch = values["train.batch_size"]
        scaled = ["optim.lr"] if values["optim.lr_batch_size"] not in (None, batch) else []
        if "train.max_steps" in self.preset and self.preset.get("train.batch_size", batch) != batch:
            scaled += ["train.max_steps", "optim.warmup_steps"]
        for key in scaled:
            if key in self._referrers and values[key]:
                log.warning(
                    "%s interpolates %s=%s, which training then scales to "
                    "train.batch_size=%s. Set %s to fix its value.",
                    *(self._referrers[key], key, schema.show(values[key]), batch, key),
                )

    def _note_reference(self, referrer: str, key: str) -> None:
        """Record that `referrer` interpolates `key`, or refuse if its value is not known yet."""
        if key not in schema.keys():
            return
        if schema.is_auto(key, self.values().get(key)):
            # A file may pass its own `auto` on to another key that takes it.
            is_own = self.sources.get(key) == self.sources[referrer] != self.source
            if not (is_own and schema.has_trait(referrer, Trait.AUTO)):
                raise InputError(f"{key} is auto, which is decided later. Give it a value")
        elif self._is_named:
            pass
        elif self.user.get("checkpoint") and schema.has_trait(key, Trait.IN_CHECKPOINT):
            raise InputError(f"{key} comes from the checkpoint, which is read later. Set it too")
        elif self.user.get("resume") is True and not schema.with_trait(self.user, Trait.DATA_PATH):
            raise InputError(f"{key} comes from the resumed run, which is read later. Set it too")
        self._referrers[key] = referrer


def _is_section(name: str) -> bool:
    return any(key.startswith(f"{name}.") for key in schema.keys())


def _read_override(key: str, value: Any, source: str) -> Any:
    """Convert an override to plain values, and mark its interpolations. A `Path` has none."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        return value if key in presets.groups() else interpolation.mark_override(key, value, source)
    if isinstance(value, Mapping):
        return interpolation.map_leaves(
            value, lambda leaf: _read_override(key, leaf, source) if isinstance(leaf, str) else leaf
        )
    if isinstance(value, list | tuple):
        return [_read_override(key, item, source) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
