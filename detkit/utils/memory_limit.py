"""How much memory this process may use."""

import math
import os
import sys
from pathlib import Path

import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_LARGEST_GPU = 300e9  # asking the cards would initialise CUDA


def memory_limit() -> float:
    """Return the bytes that the machine, its container and `ulimit -v` allow; infinity if unknown.

    A GPU may hold more than its host, so with one the limit is at least that of the largest cards.
    """
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    if _CONTAINER_LIMIT.is_file() and (text := _CONTAINER_LIMIT.read_text().strip()).isdecimal():
        limits.append(int(text))
    return max(min(limits), _LARGEST_GPU if torch.cuda.device_count() else 0)
