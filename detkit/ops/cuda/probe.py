"""The self-test's child process: `python -m detkit.ops.cuda.probe INDEX`.

An illegal access spoils a CUDA context for good, so the kernels first run in one that is not the
user's. The child prints a verdict only if the outcome says something about the kernels.
"""

import sys
from collections.abc import Callable

import torch

from detkit.errors import abridge, first_line
from detkit.ops import selftest
from detkit.ops.contract import Backend
from detkit.ops.cuda import compiler
from detkit.ops.cuda.kernels import Kernels

VERDICT = "detkit self-test:"  # followed by the fault, or by nothing
# Troubles of this machine or this one card, where a verdict holds for every card of its model.
_NOT_THE_KERNELS = ("out of memory", "can't allocate memory", "uncorrectable")


def judge(load: Callable[[], Backend], device: torch.device) -> None:
    try:
        faults = selftest.find_faults(load(), device)
        fault = f"wrong answers from {abridge(faults, 3)}" if faults else ""
    except RuntimeError as error:
        if any(cause in str(error).lower().replace("_", " ") for cause in _NOT_THE_KERNELS):
            raise
        fault = first_line(error)
    print(f"\n{VERDICT} {fault}", flush=True)


def main(index: int) -> None:
    device = torch.device("cuda", index)
    # A card that is full or taken fails here, with no verdict.
    torch.cuda.set_device(device)
    torch.ones(1, device=device).item()
    image = compiler.build(torch.cuda.get_device_capability(index))
    judge(lambda: Kernels(image, index), device)


if __name__ == "__main__":
    main(int(sys.argv[1]))
