"""The checksum that an exported ONNX file holds of itself, since the format has none."""

import hashlib
from pathlib import Path

from detkit.errors import InputError

_LABEL = b"detkit checksum "
_BLANK = b"0" * 76  # the file's size in 12 digits, then its SHA-256
PLACEHOLDER = (_LABEL + _BLANK).decode()  # the model's `doc_string`, until it is filled in


def fill_in_checksum(path: Path) -> None:
    """Replace the `PLACEHOLDER` in the file by its checksum, which is as long."""
    content = path.read_bytes()
    start = content.index(PLACEHOLDER.encode()) + len(_LABEL)
    with path.open("r+b") as file:
        file.seek(start)
        file.write(_checksum(content, start))


def verify_checksum(content: bytes, path: Path) -> None:
    """Raise if the file's bytes have changed. One of another size was rewritten by some tool."""
    if _LABEL not in content:
        return
    start = content.index(_LABEL) + len(_LABEL)
    stored, found = content[start : start + len(_BLANK)], _checksum(content, start)
    if stored != found and stored[:12] == found[:12]:
        raise InputError(
            f"{path} is damaged: its checksum does not match. Copy or export it again. "
            "If you changed it on purpose, clear the model's doc_string."
        )


def _checksum(content: bytes, start: int) -> bytes:
    view = memoryview(content)
    digest = hashlib.sha256(view[:start])
    digest.update(view[start + len(_BLANK) :])
    return f"{len(content):012}{digest.hexdigest()}".encode()
