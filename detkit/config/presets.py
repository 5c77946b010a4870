"""The shipped presets and their groups, composed by Hydra."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detkit.config import schema
from detkit.errors import InputError, suggest

DEFAULT = "finetune"

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the folder inside the package; a checkout has it beside the package.
FOLDER = next(f for f in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if f.is_dir())


def names(group: str = "") -> list[str]:
    return sorted(path.stem for path in (FOLDER / group).glob("*.yaml"))


def groups() -> list[str]:
    return sorted(path.name for path in FOLDER.iterdir() if path.is_dir())


def describe(name: str) -> str:
    """The comment that the preset's file starts with."""
    return (FOLDER / f"{name}.yaml").read_text("utf-8").partition("\n")[0].removeprefix("# ")


def check_option(group: str, option: Any, source: str) -> None:
    if option not in names(group):
        hint = suggest(str(option), names(group))
        raise InputError(f"{source}: the group '{group}' has no option '{option}'. {hint}")


def compose(name: str) -> dict[str, Any]:
    """The values of a preset, or of a group's option such as `backbone/resnet18`."""
    import hydra
    from omegaconf import OmegaConf

    with _own_hydra(), hydra.initialize_config_dir(str(FOLDER.resolve()), version_base="1.3"):
        return schema.flatten(OmegaConf.to_container(hydra.compose(name), resolve=True))


def keys_from(group: str, preset: dict[str, Any]) -> set[str]:
    """The keys that `preset` has from an option of `group`, if it takes one unchanged."""
    options = (compose(f"{group}/{option}") for option in names(group))
    return {key for values in options if values.items() <= preset.items() for key in values}


@contextlib.contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra is one global, and the program that calls detkit may be using it."""
    from hydra.core.global_hydra import GlobalHydra

    theirs, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = theirs
