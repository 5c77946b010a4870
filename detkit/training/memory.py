"""Turns an out-of-memory error into a message with the settings that would help."""

import contextlib
from collections.abc import Iterator

from detkit.config.schema import Settings
from detkit.errors import InputError, first_line, is_out_of_memory


@contextlib.contextmanager
def explain_out_of_memory(settings: Settings) -> Iterator[None]:
    """Re-raise an out-of-memory error in the block as an `InputError` that suggests settings."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        train, side = settings.train, settings.preprocess.short_side
        fixes = [
            f"train.accumulate={2 * train.accumulate}, which keeps the batch of {train.batch_size}",
            f"a preprocess.short_side below {side}" if side else "a smaller data.crop_size",
            "a smaller backbone, or config=finetune_lite",
        ]
        if train.accumulate >= train.batch_size:
            del fixes[0]
        raise InputError(
            f"Out of memory: {first_line(error)}\nTo use less, try: {'; '.join(fixes)}."
        ) from error
