"""Interleaved timing, so that a noisy machine affects both sides alike, and peak memory."""

import ctypes
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from detkit.ops.cpu.buffers import shared_pool

Case = dict[str, Any]  # an entry of `benchmark.json`
Work = Callable[[], object]


def time_call(work: Work, device: torch.device, repeats: int = 1) -> float:
    """Return the mean seconds per call of `work`, synchronising the device before and after."""

    def wait() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def compare(
    name: str,
    ours: Work,
    baselines: Mapping[str, Work],
    device: torch.device,
    rounds: int,
    warm_up: bool = True,
    round_seconds: float = 0.05,
) -> Case:
    """Time `ours` and each baseline in turn for `rounds` rounds, and return the case.

    Times are medians, and a spread is the range of the rounds over their median. The first baseline
    fills the `peer*` and `speedup` keys, and the rest go into `other_peers`.
    """
    sides = {"detkit": ours, **baselines}
    repeats = dict.fromkeys(sides, 1)
    for side, work in sides.items() if warm_up else ():
        for _ in range(0 if device.type == "cpu" else 5):  # compiling, and cuDNN's search
            work()
        repeats[side] = max(1, int(round_seconds / time_call(work, device)))
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, work in sides.items():
            times[side].append(time_call(work, device, repeats[side]))

    median = {side: statistics.median(runs) for side, runs in times.items()}
    spread = {side: (max(runs) - min(runs)) / median[side] for side, runs in times.items()}
    first, *others = (
        {
            "peer": baseline,
            "peer_seconds": median[baseline],
            "peer_spread": spread[baseline],
            "speedup": median[baseline] / median["detkit"],
        }
        for baseline in baselines
    )
    case = {"name": name, "seconds": median["detkit"], "spread": spread["detkit"]}
    return case | first | ({"other_peers": others} if others else {})


def resident_bytes(field: str = "VmRSS") -> int:
    """Return a memory figure of this process from Linux's `/proc/self/status`."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def reset_peak_memory() -> int:
    """Release free memory to Linux, reset the peak RSS, and return the current RSS in bytes."""
    gc.collect()
    shared_pool().release()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def peak_bytes(work: Work, device: torch.device) -> int | None:
    """Return the peak memory that `work` adds while it runs, or None if it cannot be measured."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if sys.platform != "linux":
        return None
    before = reset_peak_memory()
    work()
    return resident_bytes("VmHWM") - before


def matmul_gflops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the GFLOP/s of a large matrix product on `device`."""
    side = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(time_call(lambda: matrix @ matrix, device) for _ in range(6)) / 1e9
