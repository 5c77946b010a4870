"""Loading of the compiled C++ kernels, in the widest SIMD build that this CPU supports."""

import ctypes
import functools
import hashlib
import re
import sys
from pathlib import Path

import torch

# Keyed by PyTorch's CPU capability, so that ATEN_CPU_CAPABILITY applies to these kernels too.
_WIDTHS = {"AVX512": ("avx512", "avx2", "baseline"), "AVX2": ("avx2", "baseline")}


def runnable_builds() -> dict[str, Path]:
    """Return the installed builds that this CPU can run, keyed by SIMD width, widest first."""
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


def _is_current(build: ctypes.CDLL) -> bool:
    """Return whether `build` was compiled from the C++ sources beside this file.

    After a checkout is updated, a stale build would misread its arguments and crash.
    """
    if not hasattr(build, "detkit_sources"):
        return False
    build.detkit_sources.restype = ctypes.c_char_p
    digests = re.findall(r"([\w.]+)=(\w+)", build.detkit_sources().decode())
    return all(
        hashlib.sha256(source.read_bytes()).hexdigest() == digest
        for name, digest in digests
        if (source := Path(__file__).with_name(name)).is_file()  # a bundled application has none
    )


@functools.cache
def load() -> ctypes.CDLL:
    """Load the widest build. Raises OSError if there is none, it fails to load, or it is stale."""
    builds = runnable_builds()
    if not builds:
        raise OSError("they were not built; install a C++ compiler, then install detkit again")
    build = ctypes.CDLL(str(next(iter(builds.values()))))
    if not _is_current(build):
        raise OSError("they were built from other sources; run `make install`, or pip again")
    return build
