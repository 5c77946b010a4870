"""Selection of the device and precision, and transfers to the device."""

import contextlib
import os
from collections.abc import Iterator

import torch

from detkit.errors import InputError, first_line
from detkit.utils.shared import shared

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | torch.device) -> torch.device:
    """Resolve the `device` key. Raises InputError if that device cannot be used.

    `auto` is a GPU if there is one. Under `torchrun`, each process takes the GPU of its local rank.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device={name} is unknown. Use auto, cpu, cuda or cuda:N.") from None
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= (count := torch.cuda.device_count()):
            raise InputError(
                f"device={name} needs GPU {index}, but PyTorch finds {count} GPUs. Use device=cpu."
            )
        return torch.device("cuda", index)
    try:
        torch.ones(1, device=device).item()
    except Exception as error:  # each kind of device fails in its own way
        raise InputError(f"device={name} cannot be used: {first_line(error)}") from None
    return device


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the autocast dtype for a `precision` setting; float32 means no autocast."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def cpu_has_bf16() -> bool:
    """Return whether the processor multiplies bf16 numbers itself."""
    has = torch.cpu.get_capabilities()
    return any(has.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[object]:
    """Return a context for mixed precision in `dtype`, which does nothing for float32."""
    return (
        contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)
    )


@contextlib.contextmanager
def cudnn_benchmark(enabled: bool = True) -> Iterator[None]:
    """Turn on `cudnn.benchmark` inside the block, unless deterministic results are required."""
    cudnn = torch.backends.cudnn
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    with _benchmark_on() if enabled and not is_deterministic else contextlib.nullcontext():
        yield


@shared
@contextlib.contextmanager
def _benchmark_on() -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def send_scalars(values: list[float], device: torch.device) -> torch.Tensor:
    """Return `values` as a tensor [N] on `device`, without synchronising.

    It is float64 on the CPU, to keep every digit, and otherwise float32, which GPU kernels take.
    """
    dtype = torch.float64 if device.type == "cpu" else torch.float32
    staged = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)


def describe_device(device: torch.device) -> str:
    """Return the device's name for logs, with its GPU model or its number of threads."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


def seed_device(seed: int, device: torch.device) -> None:
    """Seed the random number generator of `device`; on a CPU or CUDA device, no other."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)
