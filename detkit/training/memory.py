"""Answers running out of memory with the settings that would help."""

import contextlib
from collections.abc import Iterator

import torch

from detkit.config.schema import Settings
from detkit.errors import InputError, first_line


@contextlib.contextmanager
def explain_out_of_memory(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not is_memory and "can't allocate memory" not in str(error):  # the CPU's has no type
            raise
        train, side = settings.train, settings.preprocess.short_side
        remedies = [
            f"train.accumulate={2 * train.accumulate}, which keeps the batch of {train.batch_size}",
            f"a preprocess.short_side below {side}" if side else "a smaller data.crop_size",
            "a smaller backbone, or config=finetune_lite",
        ]
        if train.accumulate >= train.batch_size:
            del remedies[0]
        raise InputError(
            f"Out of memory: {first_line(error)}\nThese need less: {'; '.join(remedies)}."
        ) from error
