"""The `train` command. Everything is read and checked before the run's folder is touched."""

import contextlib
import logging
import time
from collections.abc import Sequence

from detkit.config.compose import Config
from detkit.config.user_code import instantiate
from detkit.data.pipeline.workers import check_main_guard, count_workers, exit_if_in_worker
from detkit.errors import InputError
from detkit.evaluation.table import print_metrics
from detkit.training.fast_path_check import enable_fast_paths
from detkit.training.hooks import Hook
from detkit.training.memory import explain_out_of_memory
from detkit.training.resuming import (
    find_last_checkpoint,
    prepare_resumed_run,
    with_stored_config,
)
from detkit.training.run_folder import Run, RunFolder
from detkit.training.setup import announce_run, check_settings, prepare_new_run
from detkit.training.trainer import Trainer
from detkit.utils.devices import choose_device
from detkit.utils.distributed import join_process_group
from detkit.utils.files import write_json

log = logging.getLogger(__name__)


def train(config: Config, hooks: Sequence[Hook] = (), started: float | None = None) -> Run:
    """Run the `train` command.

    `started` is the `time.monotonic()` from which `train.max_minutes` counts.
    """
    exit_if_in_worker()
    started = started or time.monotonic()
    requested = config.settings()
    device = choose_device(requested.device)
    check_main_guard(count_workers(requested.data.workers, device))
    with join_process_group(device) as group, contextlib.ExitStack() as stack:
        if requested.resume and not requested.output_dir:
            raise InputError("resume=true needs the run's folder: add output_dir=FOLDER.")
        folder = group.on_main(lambda: RunFolder.choose(requested.output_dir))
        group.on_main(lambda: folder.check_free(requested.resume, requested.overwrite))
        last = find_last_checkpoint(folder) if requested.resume else None
        if requested.resume and not last:
            config = with_stored_config(config, folder)
        settings, data, model, licence, started_from = (
            prepare_resumed_run(config, folder, last)
            if last
            else prepare_new_run(config, folder, group)
        )
        check_settings(settings, group)
        configured = (instantiate(entry, "train.hooks") for entry in settings.train.hooks)
        hooks = [*hooks, *configured] if group.is_main else []
        transforms = [instantiate(entry, "augment.extra") for entry in settings.augment.extra]

        def claim_folder() -> None:
            stack.enter_context(folder.lock())
            folder.check_free(
                requested.resume, requested.overwrite
            )  # another run may have come first
            if not last:
                folder.clear()
            folder.write_config(settings, started_from)
            if data.held_out is not None:
                write_json(folder.held_out, data.held_out, indent=0)

        group.on_main(claim_folder)
        announce_run(settings, data, device, group, folder)
        enable_fast_paths(device)
        with explain_out_of_memory(settings):
            trainer = Trainer(
                model.to(device),
                data,
                settings,
                folder,
                device,
                group,
                started,
                hooks,
                transforms,
                licence,
                started_from,
            )
            if last:
                trainer.resume(last)
                log.info("Resuming from step %s.", f"{trainer.state.step:,}")
            last = None  # its tensors would stay in memory for the whole run
            metrics = trainer.run()
        print_metrics(metrics)
        if all(figures["AP"] == 0 for figures in metrics.values()):
            log.warning("The model finds none of the validation objects. Look at the losses.")
        if started_from:
            log.info("The run started from %s.", started_from)
        log.info("The best model is %s.", folder.best)
    return Run(folder.path, folder.best, folder.last, metrics)
