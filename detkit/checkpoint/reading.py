"""Reads a detkit, torchvision or detectron2 checkpoint, without running any code in it."""

import difflib
import logging
from collections.abc import Sequence
from pathlib import Path

from detkit.checkpoint.convert.importer import import_content
from detkit.checkpoint.format import Checkpoint, from_content, is_own
from detkit.checkpoint.unpickling import load_content
from detkit.checkpoint.zoo.download import fetch
from detkit.checkpoint.zoo.published import PUBLISHED
from detkit.config import schema
from detkit.config.schema import Trait
from detkit.errors import InputError, abridge
from detkit.utils.files import user_path
from detkit.utils.integrity import non_finite

log = logging.getLogger(__name__)


def read_checkpoint(name: str | Path, class_names: Sequence[str] | None = None) -> Checkpoint:
    """Read the checkpoint that `name` refers to, converting another framework's file.

    `class_names` name the classes of such a file, which stores none.
    """
    path = locate(name)
    content = load_content(path)
    if is_own(content) and class_names is not None:
        log.warning("%s stores its own class names, so class_names is not used.", path)
    checkpoint = (
        from_content(content, path)
        if is_own(content)
        else import_content(content, path, class_names)
    )
    _check_finite(checkpoint, path)
    return checkpoint


def _check_finite(checkpoint: Checkpoint, path: Path) -> None:
    """Refuse weights with a NaN or an infinity. Only a user's own module may need one."""
    if not (names := non_finite(checkpoint.weights)):
        return
    found = f"{path} has NaN or infinity in {len(names):,} tensors ({abridge(names, 2)})"
    if any(schema.with_trait(checkpoint.settings, Trait.CODE).values()):
        log.warning("%s. Unless your own modules hold those on purpose, it is damaged.", found)
    else:
        raise InputError(
            f"{found}: its training diverged, or the file is damaged. Use an earlier checkpoint, "
            "or train again with a lower optim.lr."
        )


def locate(name: str | Path) -> Path:
    """Return the path of a checkpoint, given as a file, a run folder or a model zoo name.

    A run folder means its `best.pt`. Published weights are downloaded unless they are cached.
    """
    path = user_path(name)
    if path.is_dir():
        path /= "best.pt"
    if path.is_file():
        return path
    if str(name) in PUBLISHED:
        return fetch(PUBLISHED[str(name)])
    nearest = difflib.get_close_matches(str(name), PUBLISHED, n=1)
    hint = f" Did you mean the published weights '{nearest[0]}'?" if nearest else ""
    raise InputError(f"{path}: there is no such checkpoint.{hint}")
