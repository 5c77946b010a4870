"""The entry point of a job: `python -m gpu_kit.jobs FUNCTION [ARGUMENT ...]`."""

import sys
from collections.abc import Callable

from detkit.utils.console import start_logging
from gpu_kit.jobs import distributed, learning, speed

_FUNCTIONS: list[Callable[..., None]] = [
    speed.self_test,
    speed.speed,
    speed.compiled_speed,
    speed.trainer,
    learning.fine_tune,
    learning.compiled_fine_tune,
    learning.life_cycle,
    learning.variants,
    distributed.distributed,
    distributed.compiled_distributed,
]

if __name__ == "__main__":
    start_logging()
    {function.__name__: function for function in _FUNCTIONS}[sys.argv[1]](*sys.argv[2:])
