"""Users' code in a config: building each `_target_`, and refusing one from a stored file."""

import functools
import inspect
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detkit.config import schema
from detkit.config.schema import Trait
from detkit.errors import InputError, first_line

_HYDRA_KEYS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")


def instantiate(entry: Mapping[str, Any], key: str, **offered: Any) -> Any:
    """Build the object that `entry`, the value of `key`, describes with a `_target_`.

    This imports code, so `entry` must have come from the user; see `refuse_stored_code`.
    Of the arguments in `offered`, the target gets those that it names, and `entry` may set none.
    """
    import hydra  # here, so that prediction with a standard model never loads it

    if "_target_" not in entry:
        raise InputError(f"{key}: each entry needs a _target_, such as my_module.MyClass.")
    where = f"{key}: {entry['_target_']}"
    if typed := sorted(entry.keys() & offered.keys()):
        raise InputError(f"{where}: '{typed[0]}' cannot be set; the model's builder passes it.")
    try:
        make = _bind(entry)
        if offered:
            names = inspect.signature(make.func).parameters
            offered = {name: value for name, value in offered.items() if name in names}
        return make if entry.get("_partial_") else make(**offered)
    except Exception as error:  # the user's code may raise anything
        is_wrapped = isinstance(error, hydra.errors.HydraException)
        cause = (error.__cause__ or error) if is_wrapped else error
        if is_wrapped and isinstance(cause, ImportError):
            raise InputError(
                f"{where} cannot be imported: {first_line(cause.__cause__ or cause)}. "
                "Its module must be installed, or on PYTHONPATH."
            ) from error
        raise InputError(f"{where} cannot be built: {describe_failure(cause)}") from error


def _bind(entry: Mapping[str, Any]) -> functools.partial[Any]:
    """Import an entry's target, and bind its arguments.

    Hydra gets only its own keys: it would interpolate the others again, and turn tuples into lists.
    """
    import hydra

    own = {name: value for name, value in entry.items() if name in _HYDRA_KEYS}
    if isinstance(target := own["_target_"], str):
        own["_target_"] = target.replace(":", ".")
    build = _build_argument if entry.get("_recursive_", True) else lambda value: value
    arguments = {name: build(value) for name, value in entry.items() if name not in own}
    positional = build(own.pop("_args_", []))
    make = hydra.utils.instantiate(own, _partial_=True)
    return functools.partial(make, *positional, **arguments)


def _build_argument(value: Any) -> Any:
    if isinstance(value, Mapping) and "_target_" in value:
        return _bind(value) if value.get("_partial_") else _bind(value)()
    if isinstance(value, Mapping):
        return {name: _build_argument(item) for name, item in value.items()}
    return [_build_argument(item) for item in value] if isinstance(value, list) else value


def describe_failure(error: BaseException) -> str:
    """Return an error's type and message, with the innermost line of the user's code, if any."""
    libraries = (Path(__file__).parents[1], Path(sys.prefix), Path(sys.base_prefix))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"


def without_paths(value: Any) -> Any:
    """Return a key's value without its import paths, which change when a user moves their code."""
    if isinstance(value, Mapping):
        return {name: without_paths(item) for name, item in value.items() if name != "_target_"}
    return [without_paths(item) for item in value] if isinstance(value, list) else value


def refuse_stored_code(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], source: str, hint: str = ""
) -> None:
    """Refuse each key that names code in `stored`, from the file `source`, unless it is overridden.

    Whatever takes settings from a stored file calls this first, so that opening one runs no code.
    """
    code = schema.with_trait(stored, Trait.CODE)
    if untrusted := {key: value for key, value in code.items() if value and key not in overrides}:
        words = " ".join(f"'{key}={schema.show(value)}'" for key, value in untrusted.items())
        raise InputError(
            f"{source} uses code from outside detkit, which a checkpoint alone may not import. "
            f"If you trust that code, add {words}, or a config= file that holds it, such as the "
            "run's config.yaml. Predictor takes those keys in `settings`." + hint
        )
