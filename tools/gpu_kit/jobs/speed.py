"""The self-test, and the jobs that measure speed. The rehearsal runs them at toy sizes."""

import contextlib
import itertools
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

import detkit
from detkit.benchmark import throughput
from detkit.commands import doctor
from detkit.config import presets, schema
from detkit.config.schema import Settings
from detkit.data.loading import load_training_data
from detkit.data.pipeline.loader import training_batches
from detkit.data.pipeline.workers import count_workers
from detkit.ops import backends, fast_paths
from detkit.training.fast_path_check import enable_fast_paths
from detkit.utils.devices import describe_device
from gpu_kit.jobs.common import (
    DEVICE,
    IS_GPU,
    WORK,
    real_or_synthetic,
    report,
    require,
    require_whole_graphs,
    wait_for_turn,
)

_SHORT_SIDE = 800 if IS_GPU else 64


def self_test() -> None:
    """Require that the kernels and the fast paths pass their self-tests."""
    require(doctor.run(), "a self-test failed")
    enable_fast_paths(DEVICE)
    require(fast_paths.is_enabled(DEVICE) == IS_GPU, "the fast paths failed their self-test")
    kernels = backends.choose(DEVICE).name
    report(device=describe_device(DEVICE), kernels=kernels, torch=torch.__version__)


def speed(*batches: str) -> None:
    """Report the uncompiled step's throughput at each batch size."""
    enable_fast_paths(DEVICE)
    for batch in batches:
        _report_case(next(throughput.run_throughput(_step_settings(batch, False), DEVICE)))


def compiled_speed(batch: str) -> None:
    """Compile the step, wait until no other job is running, and report its throughput."""
    enable_fast_paths(DEVICE)
    start = time.monotonic()
    step = throughput.prepare(_step_settings(batch, True), DEVICE)
    report(seconds_to_build_and_compile=round(time.monotonic() - start))
    wait_for_turn()
    _report_case(throughput.measure(step, DEVICE))
    require_whole_graphs(max_graphs=1)


def _step_settings(batch: str, compiled: bool) -> Settings:
    torch.manual_seed(0)
    keys = {"train.batch_size": int(batch), "train.compile": compiled}
    return schema.to_settings(keys | {"preprocess.short_side": _SHORT_SIDE})


def _report_case(case: Mapping[str, Any]) -> None:
    figures = {key: value for key, value in case.items() if not key.endswith(("seconds", "bytes"))}
    sizes = {key: value for key, value in case.items() if key.endswith("bytes")}
    report(**figures, **{key.replace("bytes", "MB"): value >> 20 for key, value in sizes.items()})


def trainer() -> None:
    """Time the loader, then the COCO recipe from JPEG files with no cache and random weights."""
    root, data = real_or_synthetic("coco_tiny", (480, 640)), dict[str, Any]()
    for split, count in (("train", 2400), ("val", 400)) if IS_GPU else (("train", 50), ("val", 4)):
        data[f"data.{split}.annotations"] = str(_repeat(root / f"{split}.json", count))
        data[f"data.{split}.images"] = str(root / "images")
    data["data.cache_megabytes"] = 0
    _time_loader(data)

    steps, window, batch = (160, 20, 16) if IS_GPU else (4, 1, 2)
    run = {"train.max_steps": steps, "train.batch_size": batch, "train.validations": 1}
    keys = {
        "model.backbone.pretrained": False,
        "model.backbone.norm": "frozen",
        "model.backbone.frozen_stages": 2,
        "model.detections.score_threshold": 0,  # so that each image has 100 masks to encode
        "optim.lr": 2e-3,
        "preprocess.short_side": _SHORT_SIDE,
        "train.validation_loss_images": 0,
        "device": str(DEVICE),
        "output_dir": WORK / "run",
    }
    detkit.train(
        "mask_rcnn_r50_fpn_1x", data | run | keys, hooks=[_SpeedReporter(steps, window, batch)]
    )


class _SpeedReporter(detkit.Hook):
    """Reports training throughput before validation starts, since that could time out."""

    def __init__(self, steps: int, window: int, batch: int) -> None:
        self._steps, self._window, self._batch = steps, window, batch
        self._log: list[Mapping[str, Any]] = []
        self._last_step = 0.0

    def on_step(self, record: Mapping[str, Any]) -> None:
        require(np.isfinite(record["grad_norm"]), f"step {record['step']} was skipped")
        self._log.append(record)
        self._last_step = time.monotonic()
        if record["step"] % self._window == 0:
            print(f"Step {record['step']} after {record['seconds']} s")
        if record["step"] == self._steps:
            late = self._log[self._steps // 2 - 1 :]  # by then most canvases have been seen
            seconds = np.diff([step["seconds"] for step in late[:: self._window]])
            report(
                name="trainer",
                images_per_second=self._batch * self._window / float(np.median(seconds)),
                share_waiting_for_data=sum(s["data_seconds"] for s in late[1:]) / seconds.sum(),
                seconds_of_first_half=late[0]["seconds"],
                foreground_rois=sum(s.get("foreground_rois", 0) for s in self._log),
                dropped=sum(s.get("foreground_rois_dropped", 0) for s in self._log),
            )

    def on_validation(self, *_: Any) -> None:
        report(name="validation", seconds_with_saving=time.monotonic() - self._last_step)


def _repeat(labels: Path, count: int) -> Path:
    """Write a label file that repeats the images of `labels` to `count`, and return its path."""
    content = json.loads(labels.read_text("utf-8"))
    images = list(itertools.islice(itertools.cycle(content["images"]), count))
    objects = [
        annotation | {"image_id": number}
        for number, image in enumerate(images)
        for annotation in content["annotations"]
        if annotation["image_id"] == image["id"]
    ]
    content["images"] = [image | {"id": number} for number, image in enumerate(images)]
    content["annotations"] = [
        annotation | {"id": number} for number, annotation in enumerate(objects, 1)
    ]
    (path := WORK / labels.name).write_text(json.dumps(content))
    return path


def _time_loader(data: Mapping[str, Any]) -> None:
    """Time the loader with the fine-tuning presets' zoom and jitter, at a short side of 1024."""
    keys = {**data, **presets.compose("augment/jitter"), "train.batch_size": 4}
    keys |= {"preprocess.short_side": 1024, "preprocess.max_long_side": 1707}
    split = load_training_data(schema.to_settings(keys).data, seed=0).train
    for workers in sorted({1, max(1, count_workers("auto", DEVICE))}):
        settings = schema.to_settings(keys | {"data.workers": workers})
        with contextlib.closing(training_batches(split, settings, DEVICE)) as batches:
            times = [time.monotonic() for _ in itertools.islice(batches, 15 * workers + 1)]
        timed = times[3 * workers :]  # after the prefetched batches are used up
        images_per_second = settings.train.batch_size * (len(timed) - 1) / (timed[-1] - timed[0])
        report(name="loader", workers=workers, images_per_second=images_per_second)
