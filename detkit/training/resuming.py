"""Prepares a resumed run: the stored settings, plus the overrides that resuming allows."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from detkit.checkpoint.format import Checkpoint
from detkit.checkpoint.reading import read_checkpoint
from detkit.checkpoint.restore import restore_model
from detkit.config import schema
from detkit.config.compose import LENGTH_KEYS, Config
from detkit.config.schema import Settings, Trait
from detkit.config.user_code import refuse_stored_code, without_paths
from detkit.data.loading import with_attribute_targets
from detkit.errors import InputError, abridge
from detkit.training.run_folder import RunFolder, stored_settings
from detkit.training.setup import PreparedRun, absolute_paths, load_data_for

log = logging.getLogger(__name__)

_LR_KEYS = ("optim.lr", "optim.lr_batch_size")


def check_changes(stored: Mapping[str, Any], settings: Settings, where: str) -> None:
    """Log the settings that differ from the stored run's, and raise for those fixed on resume."""
    before, refused = schema.flatten(schema.to_settings(stored)), []
    for key, value in stored_settings(settings).items():
        if value != before[key]:
            change = f"{key} from {schema.show(before[key])} to {schema.show(value)}"
            is_fixed = schema.has_trait(key, Trait.FIXED_ON_RESUME)
            has_moved = without_paths(value) == without_paths(before[key])
            if is_fixed and not has_moved and not schema.has_trait(key, Trait.ADJUSTABLE):
                refused.append(change)
            else:
                log.info("Resuming changes %s.", change)
    if refused:
        raise InputError(
            f"resume=true cannot change {'; '.join(refused)}. Undo that, or start a new run "
            f"in another output_dir with weights={where}."
        )


def find_last_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """Read `last.pt`, or return None if the run has saved nothing yet.

    That is no error, so that a requeued job can always pass `resume=true`.
    """
    if not folder.last.exists():
        if folder.best.exists():
            raise InputError(
                f"{folder.last} is missing, so the run cannot be resumed. Start a new one in "
                f"another output_dir with weights={folder.best}."
            )
        log.warning("%s holds no checkpoint to resume, so the run starts at step 0.", folder.path)
        return None
    last = read_checkpoint(folder.last)
    if last.training is None:
        raise InputError(
            f"{folder.last} holds no training state. Start a new run with weights={folder.last}."
        )
    return last


def has_lost_best(folder: RunFolder) -> bool:
    """Return whether `best.pt` is missing or damaged, and warn if so."""
    try:
        read_checkpoint(folder.best)
    except InputError as error:
        log.warning("%s\nThe best model is chosen anew, from the one in last.pt on.", error)
        return True
    return False


@contextlib.contextmanager
def explain_incomplete_state(folder: RunFolder) -> Iterator[None]:
    """Turn an error from reading the training state in `last.pt` into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The training state in {folder.last} cannot be restored ({error!r}). Start a new "
            f"run in another output_dir with weights={folder.last}."
        ) from error


def with_stored_config(config: Config, folder: RunFolder) -> Config:
    """Return `config` on top of the stored one, for a run killed before its first checkpoint.

    A `config` that names its own base or data is returned unchanged.
    """
    if (
        config.base
        or schema.with_trait(config.user, Trait.DATA_PATH)
        or not folder.config.is_file()
    ):
        return config
    stored = Config(folder.config)
    refuse_stored_code(stored.user, config.user, str(folder.config))
    return Config(folder.config, config.user, config.source)


def prepare_resumed_run(config: Config, folder: RunFolder, last: Checkpoint) -> PreparedRun:
    """Apply the user's keys to the stored settings, read the data and restore the model."""
    assert last.training is not None
    # Flattened, because code could otherwise hide from the check in a nested section.
    with explain_incomplete_state(folder):
        stored = schema.flatten(last.training["settings"])
    overrides = schema.without_auto(config.user)
    refuse_stored_code(stored, overrides, str(folder.last))
    if overrides.get("optim.lr_batch_size"):  # the stored lr is already scaled from these two
        overrides = {k: v for k, v in overrides.items() if k not in _LR_KEYS}
        log.info("optim.lr stays %s. To change it, give it alone.", stored.get("optim.lr"))
    lengths = dict.fromkeys(LENGTH_KEYS) if overrides.keys() & LENGTH_KEYS else {}
    settings = schema.to_settings(stored | lengths | overrides, config.sources)
    data = load_data_for(settings, last.held_out or ())
    settings = absolute_paths(settings)
    check_changes(stored, settings, str(folder.last))
    if data.train.classes != last.classes:
        raise InputError(
            f"{data.train.file} has different classes from the run in {folder.path}, which has "
            f"{abridge(c.name for c in last.classes)}. Start a new run with weights={folder.last}."
        )
    data = with_attribute_targets(data, settings.model.attributes)
    model = restore_model(last, settings, str(folder.last))
    return PreparedRun(settings, data, model, last.licence, last.started_from)
