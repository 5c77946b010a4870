"""Compiling, self-testing and loading the CUDA kernels for a GPU."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import torch

from detkit.ops.cuda import cache, compiler, driver, probe
from detkit.ops.cuda.kernels import Kernels

log = logging.getLogger(__name__)

_CHILD = ["-m", probe.__name__]
_TIMEOUT_SECONDS = 240


class NoVerdictError(OSError):
    """The self-test could not run to the point of passing or failing the kernels."""


def load(index: int, forced: bool) -> Kernels:
    """Return the kernels for the GPU `index`. Raises OSError, with the reason, if unusable.

    `forced` accepts kernels that could not be tested, but never kernels that failed.
    """
    if _is_capturing(index):
        raise RuntimeError(
            "detkit's kernels cannot be loaded while a CUDA graph is captured. "
            "Run the code once before capturing it."
        )
    try:
        if failure := self_test(index):
            raise OSError(f"they failed their self-test: {failure}")
    except NoVerdictError:
        if not forced:
            raise
    try:
        return Kernels(compiler.build(torch.cuda.get_device_capability(index)), index)
    except driver.DriverError as error:
        raise OSError(str(error)) from error


def _is_capturing(index: int) -> bool:
    # The query goes to the current GPU, and would create a CUDA context there.
    is_other_gpu = torch.cuda.is_initialized() and torch.cuda.current_device() != index
    return not is_other_gpu and torch.cuda.is_current_stream_capturing()


def self_test(index: int, refresh: bool = False) -> str:
    """Test the kernels in a child process, and return the failure, or "" if they passed.

    The verdict is cached on disk; `refresh` runs the test again.
    """
    image = compiler.build(torch.cuda.get_device_capability(index))
    gpu_name = torch.cuda.get_device_name(index)
    launchers = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    try:
        versions = (driver.version(), torch.__version__)
    except driver.DriverError as error:
        raise OSError(str(error)) from error

    def run() -> bytes:
        log.info("Checking the CUDA kernels on %s; the result is cached for later runs.", gpu_name)
        return _run_child(index).encode()

    entry = cache.entry("verdict", image, launchers, gpu_name, versions)
    return cache.get_or_create(entry, run, refresh).decode()


def _run_child(index: int) -> str:
    # The child imports what this process would, and nothing else from the current folder.
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    try:
        child = subprocess.run(
            [sys.executable, "-P", *_CHILD, str(index)],
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise NoVerdictError(f"their self-test took over {_TIMEOUT_SECONDS} seconds") from None
    except OSError as error:
        raise NoVerdictError(f"their self-test could not start: {error}") from error
    for line in child.stdout.splitlines():
        if line.startswith(probe.VERDICT):
            return line.removeprefix(probe.VERDICT).strip()
    errors = [
        line for line in child.stderr.splitlines() if "error" in line.lower() and ": " in line
    ]
    cause = errors[-1].strip()[:200] if errors else f"exit status {child.returncode}"
    raise NoVerdictError(f"their self-test could not run: {cause}")
