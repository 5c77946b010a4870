"""Finds the compiled kernels and loads the widest build that this processor runs."""

import ctypes
import functools
import sys
from pathlib import Path

import torch

# By PyTorch's name for the processor's ability, so that ATEN_CPU_CAPABILITY governs both.
_WIDTHS = {"AVX512": ("avx512", "avx2", "baseline"), "AVX2": ("avx2", "baseline")}


def runnable_builds() -> dict[str, Path]:
    """The installed builds that this processor can run, by vector width, widest first."""
    widths = _WIDTHS.get(torch.backends.cpu.get_cpu_capability(), ("baseline",))
    # An editable install leaves this file in the checkout and the builds in site-packages.
    folders = [
        Path(__file__).parent,
        *(Path(entry, "detkit/ops/cpu") for entry in sys.path if entry),
    ]
    return {
        width: path
        for width in widths
        for folder in reversed(folders)  # the first folder wins
        for path in folder.glob(f"kernels-{width}.*")
    }


@functools.cache
def load() -> ctypes.CDLL:
    """Raises OSError if no build is installed or none loads."""
    builds = runnable_builds()
    if not builds:
        raise OSError("they were not built; install a C++ compiler, then install detkit again")
    return ctypes.CDLL(str(next(iter(builds.values()))))
