"""Users' code in a config: building each `_target_`, and refusing one from a stored file."""

import inspect
from collections.abc import Mapping
from typing import Any

from detkit.config import schema
from detkit.config.schema import Trait
from detkit.errors import InputError, first_line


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
        make = hydra.utils.instantiate(_for_hydra(entry), _convert_="all", _partial_=True)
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
        raise InputError(
            f"{where} cannot be built: {type(cause).__name__}: {first_line(cause)}"
        ) from error


def _for_hydra(value: Any, name: str = "") -> Any:
    """Escape text, whose interpolations are already resolved, and allow `module:Class`."""
    if isinstance(value, Mapping):
        return {name: _for_hydra(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_for_hydra(item) for item in value]
    if isinstance(value, str):
        return value.replace(":", ".") if name == "_target_" else value.replace("${", "\\${")
    return value


def refuse_stored_code(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], source: str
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
            "run's config.yaml. Predictor takes those keys in `settings`."
        )
