"""Layers a preset, users' files and overrides, and remembers which value is whose.

From weakest to strongest: the defaults, the preset, what a checkpoint brings, the user's files,
and the command line.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detkit.config import presets, schema
from detkit.config.schema import Settings, Trait
from detkit.config.user_file import read_user_file
from detkit.errors import InputError, suggest

LENGTH_KEYS = schema.keys_with(Trait.RUN_LENGTH)

_MAX_FILES = 20


class Config:
    def __init__(
        self,
        name: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, Any] | None = None,
        source: str = "Overrides",
    ) -> None:
        """`name` is a preset or a YAML file. `source` says where `overrides` came from."""
        self.preset: dict[str, Any] = {}
        self.user: dict[str, Any] = {}
        self.sources: dict[str, str] = {}
        self.source = source
        self.base: str | None = None  # the preset that was named
        self._files = 0
        self._swapped: set[str] = set()  # groups, whose option in the preset gives way whole
        overrides = schema.flatten(overrides or {})
        name = overrides.pop("config", name)
        if name is not None:
            self._include(os.fspath(name), Path(), source)
        self._add(overrides, source)
        self.preset = presets.compose(self.base or presets.DEFAULT) | self.preset
        for group in self._swapped:
            for key in presets.keys_from(group, self.preset) - self.user.keys():
                del self.preset[key]

    def _include(self, name: str, folder: Path, source: str) -> None:
        path = folder / Path(name).expanduser()
        is_shipped = path.parent.resolve() == presets.FOLDER.resolve() and os.path.isfile(path)  # noqa: PTH113
        files = [path] + [Path(f"{path}{suffix}") for suffix in (".yaml", ".yml")]
        file = next(filter(os.path.isfile, files), None)
        stem = path.stem if is_shipped else name.removesuffix(".yaml").lstrip("/")
        if stem in presets.names() and (is_shipped or file != path):
            self.base = stem
        elif file is not None:
            self._include_file(file)
        elif path.suffix in (".yaml", ".yml") and (os.sep in name or "/" in name):
            raise InputError(f"{source}: there is no config file {path}.")
        else:
            hint = suggest(stem, presets.names())
            raise InputError(f"{source}: '{name}' is neither a preset nor a file. {hint}")

    def _include_file(self, file: Path) -> None:
        self._files += 1
        if self._files > _MAX_FILES:
            raise InputError(f"{file} is part of a circle of files that start from each other.")
        defaults, values = read_user_file(file)
        for entry in defaults:
            if isinstance(entry, dict):
                for group, option in entry.items():
                    group = str(group).removeprefix("override ").lstrip("/")
                    if group == "config":
                        self._include(str(option), file.parent, str(file))
                    else:
                        self._add({group: option}, str(file))
            elif entry != "_self_":
                self._include(str(entry), file.parent, str(file))
        self._add(values, str(file))

    def _add(self, values: Mapping[str, Any], source: str) -> None:
        picks = {key: value for key, value in values.items() if key in presets.groups()}
        chosen: dict[str, Any] = {}
        for group, option in picks.items():
            presets.check_option(group, option, source)
            self._swapped.add(group)
            chosen |= presets.compose(f"{group}/{option}")
        for key, value in values.items():
            if key not in picks:
                schema.check_key(key, source, also=["config", *presets.groups()])
                chosen[key] = _plain(value)
        # One limit on the run's length replaces the others, and a typed rate is meant as it is.
        if chosen.keys() & LENGTH_KEYS and source != self.source:
            chosen = dict.fromkeys(LENGTH_KEYS) | chosen
        if "optim.lr" in chosen:
            chosen.setdefault("optim.lr_batch_size", None)
        self.user |= chosen
        self.sources |= dict.fromkeys(chosen, source)

    def restrict(self, command: str, sections: tuple[str, ...]) -> None:
        """Refuses an override that `command` would ignore. A file may serve several commands."""
        for key in list(self.user):
            if not schema.is_under(key, sections):
                if self.sources[key] == self.source:
                    raise InputError(f"{self.source}: {command} has no use for {key}. See --help.")
                del self.user[key]

    def values(self, inherited: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Every key that is not at its default; some may still be `auto`."""
        derived = dict.fromkeys(schema.keys_with(Trait.AUTO), schema.AUTO)
        values = derived | self.preset
        if self.user.keys() & LENGTH_KEYS:
            values |= dict.fromkeys(LENGTH_KEYS)
        return values | dict(inherited or {}) | self.user

    def settings(self, inherited: Mapping[str, Any] | None = None) -> Settings:
        """Checked, and with the plain default for each key that is still `auto`."""
        return schema.to_settings(schema.without_auto(self.values(inherited)), self.sources)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
