"""The training loop."""

import contextlib
import dataclasses
import logging
import signal
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from detkit.checkpoint.format import Checkpoint, NotFinite, describe_model, save_checkpoint
from detkit.checkpoint.restore import load_weights
from detkit.config.schema import Settings
from detkit.data.loading import TrainingData
from detkit.data.pipeline.loader import Batch, training_batches
from detkit.data.pipeline.sampler import steps_per_epoch
from detkit.data.pipeline.transforms import Transform
from detkit.evaluation.metrics import mean_ap
from detkit.models.rcnn import RCNN
from detkit.training.clock import Clock
from detkit.training.ema import ModelEMA
from detkit.training.hooks import Hook
from detkit.training.last_checkpoint import LastCheckpoint
from detkit.training.logs import JsonLog, ProgressLog, TensorBoardLog
from detkit.training.optimizer import learning_rate
from detkit.training.profiling import Profiler
from detkit.training.resuming import explain_incomplete_state, has_lost_best
from detkit.training.run_folder import RunFolder, stored_settings
from detkit.training.step import TrainStep
from detkit.training.token_cache import TokenCache, can_cache_tokens
from detkit.training.validator import Validator
from detkit.training.watchdog import Diverged, Watchdog
from detkit.utils import torch_private
from detkit.utils.distributed import ProcessGroup
from detkit.utils.files import write_json
from detkit.utils.notices import Notices
from detkit.utils.signals import Interrupted, StopRequest, defer_stop_signals

log = logging.getLogger(__name__)

_GPU_STEPS_PER_READ = 20  # reading a loss waits for the device


@dataclasses.dataclass
class State:
    """The trainer's progress, stored in `last.pt` under these field names."""

    step: int = 0
    validated_step: int = 0
    validated_progress: float = 0.0
    best_metrics: dict[str, Any] | None = None
    validations_since_best: int = 0
    first_loss: float | None = None


@dataclasses.dataclass
class Trainer:
    """Trains a model to the end of its schedule, with validation, checkpoints and hooks."""

    model: RCNN
    data: TrainingData
    settings: Settings
    folder: RunFolder
    device: torch.device
    group: ProcessGroup
    started: float  # the `time.monotonic()` from which the time budget counts
    hooks: Sequence[Hook] = ()
    transforms: Sequence[Transform] = ()
    licence: str | None = None
    started_from: str | None = None

    def __post_init__(self) -> None:
        train = self.settings.train
        self.state = State()
        self.steps_per_epoch = steps_per_epoch(len(self.data.train), train.batch_size)
        self.clock = Clock(train, self.steps_per_epoch, self.started)
        tokens = None
        if can_cache_tokens(self.settings, self.device) and not self.transforms:
            megabytes = self.settings.data.cache_megabytes / self.group.world_size
            tokens = TokenCache(self.model, self.data.train, self.settings, megabytes)
        self.train_step = TrainStep(
            self.model, self.settings, self.device, self.group.world_size > 1, tokens
        )
        self.average = ModelEMA(self.model, train.ema) if train.ema else None
        self.validator = Validator(self.data.val, self.settings, self.device, self.group)
        self.notices = Notices()
        self.watchdog = Watchdog(len(self.data.train), self.notices)
        self.last = LastCheckpoint(self.folder)
        self._is_between_states = False  # the weights, the EMA and the step count may disagree
        self._unread: list[tuple[dict[str, Any], dict[str, Tensor], Batch]] = []

    def run(self) -> dict[str, Any]:
        """Train to the end, and return the best validation's metrics.

        However it ends, `last.pt` then holds the latest state that is sound.
        """
        with defer_stop_signals() as stop, self._logging(), self._batches() as batches:
            try:
                self._train(batches, stop)
            except (Diverged, NotFinite) as error:
                self._roll_back()
                if isinstance(error, Diverged):
                    raise
                raise Diverged(str(error)) from None
            except BaseException as error:
                saved = self._rescue()
                # A signal that reaches a worker or another rank first shows here as its death.
                if stop.number or isinstance(error, KeyboardInterrupt):
                    number = stop.number or getattr(error, "number", signal.SIGINT)
                    raise Interrupted(number, saved) from None
                if saved:
                    log.warning("%s", saved)
                raise
            finally:
                self.notices.report()
            self.group.on_main(self.last.finish)
        assert self.state.best_metrics is not None
        return self.state.best_metrics

    def _train(self, batches: Iterator[Batch], stop: StopRequest) -> None:
        state, clock = self.state, self.clock
        if clock.has_budget:
            clock.plan(self.group.all_reduce_max(self.validator.estimate_seconds(self.model))[0])
        progress = self._end_step(stop)
        # A resumed run may have been extended, which lowers its progress.
        state.validated_progress = min(state.validated_progress, progress)
        if state.validated_step and state.best_metrics is None:  # `best.pt` was lost
            self._validate(progress)
        while True:
            is_due = clock.validations_due(progress) > clock.validations_due(
                state.validated_progress
            )
            if (is_due or progress == 1) and state.step > state.validated_step:
                self._validate(progress)
            if progress == 1 or self._should_stop_early():
                return
            with clock.training():
                self._step(batches, progress)
            progress = self._end_step(stop)

    def _step(self, batches: Iterator[Batch], progress: float) -> None:
        start = time.monotonic()
        batch = next(batches)
        waited = time.monotonic() - start
        if self.group.all_reduce_max(len(batch.damaged))[0]:
            damaged = self.group.all_gather(batch.damaged)
            self.watchdog.check_damaged([message for messages in damaged for message in messages])
        lr = learning_rate(self.settings.optim, self.state.step, progress)
        self.model.train()
        scalars = self.train_step(batch.micro_batches, lr)
        self._is_between_states = True
        self.state.step += 1
        if self.average:
            self.average.update(self.state.step, scalars["grad_norm"].isfinite())
        self._is_between_states = False

        info = {"lr": lr, "epoch": self.state.step / self.steps_per_epoch, "progress": progress}
        info |= {"seconds": round(self.clock.seconds, 3), "data_seconds": round(waited, 4)}
        self._unread.append(
            ({"step": self.state.step, **info}, scalars, batch._replace(micro_batches=[]))
        )
        if self.device.type == "cpu" or len(self._unread) == _GPU_STEPS_PER_READ:
            self._read_losses()

    def _end_step(self, stop: StopRequest) -> float:
        """Save if that is due, stop if any rank got a signal, and return the run's progress."""
        state, is_main = self.state, self.group.is_main  # whose clock counts
        local = self.clock.progress(state.step, state.validated_progress)
        is_due = self.last.is_due(state.step, self.settings.train.checkpoint_every_steps)
        progress, is_due_on_main, number = self.group.all_reduce_max(
            local * is_main, is_due and is_main, stop.number
        )
        if is_due_on_main or number:
            self._save()
        if number:
            self._log_dropped_rois()
            raise Interrupted(int(number))
        return progress

    def _rescue(self) -> str:
        """Save after an exception, without the other ranks. Return what to tell the user."""
        is_sound = not (self._is_between_states or self.train_step.is_updating)
        if self.group.is_main and is_sound and self.state.step != self.last.step:
            if self.group.world_size == 1:
                with contextlib.suppress(Exception):
                    self._read_losses()
            with contextlib.suppress(Exception):  # the first error is the one to show
                self._write_last()
        if not self.folder.last.exists():
            return ""
        return f"Saved at step {self.last.step:,}. Continue with {self._resume_keys}"

    def _roll_back(self) -> None:
        if self.group.is_main:
            step = self.last.roll_back(self.watchdog.healthy_step, self.state.best_metrics)
            log.warning(
                "The last healthy state is that of step %s. To go on from there, use %s with a "
                "lower optim.lr than %g.",
                *(f"{step:,}", self._resume_keys, self.settings.optim.lr),
            )

    @property
    def _resume_keys(self) -> str:
        return f"resume=true output_dir={self.folder.path}"

    def _log_dropped_rois(self) -> None:
        if self.train_step.budget:
            self.train_step.budget.log_dropped()

    def _should_stop_early(self) -> bool:
        patience = self.settings.train.patience
        if should_stop := patience is not None and self.state.validations_since_best >= patience:
            log.info("Stopping early: AP has not improved in %d validations.", patience)
        return should_stop

    def _read_losses(self) -> None:
        """Read the pending steps' losses, average them over the ranks and pass them to hooks."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        local = torch.stack(
            [torch.stack([v.float() for v in scalars.values()]) for _, scalars, _ in unread]
        ).cpu()
        gathered = self.group.all_gather((local, [batch.names for *_, batch in unread]))
        means = torch.stack([values for values, _ in gathered]).mean(0).tolist()
        counts = (
            self.train_step.budget.read(self.group)
            if self.train_step.budget
            else [{}] * len(unread)
        )
        for i, (info, scalars, _) in enumerate(unread):
            record = {"step": info["step"], **dict(zip(scalars, means[i], strict=True)), **info}
            record |= counts[i]
            for hook in self._hooks:
                hook.on_step(record)
            self.watchdog.check_step(record, [name for _, names in gathered for name in names[i]])

    def _validate(self, progress: float) -> None:
        state, start = self.state, time.monotonic()
        self._save()  # first, so that a validation that fails or is killed costs no training
        self._log_dropped_rois()
        model = self._eval_model
        if self.group.world_size > 1:
            for buffer in model.buffers():
                torch.distributed.broadcast(buffer, 0)
        metrics, losses, pictures = self.validator(model)
        if progress == 1:
            has_batch_norm = any(
                isinstance(m, torch_private.BatchNormBase) for m in model.modules()
            )
            self.watchdog.check_end(losses, has_batch_norm)
        for hook in self._hooks:
            hook.on_validation(state.step, metrics, losses)
        if self.group.is_main:
            self._tensorboard.add_pictures(state.step, pictures)

        gain = mean_ap(metrics) - (mean_ap(state.best_metrics) if state.best_metrics else -1)
        has_ap = any(figures["AP"] is not None for figures in metrics.values())  # needs objects
        state.validations_since_best = 0 if gain > 0 else state.validations_since_best + has_ap
        state.validated_step, state.validated_progress = state.step, progress
        if gain >= 0:
            state.best_metrics = metrics
            self.group.on_main(self._save_best)
        self._save()
        self.clock.validation_seconds = time.monotonic() - start

    @property
    def _eval_model(self) -> RCNN:
        return self.average.current() if self.average else self.model

    def _checkpoint(self) -> Checkpoint:
        weights, classes = self._eval_model.state_dict(), self.data.train.classes
        described = describe_model(self.settings)
        checkpoint = Checkpoint(described, classes, weights, self.licence, self.data.held_out)
        return checkpoint._replace(started_from=self.started_from)

    def _save_best(self) -> None:
        save_checkpoint(self.folder.best, self._checkpoint())
        write_json(self.folder.metrics, self.state.best_metrics, indent=2)

    def _save(self) -> None:
        self._read_losses()
        self.group.on_main(self._write_last)
        self.last.step = self.state.step

    def _write_last(self) -> None:
        self.state.first_loss = self.watchdog.first_loss
        training = {
            "settings": stored_settings(self.settings),
            "state": dataclasses.asdict(self.state),
            "clock": self.clock.state_dict(),
            "stepper": self.train_step.state_dict(),
            "raw_weights": dict(self.model.state_dict()) if self.average else None,
        }
        checkpoint = self._checkpoint()._replace(training=training)
        self._tensorboard.flush()
        self.last.write(checkpoint, self.state.step, self.watchdog.healthy_step)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restore the training state of `checkpoint`.

        The model must already hold the checkpoint's weights, which are the EMA's if there is one.
        """
        assert checkpoint.training is not None
        with explain_incomplete_state(self.folder):
            if (raw := checkpoint.training["raw_weights"]) is not None:
                load_weights(self.model, raw, str(self.folder.last))
            self.state = State(**checkpoint.training["state"])
            self.clock.load_state_dict(checkpoint.training["clock"])
            self.train_step.load_state_dict(checkpoint.training["stepper"])
        self.watchdog.first_loss = self.state.first_loss
        self.last.resume(self.state.step)
        if self.state.best_metrics and self.group.on_main(lambda: has_lost_best(self.folder)):
            self.state.best_metrics = None

    def _batches(self) -> contextlib.closing[Any]:
        position = (self.state.step, self.group.rank, self.group.world_size)
        batches = training_batches(
            self.data.train, self.settings, self.device, *position, self.transforms
        )
        return contextlib.closing(batches)

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        self._tensorboard = TensorBoardLog(self.folder)
        builtin = [
            JsonLog(self.folder, self.state.validated_step),
            self._tensorboard,
            ProgressLog(),
        ]
        if self.settings.train.profile:
            builtin.append(Profiler(self.model, self.train_step, self.device, self.folder.trace))
        self._hooks = [*builtin, *self.hooks] if self.group.is_main else []
        with contextlib.ExitStack() as stack:
            for hook in self._hooks:
                stack.callback(hook.on_end)
                hook.on_start(self.state.step, stored_settings(self.settings))
            yield
