"""The output folder of the commands other than `train`."""

from collections.abc import Iterable
from pathlib import Path

from detkit.commands.unrecorded import RECOGNISERS
from detkit.config.compose import Config
from detkit.config.schema import Settings
from detkit.errors import InputError
from detkit.utils.files import user_path
from detkit.utils.outputs import OutputFolder


def open_output(config: Config, command: str, names: Iterable[str] = ()) -> OutputFolder:
    """Return a command's output folder, after checking that the files `names` can go into it.

    Earlier results are replaced, unless the user set `overwrite=false`.
    """
    settings = config.settings()
    output = OutputFolder(
        choose_output(settings, command),
        "convert" if command == "add_masks" else command,  # two sets must not mix in a folder
        overwrite=settings.resume or config.user.get("overwrite") is not False,
        recognise=RECOGNISERS.get(command, lambda folder: ()),
        keep_earlier=command == "export",  # the other formats' models
    )
    output.protect(Path(name) for name in (settings.checkpoint, settings.predictions) if name)
    output.check(names)
    return output


def choose_output(settings: Settings, command: str) -> Path:
    """Return `output_dir`, or else a folder `command` in the checkpoint's run or in `runs/`."""
    if settings.output_dir:
        folder = user_path(settings.output_dir)
    else:
        source = user_path(settings.checkpoint or "")
        run = source if source.is_dir() else source.parent
        folder = (run if settings.checkpoint and is_run(run) else Path("runs")) / command
    if folder.exists() and not folder.is_dir():
        raise InputError(f"output_dir={folder} is a file. Choose a folder.")
    return folder


def is_run(folder: Path) -> bool:
    """Return whether `folder` holds a training run."""
    return (folder / "config.yaml").exists() and (folder / "log.jsonl").exists()
