"""Checks that a file of weights is whole: its checksums, and that its numbers are finite."""

import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

from torch import Tensor

_CHUNK = 1 << 20


def verify_checksums(file: BinaryIO) -> None:
    """Raise if `file` is a zip archive, as `torch.save` writes, with an entry that is damaged.

    `torch.load` ignores the CRCs. The file is left at its start.
    """
    if file.read(4) == b"PK\x03\x04":
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # 0 if the writer's `set_crc32_options` was off
                    with archive.open(entry) as content:
                        while content.read(_CHUNK):
                            pass
    file.seek(0)


def non_finite(weights: Mapping[str, Any]) -> list[str]:
    """Return the names of the tensors in `weights` that hold a NaN or an infinity."""
    return [
        name
        for name, value in weights.items()
        if isinstance(value, Tensor) and value.is_floating_point() and not _is_finite(value)
    ]


def _is_finite(value: Tensor) -> bool:
    # A finite sum settles it, and is several times faster than a test of each element.
    return bool(value.float().sum().isfinite() or value.double().isfinite().all())
