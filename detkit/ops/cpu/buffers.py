"""A pool of memory for the CPU kernels' large outputs, which lives as long as any model does.

The C library hands a large block back to the system once it is freed, and the first touch of the
next one can cost more than the kernel that fills it. The host's allocator is left as it is.
"""

import bisect
import collections
import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from detkit.ops.contract import memory_format

_MIN_BYTES = 1 << 20  # the C library reuses smaller blocks itself
_SEGMENT_BYTES = 1 << 29  # of addresses: a page takes memory only once it is touched


class _Span(NamedTuple):
    segment: int
    start: int
    end: int


class BufferPool:
    """Lends spans of a few large mappings. A span comes back when its tensor's storage is freed."""

    def __init__(self) -> None:
        self._segments: list[mmap.mmap] = []
        self._free: list[_Span] = []  # sorted, and none touches the next
        # A finaliser can run at any time, even under the lock, so it only appends here.
        self._returned: collections.deque[_Span] = collections.deque()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_pool, ()  # a model's copy needs no memory of its own

    def lend(self, shape: Sequence[int]) -> np.ndarray:
        """Return an uninitialised fp32 array at the lowest free address that has room for it."""
        size = -(-4 * math.prod(shape) // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            self._merge_returned()
            if all(span.end - span.start < size for span in self._free):
                self._release_free()  # or ever larger images would each leave their memory behind
                self._add_segment(max(1 << (size - 1).bit_length(), _SEGMENT_BYTES))
            row = next(row for row, own in enumerate(self._free) if own.end - own.start >= size)
            segment, start, end = self._free.pop(row)
            if start + size < end:
                self._free.insert(row, _Span(segment, start + size, end))
        array = np.ndarray(shape, np.float32, self._segments[segment], start)
        lent = _Span(segment, start, start + size)
        weakref.finalize(array, self._returned.append, lent).atexit = False  # it may be in use then
        return array

    def release(self) -> None:
        """Give the memory of all free spans back to the system."""
        with self._lock:
            self._merge_returned()
            self._release_free()

    def _release_free(self) -> None:
        for segment, start, end in self._free:
            self._segments[segment].madvise(mmap.MADV_DONTNEED, start, end - start)

    def _add_segment(self, size: int) -> None:
        segment = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._free.append(_Span(len(self._segments), 0, size))
        self._segments.append(segment)

    def _merge_returned(self) -> None:
        while self._returned:
            segment, start, end = self._returned.popleft()
            row = bisect.bisect(self._free, (segment, start))
            if row < len(self._free) and self._free[row][:2] == (segment, end):
                end = self._free.pop(row).end
            if row and self._free[row - 1][::2] == (segment, start):
                start = self._free.pop(row := row - 1).start
            self._free.insert(row, _Span(segment, start, end))


_pools: weakref.WeakValueDictionary[str, BufferPool] = weakref.WeakValueDictionary()


def shared_pool() -> BufferPool:
    """Return the process's pool. `empty` draws on it for as long as the caller keeps it."""
    return _pools.setdefault("cpu", BufferPool())


def empty(
    shape: Sequence[int], channels_last: bool = False, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return an uninitialised tensor on the CPU: from the pool, if it is large and there is one."""
    is_pooled = dtype == torch.float32 and 4 * math.prod(shape) >= _MIN_BYTES
    if not (is_pooled and hasattr(mmap, "MAP_PRIVATE") and (pool := _pools.get("cpu"))):
        layout = memory_format(channels_last)
        return torch.empty(shape, dtype=dtype, device="cpu", memory_format=layout)
    try:
        array = pool.lend((shape[0], *shape[2:], shape[1]) if channels_last else shape)
    except OSError as error:
        raise MemoryError(f"no memory for a tensor of {list(shape)}") from error
    # A view of a tensor could not be changed in place, after an autograd function has returned it.
    return torch.from_numpy(np.moveaxis(array, -1, 1) if channels_last else array)
