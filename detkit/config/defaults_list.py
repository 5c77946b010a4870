"""Follows `config=` and each file's `defaults` list to a preset and ordered layers of values."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from detkit.config import presets
from detkit.config.interpolation import Missing
from detkit.config.user_file import read_user_file
from detkit.errors import InputError, suggest
from detkit.utils.files import user_path

_MAX_FILES = 20


class Layer(NamedTuple):
    """Values by dotted key, and the file or command line that they came from."""

    values: dict[str, Any]
    source: str
    below_preset: bool = False  # its file has `_self_` before the preset, which therefore wins


class DefaultsList:
    """The preset that `name` leads to, if any, and the layers of its files from weakest up."""

    def __init__(self, name: str | None, source: str) -> None:
        self.layers: list[Layer] = []
        self._presets: list[str] = []
        self._files = 0
        if name is not None:
            self._include(name, Path(), source)

    @property
    def preset(self) -> str | None:
        return self._presets[-1] if self._presets else None

    def _include(self, name: str, folder: Path, source: str) -> None:
        path = folder / user_path(name)
        is_shipped = path.parent.resolve() == presets.FOLDER.resolve() and os.path.isfile(path)  # noqa: PTH113
        files = [path] + [Path(f"{path}{suffix}") for suffix in (".yaml", ".yml")]
        file = next(filter(os.path.isfile, files), None)
        stem = path.stem if is_shipped else name.removesuffix(".yaml").lstrip("/")
        if stem in presets.names() and (is_shipped or file != path):
            self._presets.append(stem)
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
            raise InputError(f"{file} is part of a cycle of files that include each other.")
        defaults, values = read_user_file(file)
        at = defaults.index("_self_") if "_self_" in defaults else len(defaults)
        before, after = defaults[:at], defaults[at + 1 :]
        # Hydra wants `override` entries last, but applies them where the group was first chosen.
        if all(_is_override(entry) or entry == "_self_" for entry in after):
            before, after = defaults, []
        self._include_entries(before, file)
        index, presets_before = len(self.layers), len(self._presets)
        self._include_entries(after, file)
        self.layers.insert(index, Layer(values, str(file), len(self._presets) > presets_before))

    def _include_entries(self, entries: list[Any], file: Path) -> None:
        for entry in entries:
            if isinstance(entry, dict):
                for group, option in entry.items():
                    group = str(group).removeprefix("override ").lstrip("/")
                    if group == "config":
                        self._include(str(option), file.parent, str(file))
                    else:
                        choice = Missing(str(file)) if option == "???" else option
                        self.layers.append(Layer({group: choice}, str(file)))
            elif isinstance(entry, Missing):
                raise InputError(f"{file}: config is ???. Name a preset or a file there.")
            elif entry != "_self_":
                self._include(str(entry), file.parent, str(file))


def _is_override(entry: Any) -> bool:
    return isinstance(entry, dict) and all(str(name).startswith("override ") for name in entry)
