"""One optimiser step. Nothing in it reads a value back from the device."""

import contextlib
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from detkit.config.schema import Settings
from detkit.data.pipeline.loader import MicroBatch
from detkit.models.rcnn import RCNN
from detkit.models.roi_heads.heads import FOREGROUND_COUNT
from detkit.ops import fast_paths
from detkit.structures import ImagesOrTargets
from detkit.training.compiling import CompiledLosses
from detkit.training.optimizer import make_optimizer
from detkit.training.row_budget import RowBudget
from detkit.utils import torch_private
from detkit.utils.devices import autocast, choose_dtype, cudnn_benchmark, seed_device, send_scalars

_FIRST_FP16_SCALE = 2.0**12
_STEPS_TO_DOUBLE_SCALE = 2000


def _share(model: nn.Module) -> DistributedDataParallel:
    """Frozen BatchNorm's buffers never change, and live ones are taken from the first process."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_sync: Any = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    return DistributedDataParallel(model, **no_sync)


class TrainStep:
    """A step whose loss or gradient is not finite changes nothing, on any process."""

    def __init__(
        self, model: nn.Module, settings: Settings, device: torch.device, distributed: bool = False
    ) -> None:
        self._device, self._clip_norm = device, settings.optim.clip_norm
        self._dtype = choose_dtype(settings.train.precision, device)
        self._parameters = [
            parameter for parameter in model.parameters() if parameter.requires_grad
        ]
        self.optimizer = make_optimizer(model, settings.optim)
        self._is_fast = fast_paths.is_enabled(device) or settings.train.compile
        has_streams = self._is_fast and device.type == "cuda"
        self._copy_stream = torch.cuda.Stream(device) if has_streams else None
        self.budget, self._proposals = None, settings.model.rpn.train_proposals
        has_branches = isinstance(model, RCNN) and len(model.roi_heads.branches) > 0
        if has_branches and self._is_fast:
            self.budget = RowBudget(settings)
        # SyncBN's exchanges have not been tried inside a CUDA graph.
        exchanges = distributed and settings.model.sync_batch_norm
        self._has_cuda_graphs = settings.train.compile and device.type == "cuda" and not exchanges
        if settings.train.compile:
            model = CompiledLosses(model, self._has_cuda_graphs)
        self._shared = _share(model) if distributed else None
        self._losses: Any = self._shared or model
        first_scale = _FIRST_FP16_SCALE if self._dtype == torch.float16 else 1.0
        self._scale = torch.full((), first_scale, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    def __call__(self, micro_batches: Sequence[MicroBatch], lr: float) -> dict[str, Tensor]:
        """The loss, its terms and the gradient's norm, as scalars that stay on the device."""
        self._clear_gradients(keep_memory=self._has_cuda_graphs and len(micro_batches) > 1)
        rows = self.budget.rows(len(micro_batches[0].images.pixels)) if self.budget else None
        report: dict[str, Any] = {}
        counts = []
        for number, micro_batch in enumerate(micro_batches, 1):
            is_last = self._shared is None or number == len(micro_batches)
            syncing = contextlib.nullcontext() if is_last else self._shared.no_sync()  # type: ignore[union-attr]
            with syncing, cudnn_benchmark(self._is_fast):
                terms = self._forward(micro_batch, rows)
                if rows:
                    counts.append(terms.pop(FOREGROUND_COUNT).clone())
                loss = torch.stack(list(terms.values())).sum()
                self.backward(loss * (1 / len(micro_batches)))
            for name, value in {"loss": loss, **terms}.items():
                report[name] = report.get(name, 0) + value.detach() * (1 / len(micro_batches))
        if self.budget and rows:
            self.budget.record(counts, rows)
        return report | {"grad_norm": self.update(lr)}

    def _clear_gradients(self, keep_memory: bool) -> None:
        # A gradient that lies in a CUDA graph's memory would not outlive the next pass.
        for parameter in self._parameters if keep_memory else []:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
        self.optimizer.zero_grad(set_to_none=not keep_memory)

    def _forward(self, micro_batch: MicroBatch, rows: int | None) -> dict[str, Tensor]:
        # Seeded by its place in the run, so that neither resuming nor more processes change it.
        seed_device(micro_batch.seed, self._device)
        inputs: list[Any] = [self._upload(micro_batch.images), self._upload(micro_batch.targets)]
        if rows:
            # With few proposals, the foreground has fewer rows than the sampler allows it.
            images, objects = micro_batch.targets.valid.shape
            rows = min(rows, images * (self._proposals + objects))
            inputs.append(torch.arange(rows, device=self._device))
        with autocast(self._device, self._dtype):
            return self._losses(*inputs)

    def _upload(self, fields: ImagesOrTargets) -> ImagesOrTargets:
        """On a GPU the copy has a stream of its own, so it runs beside the step before."""
        if self._copy_stream is None:
            return fields.to(self._device)
        with torch.cuda.stream(self._copy_stream):
            moved = fields.to(self._device)
        stream = torch.cuda.current_stream(self._device)
        stream.wait_stream(self._copy_stream)
        for tensor in moved:
            if tensor is not None:
                tensor.record_stream(stream)
        return moved

    def backward(self, loss: Tensor) -> None:
        # Through the gradient, a bad loss reaches the other processes too.
        (loss * torch.where(loss.isfinite(), self._scale, math.nan)).backward()

    def update(self, lr: float) -> Tensor:
        """Returns the gradient's norm."""
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True).float() / self._scale
        is_good = norm.isfinite()
        excess = (norm / self._clip_norm).clamp(min=1) if self._clip_norm else 1
        groups = self.optimizer.param_groups
        lrs: Any = [lr * group.get("lr_scale", 1) for group in groups]
        lrs = send_scalars(lrs, self._device) if self._is_fast else lrs
        for group, own in zip(groups, lrs, strict=True):
            group["lr"] = own
        torch_private.step_with_scale(self.optimizer, self._scale * excess, (~is_good).float())
        if self._dtype == torch.float16:
            self._good_steps.add_(1).mul_(is_good)
            growth = torch.where(self._good_steps % _STEPS_TO_DOUBLE_SCALE == 0, 2.0, 1.0)
            self._scale.mul_(torch.where(is_good, growth, 0.5))
        return norm

    def state_dict(self) -> dict[str, Any]:
        moments = self.optimizer.state_dict()["state"]
        return {"optimizer": moments, "scale": self._scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The groups are this run's own, so that a changed weight decay takes effect.
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({"state": state["optimizer"], "param_groups": groups})
        if self._dtype == torch.float16:
            self._scale.copy_(state["scale"])
            self._good_steps.copy_(state["good_steps"])
