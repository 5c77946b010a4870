"""The `predict` command: runs a model on images and videos."""

import datetime
import logging

from detkit.commands.output import open_output
from detkit.config.compose import Config
from detkit.errors import InputError
from detkit.inference.job import PredictionJob
from detkit.inference.loading import load_runner
from detkit.inference.sources import find_files
from detkit.training.fast_path_check import enable_fast_paths
from detkit.utils.devices import choose_device
from detkit.utils.distributed import join_process_group

_TIMEOUT = datetime.timedelta(days=30)  # one process may have a long video left


def predict(config: Config) -> None:
    """Run the checkpoint on the images and videos that `input` names, and write the results."""
    requested = config.settings()
    if not (requested.checkpoint and requested.input):
        raise InputError("Give the model and the images: checkpoint=FILE input=PATH.")
    with open_output(config, "predict") as output:
        root, files = find_files(requested.input, skip=output.earlier_files())
        output.protect(files)
        model = load_runner(requested.checkpoint, config.user, config.sources, is_for_users=True)
        device = choose_device(model.settings.device)
        with join_process_group(device, _TIMEOUT, logging.WARNING) as group:
            enable_fast_paths(device)
            done = PredictionJob(output, model, requested.checkpoint, root, files, group).run()
    if not done:
        raise InputError(f"None of the {len(files)} images of input={requested.input} can be used.")
