"""Timing by turns, so that a noisy machine disturbs both sides alike; and peak memory."""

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

Case = dict[str, Any]  # an entry of `benchmark.json`
Work = Callable[[], object]


def seconds_of(work: Work, device: torch.device, repeats: int = 1) -> float:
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
    peers: Mapping[str, Work],
    device: torch.device,
    rounds: int,
    warm_up: bool = True,
    round_seconds: float = 0.05,
) -> Case:
    """Medians, and spreads: the range of the rounds over their median. The first peer counts."""
    sides = {"detkit": ours, **peers}
    repeats = dict.fromkeys(sides, 1)
    for side, work in sides.items() if warm_up else ():
        for _ in range(0 if device.type == "cpu" else 5):  # compiling, and cuDNN's search
            work()
        repeats[side] = max(1, int(round_seconds / seconds_of(work, device)))
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, work in sides.items():
            times[side].append(seconds_of(work, device, repeats[side]))

    median = {side: statistics.median(own) for side, own in times.items()}
    spread = {side: (max(own) - min(own)) / median[side] for side, own in times.items()}
    first, *others = (
        {
            "peer": peer,
            "peer_seconds": median[peer],
            "peer_spread": spread[peer],
            "speedup": median[peer] / median["detkit"],
        }
        for peer in peers
    )
    own = {"name": name, "seconds": median["detkit"], "spread": spread["detkit"]}
    return own | first | ({"other_peers": others} if others else {})


def resident_bytes(field: str = "VmRSS") -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def settle_memory() -> int:
    """Hands free memory back to Linux, resets its count of the peak, and returns what is held."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def peak_bytes(work: Work, device: torch.device) -> int | None:
    """The most memory that `work` adds while it runs. None where that cannot be measured."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if sys.platform != "linux":
        return None
    before = settle_memory()
    work()
    return resident_bytes("VmHWM") - before


def matmul_gflops(device: torch.device, dtype: torch.dtype) -> float:
    side = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(seconds_of(lambda: matrix @ matrix, device) for _ in range(6)) / 1e9
