"""The `predict` suite: how much of a `predict` job's time is the model's."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from detkit.benchmark.timing import Case, time_call
from detkit.commands.predict import predict
from detkit.config import schema
from detkit.config.compose import Config, ResolvedValues
from detkit.errors import InputError
from detkit.images.decoding import open_image
from detkit.images.finding import find_images
from detkit.inference.batching import GPU_BATCH_PIXELS, batches_of_equal_canvas
from detkit.inference.loading import load_runner
from detkit.inference.runners import ModelRunner, join_batches, resize_images

_PHOTOS = 1000


def run_predict(config: Config, device: torch.device) -> Iterator[Case]:
    """Time the command on the photos of `input`, repeated to 1,000, against the model alone.

    The model alone gets the same images ready resized: half before the command, and half after.
    """
    settings = config.settings()
    if not (settings.checkpoint and settings.input):
        raise InputError("suite=predict needs checkpoint=FILE input=PHOTOS.")
    keys = schema.select(config.user, ["checkpoint", "device", "preprocess"])
    runner, stored, *_ = load_runner(settings.checkpoint, keys, is_for_users=True)
    if not isinstance(runner, ModelRunner) or stored.predict.tile_size:
        raise InputError("suite=predict takes a checkpoint that predicts without tiles.")
    photos = list(itertools.islice(itertools.cycle(find_images(settings.input)[1]), _PHOTOS))

    def time_model(paths: list[Path]) -> float:
        ready = [
            resize_images([open_image(p, stored.preprocess)], stored.preprocess) for p in paths
        ]
        canvases = {n: runner.canvas(*own.original_sizes.tolist()) for n, own in enumerate(ready)}
        groups = batches_of_equal_canvas(canvases, GPU_BATCH_PIXELS * (device.type == "cuda"))
        batches = iter([join_batches([ready[n] for n in group]) for group in groups])
        return len(groups) * time_call(
            lambda: runner.detect_batch(next(batches)), device, len(groups)
        )

    with tempfile.TemporaryDirectory() as folder:
        for number, photo in enumerate(photos):
            shutil.copyfile(photo, Path(folder, f"{number:04}{photo.suffix}"))
        job = keys | {"input": folder, "output_dir": f"{folder}/out", "predict.pictures": False}
        time_model(photos[:4])  # the first passes are slow
        alone = time_model(photos[0::2])
        seconds = time_call(lambda: predict(Config(None, ResolvedValues(job))), device)
        alone += time_model(photos[1::2])
    yield {
        "name": "predict_folder",
        "seconds": seconds,
        "peer": "the model alone",
        "peer_seconds": alone,
        "speedup": alone / seconds,
        "images_per_second": len(photos) / seconds,
    }
