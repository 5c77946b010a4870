"""The shipped presets and their groups, composed by Hydra."""

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detkit.config import schema
from detkit.errors import InputError, suggest

DEFAULT = "finetune"
GLOBALS_LOCK = threading.RLock()  # held while Hydra's or OmegaConf's globals are changed

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the folder inside the package; a checkout has it beside the package.
FOLDER = next(f for f in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if f.is_dir())


def names(group: str = "") -> list[str]:
    """Return the names of the presets, or of the options of `group`."""
    return sorted(path.stem for path in (FOLDER / group).glob("*.yaml"))


def groups() -> list[str]:
    """Return the names of the config groups."""
    return sorted(path.name for path in FOLDER.iterdir() if path.is_dir())


def describe(name: str) -> str:
    """Return a preset's summary, which is the comment on the first line of its file."""
    return (FOLDER / f"{name}.yaml").read_text("utf-8").partition("\n")[0].removeprefix("# ")


def check_option(group: str, option: Any, source: str) -> None:
    """Refuse an option that `group` lacks, and suggest the nearest."""
    if option not in names(group):
        hint = suggest(str(option), names(group))
        raise InputError(f"{source}: the group '{group}' has no option '{option}'. {hint}")


def compose(name: str) -> dict[str, Any]:
    """Return the values of a preset, or of a group's option such as `backbone/resnet18`."""
    return copy.deepcopy(_compose(name))


@functools.cache
def _compose(name: str) -> dict[str, Any]:
    import hydra
    from omegaconf import OmegaConf

    with _isolated_hydra(), hydra.initialize_config_dir(str(FOLDER.resolve()), version_base="1.3"):
        return schema.flatten(OmegaConf.to_container(hydra.compose(name), resolve=True))


def keys_from(group: str, preset: dict[str, Any]) -> set[str]:
    """Return the keys that `preset` has from an option of `group`, if it takes one unchanged."""
    options = (compose(f"{group}/{option}") for option in names(group))
    return {key for values in options if values.items() <= preset.items() for key in values}


@contextlib.contextmanager
def _isolated_hydra() -> Iterator[None]:
    """Set aside the singletons and resolvers that Hydra replaces, which the host may be using."""
    from hydra.core.global_hydra import GlobalHydra
    from hydra.core.singleton import Singleton
    from hydra.core.utils import JobRuntime
    from hydra.version import VersionBase
    from omegaconf.basecontainer import BaseContainer

    kinds, instances = (GlobalHydra, JobRuntime, VersionBase), Singleton._instances
    with GLOBALS_LOCK:
        saved: dict[type, Any] = {kind: instances.pop(kind) for kind in kinds if kind in instances}
        resolvers, BaseContainer._resolvers = BaseContainer._resolvers, {**BaseContainer._resolvers}
        try:
            yield
        finally:
            BaseContainer._resolvers = resolvers
            for kind in kinds:
                instances.pop(kind, None)
            instances.update(saved)
