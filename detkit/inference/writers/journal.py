"""The journal of a `predict` or `add_masks` job: each image's results, appended as they come.

Tables are written from it, so that memory stays flat, and a stopped job resumes from it. Each
process of each attempt appends to a file of its own, in the order of the sources. The first line
describes the job. Any other has two JSON values, parted by a tab: the source's name and stamp with
the frame's position, and then the frame's entry. A position of null ends a source.
"""

import collections
import contextlib
import heapq
import itertools
import json
import math
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from detkit.config import schema
from detkit.errors import InputError, abridge
from detkit.utils.files import explain_write_errors

Entry = dict[str, Any]

_FILES = ".detkit-*.journal"


class Progress(NamedTuple):
    """How far a job is, by the names of its sources."""

    frames: collections.Counter[str]
    ended: set[str]


class Journal:
    """The journal in `folder`, of the job that `description` describes.

    `stamps` has each source's name and stamp, in order. Entries of others are ignored.
    """

    def __init__(
        self, folder: Path, description: Mapping[str, Any], stamps: Mapping[str, str]
    ) -> None:
        self._folder, self._description = folder, json.loads(json.dumps(description))
        self._sources = {name: (order, own) for order, (name, own) in enumerate(stamps.items())}
        self._file: IO[bytes] | None = None

    def check(self) -> None:
        """Raise unless the journal on disk is of the same job."""
        for path in self._folder.glob(_FILES):
            with path.open("rb") as file, contextlib.suppress(ValueError, AttributeError):
                stored = json.loads(file.readline()).items()
                now = self._description
                if changed := [f"{k}={schema.show(v)}" for k, v in stored if now.get(k, v) != v]:
                    break
        else:
            return
        raise InputError(
            f"resume=true, but the job in {self._folder} had {abridge(changed)}. Give the same "
            "again, or leave out resume=true to start anew."
        )

    def clear(self) -> None:
        """Remove the files of earlier attempts."""
        for path in self._folder.glob(_FILES):
            path.unlink()

    def append(self, source: str, position: int | None, entry: Entry | None = None) -> None:
        """Record a frame's entry, or with no `position` that the source is complete."""
        head = json.dumps([source, self._sources[source][1], position])
        with explain_write_errors(self._folder):
            if self._file is None:
                self._file = (self._folder / _FILES.replace("*", secrets.token_hex(6))).open("xb")
                self._file.write(f"{json.dumps(self._description)}\n".encode())
            self._file.write(f"{head}\t{json.dumps(entry, separators=(',', ':'))}\n".encode())
            self._file.flush()

    def close(self) -> None:
        """Close this process's file."""
        if self._file:
            with contextlib.suppress(OSError):  # `append` has reported it
                self._file.close()

    def snapshot(self) -> "Snapshot":
        """Return the journal as it is now, whatever is appended later."""
        sizes = {path: path.stat().st_size for path in sorted(self._folder.glob(_FILES))}
        return Snapshot(sizes, self._sources)


class Snapshot(NamedTuple):
    """A journal's files up to their `sizes`."""

    sizes: dict[Path, int]
    sources: dict[str, tuple[int, str]]

    def progress(self) -> Progress:
        """Return how many frames of each source are recorded, and which are complete."""
        progress = Progress(collections.Counter(), set())
        for (_, position), source, _ in self._merged():
            if position == math.inf:
                progress.ended.add(source)
            else:
                progress.frames[source] += 1
        return progress

    def entries(self, source: str | None = None) -> Iterator[tuple[int, Entry]]:
        """Yield the position and the entry of each frame in order: of all sources, or of one."""
        for (_, position), name, text in self._merged():
            if position != math.inf and source in (None, name):
                try:
                    yield int(position), json.loads(text)
                except ValueError:
                    folder = next(iter(self.sizes)).parent
                    raise InputError(
                        f"The journal in {folder} is damaged. Run again without resume=true."
                    ) from None

    def _merged(self) -> Iterator[tuple[tuple[int, float], str, bytes]]:
        lines = heapq.merge(*map(self._lines, self.sizes), key=lambda line: line[0])
        return (next(same) for _, same in itertools.groupby(lines, key=lambda line: line[0]))

    def _lines(self, path: Path) -> Iterator[tuple[tuple[int, float], str, bytes]]:
        """Yield each line's rank in the order, its source and its entry, up to any damage."""
        with path.open("rb") as file, contextlib.suppress(ValueError, TypeError):
            read = len(file.readline())
            for line in file:
                if (read := read + len(line)) > self.sizes[path] or not line.endswith(b"\n"):
                    return  # half a line, after a kill
                head, _, text = line.partition(b"\t")
                source, stamp, position = json.loads(head)
                order, current = self.sources.get(source, (0, None))
                if stamp == current:
                    yield (order, math.inf if position is None else int(position)), source, text
