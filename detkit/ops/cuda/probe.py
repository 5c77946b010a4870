"""The self-test's child process: `python -m detkit.ops.cuda.probe INDEX`.

An illegal memory access corrupts a CUDA context permanently, so the kernels first run in a separate
process. It prints a verdict only if the outcome is due to the kernels.
"""

import sys
from collections.abc import Callable

import torch

from detkit.errors import abridge, first_line
from detkit.ops import selftest
from detkit.ops.contract import Backend
from detkit.ops.cuda import compiler
from detkit.ops.cuda.kernels import Kernels

VERDICT = "detkit self-test:"  # followed by the failure, or by nothing if the kernels passed
# Errors of this machine or this one GPU. They give no verdict, as that is cached per GPU model.
_ENVIRONMENT_ERRORS = ("out of memory", "can't allocate memory", "uncorrectable")


def print_verdict(load: Callable[[], Backend], device: torch.device) -> None:
    """Self-test the kernels that `load` returns, and print the verdict line."""
    try:
        failures = selftest.find_failures(load(), device)
        failure = f"wrong answers from {abridge(failures, 3)}" if failures else ""
    except RuntimeError as error:
        if any(cause in str(error).lower().replace("_", " ") for cause in _ENVIRONMENT_ERRORS):
            raise
        failure = first_line(error)
    print(f"\n{VERDICT} {failure}", flush=True)


def main(index: int) -> None:
    """Self-test the kernels on the GPU `index`."""
    device = torch.device("cuda", index)
    # A GPU that is out of memory or in exclusive use fails here, with no verdict.
    torch.cuda.set_device(device)
    torch.ones(1, device=device).item()
    image = compiler.build(torch.cuda.get_device_capability(index))
    print_verdict(lambda: Kernels(image, index), device)


if __name__ == "__main__":
    main(int(sys.argv[1]))
