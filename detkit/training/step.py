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
from detkit.structures import BatchPart
from detkit.training.buffers import BufferBackup
from detkit.training.compiling import CompiledLosses
from detkit.training.optimizer import make_muon, make_optimizer
from detkit.training.row_budget import RowBudget
from detkit.training.token_cache import TokenCache
from detkit.utils import torch_private
from detkit.utils.devices import autocast, choose_dtype, cudnn_benchmark, seed_device, send_scalars

_INITIAL_LOSS_SCALE = 2.0**12
_LOSS_SCALE_GROWTH_INTERVAL = 2000


def _wrap_ddp(model: nn.Module) -> DistributedDataParallel:
    """Wrap `model` in DDP, without broadcasting buffers in each forward pass.

    Frozen BatchNorm's buffers never change, and live ones are taken from rank 0.
    """
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_sync: Any = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    return DistributedDataParallel(model, **no_sync)


class TrainStep:
    """Runs forward, backward and the optimiser, with accumulation, AMP and gradient clipping.

    A step whose loss or gradient is not finite is skipped on every rank, and changes nothing.

    Attributes:
        is_updating: An update was cut short by an exception, and some weights may be ahead.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        device: torch.device,
        distributed: bool = False,
        tokens: TokenCache | None = None,
    ) -> None:
        self._tokens = tokens
        self._device, self._clip_norm = device, settings.optim.clip_norm
        self._dtype = choose_dtype(settings.train.precision, device)
        self._parameters = [
            parameter for parameter in model.parameters() if parameter.requires_grad
        ]
        self._buffers, self.is_updating = BufferBackup(model), False
        self.optimizer = make_optimizer(model, settings.optim)
        self._optimizers = {"optimizer": self.optimizer}  # by their keys in `last.pt`
        if muon := make_muon(model, settings.optim):
            self._optimizers["muon"] = muon
        self._is_fast = fast_paths.is_enabled(device) or settings.train.compile
        has_streams = self._is_fast and device.type == "cuda"
        self._copy_stream = torch.cuda.Stream(device) if has_streams else None
        self.budget, self._proposals = None, settings.model.rpn.train_proposals
        has_branches = isinstance(model, RCNN) and len(model.roi_heads.branches) > 0
        if has_branches and self._is_fast:
            self.budget = RowBudget(settings)
        # SyncBN's collectives have not been tried inside a CUDA graph.
        has_sync_bn = distributed and settings.model.sync_batch_norm
        self._has_cuda_graphs = settings.train.compile and device.type == "cuda" and not has_sync_bn
        if settings.train.compile:
            model = CompiledLosses(model, self._has_cuda_graphs)
        self._ddp = _wrap_ddp(model) if distributed else None
        self._losses: Any = self._ddp or model
        initial_scale = _INITIAL_LOSS_SCALE if self._dtype == torch.float16 else 1.0
        self._loss_scale = torch.full((), initial_scale, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    def __call__(self, micro_batches: Sequence[MicroBatch], lr: float) -> dict[str, Tensor]:
        """Take one step. Return the loss, its terms and `grad_norm` as scalars on the device."""
        self._buffers.save()
        try:
            scalars = self._accumulate_gradients(micro_batches)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the device itself may have failed
                self._buffers.restore()
            raise
        self.is_updating = True
        norm = self.update(lr)
        self._buffers.restore(unless=norm.isfinite())
        self.is_updating = False
        return scalars | {"grad_norm": norm}

    def _accumulate_gradients(self, micro_batches: Sequence[MicroBatch]) -> dict[str, Tensor]:
        self._clear_gradients(keep_memory=self._has_cuda_graphs and len(micro_batches) > 1)
        rows = self.budget.rows(len(micro_batches[0].images.pixels)) if self.budget else None
        scalars: dict[str, Any] = {}
        counts = []
        for number, micro_batch in enumerate(micro_batches, 1):
            is_last = self._ddp is None or number == len(micro_batches)
            sync_context = contextlib.nullcontext() if is_last else self._ddp.no_sync()  # type: ignore[union-attr]
            with sync_context, cudnn_benchmark(self._is_fast):
                terms = self._forward(micro_batch, rows)
                if rows:
                    counts.append(terms.pop(FOREGROUND_COUNT).clone())
                loss = torch.stack(list(terms.values())).sum()
                self.backward(loss * (1 / len(micro_batches)))
            for name, value in {"loss": loss, **terms}.items():
                scalars[name] = scalars.get(name, 0) + value.detach() * (1 / len(micro_batches))
        if self.budget and rows:
            self.budget.record(counts, rows)
        return scalars

    def _clear_gradients(self, keep_memory: bool) -> None:
        # A gradient that lies in a CUDA graph's memory would not outlive the next pass.
        for parameter in self._parameters if keep_memory else []:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
        for optimizer in self._optimizers.values():
            optimizer.zero_grad(set_to_none=not keep_memory)

    def _forward(self, micro_batch: MicroBatch, rows: int | None) -> dict[str, Tensor]:
        # Seed each micro-batch, so that sampling is the same on resume and at any world size.
        seed_device(micro_batch.seed, self._device)
        inputs: list[Any] = [self._upload(micro_batch.images), self._upload(micro_batch.targets)]
        if rows:
            # With few proposals, the foreground has fewer rows than the sampler allows it.
            images, objects = micro_batch.targets.valid.shape
            rows = min(rows, images * (self._proposals + objects))
            inputs.append(torch.arange(rows, device=self._device))
        further: dict[str, Any] = {"warped": self._tokens(micro_batch)} if self._tokens else {}
        if micro_batch.mask_points is not None:
            further["mask_points"] = self._upload(micro_batch.mask_points)
        with autocast(self._device, self._dtype):
            return self._losses(*inputs, **further)

    def _upload(self, fields: BatchPart) -> BatchPart:
        """Copy `fields` to the device. On a GPU a side stream overlaps it with the prior step."""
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
        """Backpropagate the scaled loss."""
        # A non-finite loss gives NaN gradients, which make the other ranks skip the step too.
        (loss * torch.where(loss.isfinite(), self._loss_scale, math.nan)).backward()

    def update(self, lr: float) -> Tensor:
        """Unscale, clip and apply the gradients unless they are not finite. Return their norm."""
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True).float() / self._loss_scale
        is_finite = norm.isfinite()
        excess = (norm / self._clip_norm).clamp(min=1) if self._clip_norm else 1
        groups = [group for own in self._optimizers.values() for group in own.param_groups]
        lrs: Any = [lr * group.get("lr_scale", 1) for group in groups]
        lrs = send_scalars(lrs, self._device) if self._is_fast else lrs
        for group, group_lr in zip(groups, lrs, strict=True):
            group["lr"] = group_lr
        scale, skip = self._loss_scale * excess, (~is_finite).float()
        for optimizer in self._optimizers.values():
            torch_private.step_with_scale(optimizer, scale, skip)
        if self._dtype == torch.float16:
            self._good_steps.add_(1).mul_(is_finite)
            growth = torch.where(self._good_steps % _LOSS_SCALE_GROWTH_INTERVAL == 0, 2.0, 1.0)
            self._loss_scale.mul_(torch.where(is_finite, growth, 0.5))
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Return the optimiser's per-parameter state and the loss scaler's state."""
        moments = {key: own.state_dict()["state"] for key, own in self._optimizers.items()}
        return {**moments, "scale": self._loss_scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        # Keep this run's parameter groups, so that a changed weight decay takes effect.
        for key, optimizer in self._optimizers.items():
            groups = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict({"state": state[key], "param_groups": groups})
        if self._dtype == torch.float16:
            self._loss_scale.copy_(state["scale"])
            self._good_steps.copy_(state["good_steps"])
