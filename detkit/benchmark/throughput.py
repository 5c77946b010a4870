"""The `throughput` suite: images per second of Mask R-CNN R50's step, at COCO's largest canvas."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from detkit.benchmark.batches import baseline_step, pinned, random_images, random_targets
from detkit.benchmark.model_pair import make_model_pair
from detkit.benchmark.timing import Case, Work, compare, peak_bytes
from detkit.config.schema import Settings, TrainSettings
from detkit.data.pipeline.loader import MicroBatch
from detkit.data.pipeline.padding import round_up
from detkit.training.row_budget import MIN_STEPS
from detkit.training.step import TrainStep
from detkit.utils.devices import choose_dtype
from detkit.utils.distributed import ProcessGroup

_ROUNDS = 3
_ROUND_SECONDS = 0.7  # several steps, so that the host runs ahead of the device as in training


class Steps(NamedTuple):
    """detkit's training step and torchvision's, on the same weights and batch."""

    ours: Work
    theirs: Work
    train: TrainSettings
    details: Case


def run_throughput(settings: Settings, device: torch.device) -> Iterator[Case]:
    """Time the training step against torchvision's at `train.batch_size`."""
    yield measure(prepare(settings, device), device)


def prepare(settings: Settings, device: torch.device) -> Steps:
    """Build both steps, and compile ours if asked to."""
    train, short = settings.train, round_up(settings.preprocess.short_side or 800, 32)
    keys = ("precision", "compile", "foreground_rows")
    pair = make_model_pair("resnet50", short, {f"train.{key}": getattr(train, key) for key in keys})
    canvas = (short, round_up(short * 1333 // 800, 32))
    images = random_images(train.batch_size, canvas)
    targets, _ = random_targets(pair.ours.to(device).train(), images, device)
    micro_batch = MicroBatch(pinned(images, device), pinned(targets, device), seed=0)
    train_step, dtype = (
        TrainStep(pair.ours, pair.settings, device),
        choose_dtype(train.precision, device),
    )

    # With lr=0 the weights stay the same, and so does the work.
    if not train_step([micro_batch], lr=0)["grad_norm"].isfinite():
        raise AssertionError("the step's gradient is not finite")
    details: Case = {"canvas": "{} x {}".format(*canvas), "precision": str(dtype).partition(".")[2]}
    if budget := train_step.budget:
        count = budget.read(ProcessGroup())[0]["foreground_rois"]
        for _ in range(MIN_STEPS):  # until the row budget settles, as in a real run
            budget.adapt(count)
        details["foreground_per_image"] = count / train.batch_size
        details["mask_rows_per_image"] = budget.rows(train.batch_size) / train.batch_size
    baseline = pair.theirs.to(device, memory_format=torch.channels_last)
    theirs = baseline_step(baseline, images, targets, dtype, device)
    return Steps(lambda: train_step([micro_batch], lr=0), theirs, train, details)


def measure(steps: Steps, device: torch.device) -> Case:
    """Time both steps, and return the case with their throughput and peak memory."""
    ours, theirs, train, details = steps
    name = f"step_r50_batch_{train.batch_size}" + "_compiled" * train.compile
    baselines = {"torchvision, channels last": theirs}
    case = compare(name, ours, baselines, device, _ROUNDS, round_seconds=_ROUND_SECONDS)
    is_graphed = train.compile and device.type == "cuda"
    figures = {
        "images_per_second": train.batch_size / case["seconds"],
        "peer_images_per_second": train.batch_size / case["peer_seconds"],
        "peak_bytes": _graph_bytes() if is_graphed else peak_bytes(ours, device),
        "peer_peak_bytes": peak_bytes(theirs, device),
    }
    return case | figures | details


def _graph_bytes() -> int:
    """Return the bytes reserved by CUDA graphs. A replay allocates nothing, so it has no peak."""
    segments = torch.cuda.memory_snapshot()
    return sum(segment["total_size"] for segment in segments if any(segment["segment_pool_id"]))
