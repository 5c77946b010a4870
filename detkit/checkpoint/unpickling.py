"""Reads the content of a `torch.save` file or a plain pickle, and never runs code that it names."""

import argparse
import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detkit.errors import InputError

_ZIP, _OLD_TORCH = b"PK", b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_NUMBER_TYPES = ("f2", "f4", "f8", "i4", "i8")


class _Inert:
    """Stands in for a harmless object that trainers save beside the weights, and keeps nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _Dtype:
    """NumPy's own constructors trust a pickle's flags, so arrays are rebuilt from bytes here."""

    order = "="

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class _Array(_Inert):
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


_STAND_INS: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    **{f"numpy.{core}.multiarray._reconstruct": _Array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _Inert for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _array_from_buffer for core in ("core", "_core")},
    **{f"pathlib{m}.{kind}Path": _Inert for m in ("", "._local") for kind in ("Posix", "Windows")},
}
# What PyTorch's restricted loader knows by itself.
_PLAIN: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (found := (_STAND_INS | _PLAIN).get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")
        return found


def load_content(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(32)
            file.seek(0)
            if not start.startswith(_ZIP) and _OLD_TORCH not in start:
                return _Unpickler(file, encoding="latin-1").load()
            allowed: list[Any] = [(stand_in, name) for name, stand_in in _STAND_INS.items()]
            with torch.serialization.safe_globals(allowed):
                return torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except Exception as error:  # a damaged file fails in many ways
        if named := str(error).partition("GLOBAL ")[2].split():
            raise InputError(
                f"{path} holds code besides its weights ({named[0][:80]}), which detkit never "
                "runs. If you trust the file, open it where it was made and save the weights "
                "alone: torch.save(model.state_dict(), FILE)."
            ) from None
        raise InputError(
            f"{path} is cut off or damaged, or is no checkpoint. Copy or download it again."
        ) from None


def as_tensor(value: Any) -> Tensor | None:
    """The tensor or NumPy array that `value` is, if it is one."""
    value = value.tensor if isinstance(value, _Array) else value
    return value.detach() if isinstance(value, Tensor) else None
