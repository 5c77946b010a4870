"""The jobs for DistributedDataParallel. `distributed` runs in each process of a `torchrun`."""

import copy
import os
from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from torch.testing import assert_close

import detkit
from detkit.autoconfig.rules import resolve
from detkit.benchmark.batches import random_images, random_targets
from detkit.config.compose import Config
from detkit.config.schema import Settings
from detkit.data.pipeline.loader import MicroBatch
from detkit.models.builder import build_rcnn
from detkit.models.layers.sync_batch_norm import SyncBatchNorm
from detkit.models.rcnn import RCNN
from detkit.training.fast_path_check import enable_fast_paths
from detkit.training.step import TrainStep
from gpu_kit.jobs.common import (
    DEVICE,
    IS_GPU,
    WORK,
    logged_steps,
    report,
    require,
    require_whole_graphs,
)


def distributed(backend: str) -> None:
    """Check a DDP step, SyncBN and a short training run over `backend`."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if backend == "nccl" else DEVICE
    if IS_GPU:
        torch.cuda.set_device(device)
    # The comparison needs every process to round alike.
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    dist.init_process_group(backend)
    enable_fast_paths(device)
    _compare_step(device)
    if dist.get_world_size() > 1:
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 3e-2)):
            _compare_sync_norm(device, dtype, tolerance)
    _train(device)
    if dist.get_rank() == 0:
        report(backend=backend, processes=dist.get_world_size())
    dist.destroy_process_group()


def compiled_distributed() -> None:
    """Check that DDP's hooks work with a CUDA graph's gradients, in a single process."""
    enable_fast_paths(DEVICE)
    backend = "nccl" if IS_GPU else "gloo"
    dist.init_process_group(backend, f"file://{WORK / 'store'}", world_size=1, rank=0)
    model, settings, micro_batches = _small_case(
        DEVICE, {"train.compile": True, "optim.clip_norm": 1}
    )
    train_step = TrainStep(model, settings, DEVICE, distributed=True)
    losses = [float(train_step(micro_batches, lr=3e-4)["loss"]) for _ in range(30)]
    report(first_loss=losses[0], last_loss=losses[-1])
    require(losses[-1] < losses[0] / 2, "the model did not learn its one batch")
    require_whole_graphs(max_graphs=1)
    dist.destroy_process_group()


def _small_case(
    device: torch.device, keys: dict[str, Any]
) -> tuple[RCNN, Settings, list[MicroBatch]]:
    """Return a model that is the same on every rank, its settings, and a batch for each rank."""
    config = Config("quickstart", keys | {"model.backbone.norm": "frozen"})
    settings, _ = resolve(config, train=None)
    torch.manual_seed(0)
    model = build_rcnn(settings.model, settings.preprocess, num_classes=90).to(device)
    micro_batches = []
    for seed in range(dist.get_world_size()):
        images = random_images(2, (128, 160))
        micro_batches.append(MicroBatch(images, random_targets(model, images, device)[0], seed))
    return model, settings, micro_batches


def _compare_step(device: torch.device) -> None:
    """Require that DDP's gradient equals that of one process on all the ranks' batches."""
    model, settings, micro_batches = _small_case(device, {"train.precision": "fp32"})
    alone = copy.deepcopy(model)
    TrainStep(alone, settings, device)(micro_batches, lr=0)
    TrainStep(model, settings, device, distributed=True)([micro_batches[dist.get_rank()]], lr=0)
    found, expected = (
        torch.cat([p.grad.flatten() for p in net.parameters() if p.grad is not None])
        for net in (model, alone)
    )
    error = float((found - expected).norm() / expected.norm())
    require(error < 1e-3, f"the shared gradient is off by {error:.2g} of its norm")


def _compare_sync_norm(device: torch.device, dtype: torch.dtype, tolerance: float) -> None:
    """Require that SyncBN equals one BatchNorm over the unpadded rows of all ranks."""
    torch.manual_seed(0)
    rank, world = dist.get_rank(), dist.get_world_size()
    values, grads = (torch.randn(2, world, 6, 16, 5, 7) + 1).to(device, dtype)
    for valid in (None, torch.arange(6, device=device) < 4 * rank):
        counts = [6 if valid is None else min(6, 4 * other) for other in range(world)]
        whole = nn.BatchNorm2d(16).to(device)
        nn.init.normal_(whole.weight)
        synced = SyncBatchNorm(copy.deepcopy(whole))
        x = values[rank].contiguous(memory_format=torch.channels_last).requires_grad_()
        output = synced(x, valid)
        output.backward(grads[rank])
        assert x.grad is not None and synced.weight.grad is not None
        dist.all_reduce(synced.weight.grad)

        rows = [part[:n].float().requires_grad_() for part, n in zip(values, counts, strict=True)]
        expected = whole(torch.cat(rows))
        expected.backward(
            torch.cat([part[:n] for part, n in zip(grads, counts, strict=True)]).float()
        )
        assert_close(
            [
                output[: counts[rank]],
                x.grad[: counts[rank]],
                synced.weight.grad,
                synced.running_var,
            ],
            [expected.split(counts)[rank], rows[rank].grad, whole.weight.grad, whole.running_var],
            atol=tolerance,
            rtol=tolerance,
            check_dtype=False,
        )
        require(not x.grad[counts[rank] :].any(), "padded rows have a gradient")


def _train(device: torch.device) -> None:
    keys = {"model.sync_batch_norm": True, "model.mask_head.norm": "batch", "train.validations": 1}
    run = {"train.max_steps": 60 if IS_GPU else 16, "data.workers": 0, "device": str(device)}
    path = detkit.train("quickstart", {**keys, **run, "output_dir": WORK / "run"}).output_dir
    losses = [step["loss"] for step in logged_steps(path)]
    require(sum(losses[-3:]) < sum(losses[:3]), "the loss did not fall")
