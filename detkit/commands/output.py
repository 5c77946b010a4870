"""The output folder of the commands other than `train`."""

from pathlib import Path

from detkit.config.compose import Config
from detkit.config.schema import Settings
from detkit.errors import InputError


def choose_output(settings: Settings, command: str) -> Path:
    """Return `output_dir`, or else a folder `command` in the checkpoint's run or in `runs/`."""
    if settings.output_dir:
        folder = Path(settings.output_dir).expanduser()
    else:
        source = Path(settings.checkpoint or "").expanduser()
        run = source if source.is_dir() else source.parent
        folder = (run if settings.checkpoint and is_run(run) else Path("runs")) / command
    if folder.exists() and not folder.is_dir():
        raise InputError(f"output_dir={folder} is a file. Choose a folder.")
    return folder


def is_run(folder: Path) -> bool:
    """Return whether `folder` holds a training run."""
    return (folder / "config.yaml").exists() and (folder / "log.jsonl").exists()


def guard_files(config: Config, *files: Path) -> None:
    """Raise if any of `files` exists and the user set `overwrite=false`.

    By default these commands replace their earlier results.
    """
    for file in files if config.user.get("overwrite") is False else ():
        if file.exists():
            raise InputError(f"{file} exists, and overwrite=false. Choose another output_dir.")
