"""The `doctor` command: reports versions, devices, and which kernels run on each and why."""

import logging
import os
import platform
from collections.abc import Iterator
from importlib import metadata

import torch

import detkit
from detkit.errors import abridge
from detkit.ops import backends, selftest
from detkit.ops.cpu import library
from detkit.utils.devices import describe_device

log = logging.getLogger(__name__)

_PACKAGES = ("torch", "torchvision", "timm", "numpy", "pycocotools", "cuda-bindings")


class _Failure(str):
    """A line of the report that describes a failed self-test."""


def _verdict(test: str, failure: str | None) -> str:
    return _Failure(f"  {test}: FAILED, {failure}") if failure else f"  {test}: passed"


def run() -> bool:
    """Log the report, and return whether no self-test failed."""
    passed = True
    for line in _report():
        log.info("%s", line)
        passed &= not isinstance(line, _Failure)
    return passed


def _report() -> Iterator[str]:
    yield f"detkit {detkit.__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    if forced := os.environ.get(backends.ENV_VAR):
        yield f"{backends.ENV_VAR}={forced} is set."

    cpu = torch.device("cpu")
    yield f"{describe_device(cpu)}, {torch.backends.cpu.get_cpu_capability()}"
    choice = backends.choose(cpu)
    build = f"C++, {next(iter(library.runnable_builds()), 'no')} build"
    yield from _describe(choice, build)
    failures = selftest.find_failures(choice.kernels, cpu)
    yield _verdict("self-test", f"wrong answers from {abridge(failures)}" if failures else None)

    if not torch.cuda.is_available():
        built = f"is built for CUDA {torch.version.cuda}, but finds no device"
        yield f"No GPU: this PyTorch {built if torch.version.cuda else 'is built without CUDA'}."
        return
    for index in range(torch.cuda.device_count()):
        yield from _report_gpu(torch.device("cuda", index))


def _report_gpu(device: torch.device) -> Iterator[str]:
    major, minor = torch.cuda.get_device_capability(device)
    yield f"{describe_device(device)}, sm_{major}{minor}, PyTorch for CUDA {torch.version.cuda}"
    try:
        loading = backends.cuda_loading()
        supported = loading.driver.version()
        yield "  NVRTC {}.{}, ".format(*loading.compiler.version()) + (
            f"driver for CUDA {supported // 1000}.{supported % 1000 // 10}, "
            f"cache in {loading.cache.folder()}"
        )
        # Bypass the cached verdict, so that a failure that has since been fixed is cleared.
        failure = loading.self_test(device.index, refresh=True)
        yield _verdict("self-test of the native kernels", failure)
    except (OSError, RuntimeError) as error:
        yield f"  self-test of the native kernels: not run, {error}"
    yield from _describe(backends.choose(device), "CUDA")


def _describe(choice: backends.Choice, native: str) -> Iterator[str]:
    yield f"  kernels: {choice.name}" + (f" ({native})" if choice.name == "native" else "")
    yield from (f"  {reason}" for reason in choice.reasons)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"
