"""Loads compiled kernels onto a card and launches them, through the CUDA driver API."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from cuda.bindings import driver as api
from torch import Tensor

from detkit.errors import first_line

WARP = 32
THREADS = 256  # kThreads in common.cuh
MAX_GRID = (2**31 - 1, 65535, 65535)
# PyTorch's default stream. Its usual name, 0, means another stream under a setting of the bindings.
_LEGACY_STREAM = 1

Argument = Tensor | int | float | ctypes.Structure


class DriverError(RuntimeError):
    pass


def _call(function: str, *arguments: Any) -> Any:
    """The function's one output, if it has one."""
    try:
        status, *outputs = getattr(api, function)(*arguments)
    except RuntimeError as error:  # the driver's library, or this function in it, is missing
        raise DriverError(f"{function} cannot be called: {first_line(error)}") from error
    if status != api.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{function} failed with {status.name}")
    return outputs[0] if outputs else None


def version() -> int:
    """The newest CUDA that the driver supports: 12080 for 12.8."""
    return _call("cuDriverGetVersion")


def to_c(argument: Argument) -> Any:
    """A kernel's parameters are pointers, 64-bit integers, doubles and structures."""
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    return ctypes.c_double(argument) if isinstance(argument, float) else argument


def kernel_name(stem: str, dtype: torch.dtype) -> str:
    return f"{stem}_{str(dtype).removeprefix('torch.')}"


def blocks_for(tasks: int) -> int:
    """The grid's width for a kernel whose blocks stride over the tasks."""
    return min(tasks, MAX_GRID[0])


class Module:
    """Kernels in the primary context of one card, which is the context that PyTorch uses.

    They stay loaded until the process ends, because a captured CUDA graph may refer to them.
    """

    def __init__(self, image: bytes, names: Iterable[str], index: int) -> None:
        self._index = index
        _call("cuInit", 0)
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))
        with self._current():
            module = _call("cuModuleLoadData", image)
            # All now: the driver loads lazily, which must not happen during a graph's capture.
            self._functions = {
                name: _call("cuModuleGetFunction", module, name.encode()) for name in names
            }

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        # The calling thread may have another card's context, or none, as autograd's threads can.
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            api.cuCtxPopCurrent()

    def launch(
        self, name: str, grid: tuple[int, ...], block: tuple[int, ...], *arguments: Argument
    ) -> None:
        """Queues a kernel on PyTorch's current stream for this card, and does not wait.

        The tensors may be dropped at once: PyTorch reuses their memory in that stream's order.
        """
        if 0 in grid:  # no work, which the driver would call an error
            return
        values = [to_c(argument) for argument in arguments]
        # The driver copies the values before it returns.
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = api.CUstream(torch.cuda.current_stream(self._index).cuda_stream or _LEGACY_STREAM)
        with self._current():
            _call(
                "cuLaunchKernel",
                self._functions[name],
                *(*grid, 1, 1)[:3],
                *(*block, 1, 1)[:3],
                0,  # bytes of dynamic shared memory
                stream,
                ctypes.addressof(addresses),
                0,  # no `extra` options
            )
