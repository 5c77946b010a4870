"""Unpacks a zip into the user's cache, once, so that it can be read like any folder."""

import logging
import shutil
import stat
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

import filelock

from detkit.data.formats.cache import cache_folder
from detkit.errors import InputError, abridge, first_line
from detkit.utils.console import track

log = logging.getLogger(__name__)

MAX_ENTRIES = 2_000_000
# A zip may unpack to whichever is more. Label files shrink about tenfold, and photos hardly.
MAX_BYTES, MAX_RATIO = 1 << 30, 100
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile bounds the output of no other
_OTHER_ARCHIVES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".7z", ".rar")
_BY_HAND = "Unpack it yourself, and name the folder."

Members = dict[tuple[str, ...], zipfile.ZipInfo]  # by the parts of their path


def unpacked(path: Path) -> Path:
    """Return the folder with the files of the zip `path`, or `path` itself if it is no zip."""
    if path.is_file() and path.name.lower().endswith(_OTHER_ARCHIVES):
        raise InputError(f"{path} is an archive, and only zips are read. {_BY_HAND}")
    if not (path.is_file() and path.suffix.lower() == ".zip"):
        return path
    try:
        with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
            return _unpack(archive, path)
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f"{path} has file names that are not UTF-8. {_BY_HAND}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise InputError(
            f"{path} is not a whole zip: {first_line(error)}. Download or copy it again."
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be unpacked: {first_line(error)}. {_BY_HAND}") from None


def _unpack(archive: zipfile.ZipFile, path: Path) -> Path:
    members = _checked_members(archive, path)
    home = cache_folder(repr([(parts, own.CRC, own.file_size) for parts, own in members.items()]))
    folder, partial = home / path.name, home / ".partial"
    with filelock.FileLock(home / ".lock"):  # every process of a run comes here
        if not folder.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
            if (size := sum(own.file_size for own in members.values())) > _free_bytes(home):
                raise InputError(
                    f"{path} unpacks to {size >> 20:,} MB, which do not fit into {home}. "
                    "Make room, or set XDG_CACHE_HOME to a folder on another disk."
                )
            log.info("Unpacking %s into %s.", path, folder)
            try:
                _extract(archive, members, partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    # A zipped folder is that folder, whose name then says nothing of splits.
    tops = {parts[0] if len(parts) > 1 else "" for parts in members}
    return folder / tops.pop() if len(tops) == 1 else folder


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def _checked_members(archive: zipfile.ZipFile, path: Path) -> Members:
    """Return the files to unpack. Raise `InputError` if any is unsafe, or all are too much."""
    entries = archive.infolist()
    size = sum(entry.file_size for entry in entries)
    if len(entries) > MAX_ENTRIES or size > max(MAX_BYTES, MAX_RATIO * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to {len(entries):,} files of {size >> 20:,} MB. The limits are "
            f"{MAX_ENTRIES:,} files, and {MAX_BYTES >> 20:,} MB or {MAX_RATIO} times the zip's "
            "size. If you trust it, unpack it yourself, and name the folder."
        )
    members: Members = {}
    links, replaced = [], []
    for entry in entries:
        name = PureWindowsPath(entry.filename)  # which splits at either slash
        parts = name.parts
        if name.anchor or ".." in parts:
            raise InputError(f"{path} is refused: its entry {entry.filename} leads out of it.")
        if not parts or entry.filename.endswith(("/", "\\")) or _is_litter(parts):
            continue
        if entry.flag_bits & 1 or entry.compress_type not in _METHODS:
            cause = "has a password" if entry.flag_bits & 1 else "is not compressed by Deflate"
            raise InputError(f"{path}: {entry.filename} {cause}. {_BY_HAND}")
        if stat.S_ISLNK(entry.external_attr >> 16):
            links.append(entry.filename)
            continue
        if members.get(parts, entry).CRC != entry.CRC:
            replaced.append(entry.filename)
        members[parts] = entry
    for names, text in ((links, "are links; not read"), (replaced, "replace one of their name")):
        if names:
            log.warning("%s: %d entries %s (%s).", path, len(names), text, abridge(names, 3))
    if not members:
        raise InputError(f"{path} holds no files.")
    return members


def _is_litter(parts: tuple[str, ...]) -> bool:
    return parts[0] == "__MACOSX" or parts[-1] == ".DS_Store" or parts[-1].startswith("._")


def _extract(archive: zipfile.ZipFile, members: Members, folder: Path) -> None:
    for parts, entry in track(list(members.items()), "Unpacking"):
        target = folder.joinpath(*parts)
        if not target.is_relative_to(folder):  # on Windows, a later part may name a drive
            raise ValueError(f"its entry {entry.filename} leads out of it")
        target.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(entry) as source, target.open("wb") as file:
            shutil.copyfileobj(source, file)
