"""Safe unpickling: loads a `torch.save` file or a plain pickle without running code from it."""

import argparse
import collections
import contextlib
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detkit.errors import InputError
from detkit.utils.integrity import verify_checksums
from detkit.utils.shared import shared

_ZIP, _OLD_TORCH = b"PK", b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_NUMBER_TYPES = ("f2", "f4", "f8", "i4", "i8")
SAVE_HINT = (
    "A checkpoint also needs the settings and the classes, so write it with "
    "detkit.save(model, FILE, class_names)."
)


class _Stub:
    """Replaces a harmless object that trainers save beside the weights, and discards its state."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _Dtype:
    """Replaces `numpy.dtype`, since NumPy's own constructors trust the flags in a pickle."""

    order = "="

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class _Array(_Stub):
    """Replaces `numpy.ndarray`, and rebuilds a numeric array from its bytes as a tensor."""

    tensor: Tensor | None = None  # None unless it holds plain numbers

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        if dtype.code in _NUMBER_TYPES:
            data = data.encode("latin-1") if isinstance(data, str) else data  # Python 2's bytes
            values = np.frombuffer(data, (">" if dtype.order == ">" else "<") + dtype.code)
            values = values.reshape(shape, order="F" if is_fortran else "C")
            self.tensor = torch.from_numpy(values.astype(dtype.code, order="C"))


def _array_from_buffer(
    data: Any, dtype: _Dtype, shape: Any, order: str, axes: Any = None
) -> _Array:
    array = _Array()
    array.__setstate__((shape, dtype, order == "F", data))
    if axes is not None and array.tensor is not None:
        array.tensor = array.tensor.permute(axes)
    return array


_STUBS: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    **{f"numpy.{core}.multiarray._reconstruct": _Array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _Stub for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _array_from_buffer for core in ("core", "_core")},
    **{f"pathlib{m}.{kind}Path": _Stub for m in ("", "._local") for kind in ("Posix", "Windows")},
}
# Globals that `torch.load(weights_only=True)` already allows.
_PLAIN: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (found := (_STUBS | _PLAIN).get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")
        return found


@shared
def _stubs_allowed() -> contextlib.AbstractContextManager[None]:
    return torch.serialization.safe_globals([(stub, name) for name, stub in _STUBS.items()])


def load_content(path: Path) -> Any:
    """Load a checkpoint file onto the CPU, allowing only tensors, arrays and plain values.

    NumPy arrays come back as stubs, which `as_tensor` unwraps.

    Raises:
        InputError: The file is unreadable or damaged, or refers to any other class or function.
    """
    try:
        with path.open("rb") as file:
            start = file.read(32)
            file.seek(0)
            if not start.startswith(_ZIP) and _OLD_TORCH not in start:
                return _Unpickler(file, encoding="latin-1").load()
            verify_checksums(file)
            with _stubs_allowed():
                return torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except Exception as error:  # a damaged file fails in many ways
        if named := str(error).partition("GLOBAL ")[2].split():
            if named[0].startswith("detkit."):
                raise InputError(f"{path} is a pickled detkit model. {SAVE_HINT}") from None
            raise InputError(
                f"{path} holds code besides its weights ({named[0][:80]}), which detkit never "
                "runs. If you trust the file, open it where it was made and save the weights "
                "alone: torch.save(model.state_dict(), FILE)."
            ) from None
        raise InputError(
            f"{path} is truncated or damaged, or is not a checkpoint. Copy or download it again."
        ) from None


def as_tensor(value: Any) -> Tensor | None:
    """Return a loaded tensor or NumPy array as a tensor, and None for any other value."""
    value = value.tensor if isinstance(value, _Array) else value
    return value.detach() if isinstance(value, Tensor) else None
