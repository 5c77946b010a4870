"""Finds the files of a model that timm names `hf-hub:OWNER/NAME` or `local-dir:FOLDER`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detkit.errors import InputError, first_line
from detkit.utils.files import user_path

_HUB, _FOLDER = ("hf-hub:", "hf_hub:"), "local-dir:"


def is_source(name: Any) -> bool:
    """Return whether `name` says where a model's files are, instead of naming an architecture."""
    return isinstance(name, str) and name.startswith((*_HUB, _FOLDER))


def fetch(source: str, names: Sequence[str]) -> Path:
    """Return the first of the files `names` that `source` has, downloading it if necessary."""
    place = source.partition(":")[2]
    if source.startswith(_FOLDER):
        files = (user_path(place) / name for name in names)
        if found := next((file for file in files if file.is_file()), None):
            return found
        raise InputError(f"{source}: there is no {' or '.join(names)} in such a folder.")

    import huggingface_hub  # timm depends on it

    (repository, _, revision), errors = place.partition("@"), []
    for name in names:
        try:
            return Path(
                huggingface_hub.hf_hub_download(repository, name, revision=revision or None)
            )
        except Exception as error:  # a failed download raises errors of several libraries
            errors.append(error)
    raise InputError(
        f"{source}: {names[0]} could not be downloaded: {first_line(errors[0])}\n"
        "Check the name, or copy the model's files into a folder and use local-dir:FOLDER."
    )
