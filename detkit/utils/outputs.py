"""A job's output folder, in which only files that detkit wrote are ever replaced or removed."""

import collections
import contextlib
import hashlib
import json
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from detkit.errors import InputError, abridge
from detkit.utils import files

log = logging.getLogger(__name__)

_LEDGER = ".detkit-{}.jsonl"  # for each kind of job, a line with the name and hash of each file
_DATA_SET_JOBS = ("convert", "add_masks")
_LOCK_SECONDS = 5
_CLOCK_SLACK_SECONDS = 2  # FAT rounds a file's time down by as much


def refuse_foreign(paths: Iterable[Path]) -> None:
    """Raise if there are any `paths`: files in the way of a job that are not detkit's own."""
    if paths := list(paths):
        raise InputError(
            f"This would replace {abridge(paths, 3)}, which detkit did not write, or which has "
            "been edited since. Move what is in the way, or choose another output_dir."
        )


class OutputFolder(contextlib.AbstractContextManager["OutputFolder"]):
    """Writes a job's files atomically, and records their hashes, by which it knows them later.

    Nothing on disk changes until the first file is complete. The results of an earlier job of
    the same kind are removed then, so that they cannot be taken for this one's.

    Args:
        path: The folder, which need not exist.
        job: The kind of job, such as "predict".
        overwrite: False refuses to replace even detkit's own files.
        recognise: Finds the files of this kind of job in a folder that has no record of them.
        keep_earlier: Leave an earlier job's other files.
    """

    def __init__(
        self,
        path: Path,
        job: str,
        overwrite: bool = True,
        recognise: Callable[[Path], Iterable[Path]] = lambda folder: (),
        keep_earlier: bool = False,
    ) -> None:
        self.path, self._overwrite, self.keep_earlier = path, overwrite, keep_earlier
        self._ledger = path / _LEDGER.format(job)
        self._inputs = set[Path]()
        self._lock = filelock.FileLock(
            self._ledger.with_suffix(".lock"), _LOCK_SECONDS, thread_local=False
        )
        self._mutex, self._is_claimed = threading.RLock(), False
        self._hashes: dict[Path, set[str]] = collections.defaultdict(set)
        for ledger in path.glob(_LEDGER.format("*")):
            for file, digest in _read_ledger(ledger):
                self._hashes[file].add(digest)
        self._recognised = set() if self._ledger.exists() else set(recognise(path))
        self._recognised -= self._hashes.keys()
        self._written: set[Path] = set()
        self._removed: set[Path] = set()
        self._mark, self._started, self._swept = f"{job}-", time.time(), set[Path]()

    def protect(self, inputs: Iterable[Path]) -> None:
        """Never replace or remove `inputs`, the files that the job reads."""
        self._inputs.update(files.user_path(file).resolve() for file in inputs)

    def owns(self, file: Path) -> bool:
        """Return whether detkit wrote `file` here, and it has not been changed since."""
        if not file.is_file() or file.is_symlink():
            return False
        return file in self._recognised or (
            file in self._hashes and file_hash(file) in self._hashes[file]
        )

    def earlier_files(self) -> list[Path]:
        """Return the files that are left from an earlier job of this kind."""
        listed = self._recognised | {file for file, _ in _read_ledger(self._ledger)}
        return sorted(file for file in listed - self._written if self.owns(file))

    def check(self, names: Iterable[str | Path]) -> None:
        """Raise unless the files `names` can all be written. Call it before any work."""
        targets = [self.path / name for name in names]
        for folder in {self.path, *(target.parent for target in targets)}:
            files.check_writable(folder)
        taken = [file for file in targets if os.path.lexists(file) and file not in self._written]
        for file in taken:
            if file.resolve() in self._inputs:
                raise InputError(f"The results would replace {file}. Choose another output_dir.")
            if not self._overwrite:
                raise InputError(f"{file} exists, and overwrite=false. Choose another output_dir.")
        refuse_foreign(file for file in taken if not self.owns(file))

    @contextlib.contextmanager
    def replacing(self, name: str | Path, own_folder: bool = False) -> Iterator[Path]:
        """Yield a temporary path, which becomes the file `name` if the block succeeds."""
        target = self.path / name
        files.make_folder(target.parent)
        with files.explain_write_errors(target):
            with files.replace_atomically(target, own_folder, self._mark) as temporary:
                yield temporary
                self.check([name])  # again, as a file may have appeared meanwhile
                self.claim(keep=target)
                self._record(target, file_hash(temporary))
            self._written.add(target)
            if target.parent not in self._swept:
                self._remove_partial_files(target.parent)

    def _remove_partial_files(self, folder: Path) -> None:
        """Remove what a killed job of this kind was writing into `folder`."""
        self._swept.add(folder)
        for partial in folder.glob(files.PARTIAL.replace("*", f"{self._mark}*")):
            with contextlib.suppress(OSError):
                if partial.stat().st_mtime < self._started - _CLOCK_SLACK_SECONDS:
                    (shutil.rmtree if partial.is_dir() else os.unlink)(partial)

    def rename(self, name: str, new_name: str) -> None:
        """Give one of detkit's own files another name."""
        source, target = self.path / name, self.path / new_name
        self.check([name, new_name])
        with files.explain_write_errors(target):
            self.claim(keep=source)
            self._record(target, file_hash(source))
            source.replace(target)

    def clear(self) -> None:
        """Remove an earlier job's files, and the record of them."""
        for file in self.earlier_files():
            file.unlink()
        self._ledger.unlink(missing_ok=True)

    def claim(self, keep: Path | None = None) -> None:
        """Lock the folder, and remove the stale files but `keep`, unless that has been done."""
        with self._mutex:
            if not self._is_claimed:
                files.make_folder(self.path)
                self._take_over(keep)
                self._is_claimed = True

    def join(self) -> None:
        """Write beside the process of this job that has claimed the folder."""
        self._is_claimed = True

    def _take_over(self, keep: Path | None) -> None:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"output_dir={self.path} is in use by another job. Choose another."
            ) from None
        is_clearing, kept = self._overwrite and not self.keep_earlier, []
        for file in self.earlier_files():
            if is_clearing and file != keep and file.resolve() not in self._inputs:
                file.unlink()
                self._removed.add(file)
            else:
                kept.append(self._line(file, file_hash(file)))
        files.write_text(self._ledger, "".join(kept))

    def _record(self, file: Path, digest: str) -> None:
        # Before the file is in place, so that a kill leaves none that is not on record.
        with self._mutex, self._ledger.open("a", encoding="ascii") as ledger:
            self._hashes[file].add(digest)
            ledger.write(self._line(file, digest))

    def _line(self, file: Path, digest: str) -> str:
        return json.dumps([file.relative_to(self.path).as_posix(), digest]) + "\n"

    def __exit__(self, *_: object) -> None:
        self._is_claimed = False
        if stale := {file for file in self._removed if not file.exists()}:
            log.info("Files of the earlier results that were removed: %s.", f"{len(stale):,}")
        for folder in sorted({p for file in stale for p in file.parents}, reverse=True):
            if folder != self.path and folder.is_relative_to(self.path):
                with contextlib.suppress(OSError):  # unless it is empty
                    folder.rmdir()
        if self._lock.is_locked:
            self._lock.release()
            with contextlib.suppress(OSError):
                Path(self._lock.lock_file).unlink()


def _read_ledger(ledger: Path) -> Iterator[tuple[Path, str]]:
    """Yield the files on record with their hashes. None lies outside the ledger's folder."""
    folder = ledger.parent.resolve()
    for line in ledger.read_bytes().splitlines() if ledger.is_file() else []:
        with contextlib.suppress(
            ValueError, TypeError, RecursionError
        ):  # half a line, after a kill
            name, digest = json.loads(line)
            if (folder / name).resolve().is_relative_to(folder):
                yield ledger.parent / name, str(digest)


def file_hash(path: Path) -> str:
    """Return a hash of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def recorded_files(folder: Path) -> set[Path]:
    """Return the files that are on record in `folder` as results. A written data set is none."""
    ledgers = {*folder.glob(_LEDGER.format("*"))}
    ledgers -= {folder / _LEDGER.format(job) for job in _DATA_SET_JOBS}
    return {file for ledger in ledgers for file, _ in _read_ledger(ledger)}
