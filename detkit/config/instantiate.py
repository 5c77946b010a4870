"""Builds the objects that a user's config names with `_target_`."""

from collections.abc import Sequence
from typing import Any

import hydra
from hydra.errors import HydraException

from detkit.errors import InputError, first_line


def instantiate_all(entries: Sequence[dict[str, Any]], key: str) -> list[Any]:
    built = []
    for entry in entries:
        if "_target_" not in entry:
            raise InputError(f"{key}: each entry needs a _target_, such as my_module.MyClass.")
        try:
            built.append(hydra.utils.instantiate(entry, _convert_="all"))
        except HydraException as error:
            raise InputError(
                f"{key}: {entry['_target_']} cannot be built: "
                f"{first_line(error.__cause__ or error)}\n"
                "Its module must be installed, or on PYTHONPATH."
            ) from error
    return built
