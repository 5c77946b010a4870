"""Guards that leave the host process as it was, for the functions that other programs call."""

import contextlib
import multiprocessing
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from detkit.utils.console import default_logging
from detkit.utils.shared import shared

_RANDOM_METHODS = (torch.Tensor.uniform_, torch.Tensor.normal_, torch.Tensor.bernoulli_)
_RANDOM_FACTORIES = (torch.rand, torch.randn, torch.randint, torch.randperm)


@contextlib.contextmanager
def library_call() -> Iterator[None]:
    """Show detkit's messages in the block, and then undo what a run changes in the process."""
    # The current GPU belongs to the thread. -1 selects none, and so does not initialise CUDA.
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    with default_logging(), _restore_generators(), _restore_start_method(), torch.cuda.device(gpu):
        yield


@shared
@contextlib.contextmanager
def _restore_generators() -> Iterator[None]:
    """Restore torch's default generators, which training seeds at every step."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        if not gpus:  # unused until now, they held the seed that `torch.manual_seed` gives all
            torch.cuda.manual_seed_all(torch.initial_seed())


@shared
@contextlib.contextmanager
def _restore_start_method() -> Iterator[None]:
    """Let the host still call `set_start_method`, which raises once any worker has started."""
    method = multiprocessing.get_start_method(allow_none=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(method, force=True)


class PrivateGenerator(TorchFunctionMode):
    """A context in which this thread initialises layers without drawing from torch's generator.

    Saving and restoring that generator would make the host's other threads repeat their draws.
    """

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The functions of `nn.init` name their generator, even if it is None.
        is_random = "generator" in kwargs or func in _RANDOM_METHODS or func in _RANDOM_FACTORIES
        if is_random and kwargs.get("generator") is None and _device(args, kwargs).type == "cpu":
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


def _device(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """Return the device of the tensor that a random function fills or creates."""
    tensor = next((a for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor)), None)
    if tensor is not None:
        return tensor.device
    return torch.device(kwargs.get("device") or torch.get_default_device())
