"""Loading and launching of compiled kernels through the CUDA driver API."""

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
# PyTorch's default stream. Its usual handle, 0, is another stream under a setting of the bindings.
_LEGACY_STREAM = 1

Argument = Tensor | int | float | ctypes.Structure


class DriverError(RuntimeError):
    """A call to the CUDA driver failed."""


def _call(function: str, *arguments: Any) -> Any:
    """Call a driver function and return its output, if it has one. Raises `DriverError`."""
    try:
        status, *outputs = getattr(api, function)(*arguments)
    except RuntimeError as error:  # the driver's library, or this function in it, is missing
        raise DriverError(f"{function} cannot be called: {first_line(error)}") from error
    if status != api.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{function} failed with {status.name}")
    return outputs[0] if outputs else None


def version() -> int:
    """Return the newest CUDA version that the driver supports: 12080 for 12.8."""
    return _call("cuDriverGetVersion")


def to_c(argument: Argument) -> Any:
    """Convert a kernel argument to its C type: pointer, 64-bit integer, double or structure."""
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    return ctypes.c_double(argument) if isinstance(argument, float) else argument


def kernel_name(stem: str, dtype: torch.dtype) -> str:
    """Return the name of a kernel's instantiation for `dtype`, such as `nms_mask_float32`."""
    return f"{stem}_{str(dtype).removeprefix('torch.')}"


def blocks_for(tasks: int) -> int:
    """Return the number of blocks for a kernel with a grid-stride loop over `tasks`."""
    return min(tasks, MAX_GRID[0])


class Module:
    """A CUDA module, loaded into one GPU's primary context, which is the one that PyTorch uses.

    It stays loaded until the process ends, because a captured CUDA graph may refer to its kernels.
    """

    def __init__(self, image: bytes, names: Iterable[str], index: int) -> None:
        self._index = index
        _call("cuInit", 0)
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))
        with self._current():
            module = _call("cuModuleLoadData", image)
            # Load every kernel now: the driver's lazy loading must not happen in a graph capture.
            self._functions = {
                name: _call("cuModuleGetFunction", module, name.encode()) for name in names
            }

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        # The calling thread may have another GPU's context, or none, as autograd's threads can.
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            api.cuCtxPopCurrent()

    def launch(
        self, name: str, grid: tuple[int, ...], block: tuple[int, ...], *arguments: Argument
    ) -> None:
        """Launch a kernel asynchronously on PyTorch's current stream for this GPU.

        The tensors may be freed at once: PyTorch reuses their memory in that stream's order.
        """
        if 0 in grid:  # the driver rejects an empty grid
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
