"""Walks a folder tree, visiting each folder once and leaving out detkit's own results."""

import collections
import os
from collections.abc import Callable, Iterator
from pathlib import Path

OnSkip = Callable[[Path, str], None]  # takes a folder, and why it is left out: "that are ..."


def walk(
    root: Path, depth: int, on_skip: OnSkip = lambda folder, reason: None
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder down to `depth` with its file names, sorted.

    Links are followed last, so a folder is met under its own name, and never twice. Hidden files
    and folders and `__MACOSX` are ignored. `on_skip` hears of every other folder that is left out.
    """
    real_root = Path(os.path.realpath(root))
    seen = set(real_root.parents)  # a link to a parent leads back here too
    pending = collections.deque([(root, real_root, 0)])
    while pending:
        folder, real, level = pending.popleft()
        if real in seen:
            on_skip(folder, "that are links back into the same tree")
            continue
        if level > depth:
            on_skip(folder, f"that are more than {depth} levels deep")
            continue
        seen.add(real)
        _, folders, files = next(os.walk(folder), (None, None, []))
        if folders is None:
            on_skip(folder, "that cannot be read")
        elif level and {"log.jsonl", "config.yaml"} <= set(files):
            on_skip(folder, "that hold detkit's own results")
        else:
            yield folder, sorted(name for name in files if not name.startswith("."))
            names = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
            below = [(folder / name, Path(os.path.realpath(real / name))) for name in names]
            links = {path for path, target in below if target != real / path.name}
            pending.extend((*pair, level + 1) for pair in below if pair[0] in links)
            pending.extendleft((*pair, level + 1) for pair in below[::-1] if pair[0] not in links)
